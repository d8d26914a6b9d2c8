from asyncio import Future
from typing import Self, final

@final
class Mailbox:
    @property
    def fd(self) -> int: ...
    def deliver(self) -> None: ...

@final
class Signal:
    def __new__(cls, mailbox: Mailbox, future: Future[int]) -> Self: ...
