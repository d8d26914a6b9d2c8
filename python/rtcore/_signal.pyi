from asyncio import Future
from collections.abc import Hashable
from typing import Self, final

@final
class Mailbox:
    @property
    def fd(self) -> int: ...
    def deliver(self) -> None: ...

@final
class Watch:
    def __new__(cls, watches: dict[Hashable, Watch], point: Hashable) -> Self: ...
    @property
    def futures(self) -> dict[Future[int], None]: ...

@final
class Signal:
    def __new__(cls, mailbox: Mailbox, future: Future[int] | Watch) -> Self: ...
