from collections.abc import Iterable, Sequence
from typing import Any, final

from numpy.typing import NDArray
from typing_extensions import disjoint_base

from rtcore import Buffer, Device, Executable, Stream
from rtcore._request import Field, Request
from rtcore._signal import Signal

@final
class Slot: ...

@final
class Scheduler: ...

@disjoint_base
class Front:
    @property
    def closed(self) -> bool: ...
    def run(self, *, timeout: float | None = None, **inputs: Any) -> dict[str, NDArray[Any]]: ...
    def _set_up(
        self,
        device: Device,
        inputs: tuple[Field, ...],
        outputs: tuple[Field, ...],
        buckets: Sequence[int],
        max_queue: int,
        slots: Iterable[tuple[Stream, tuple[Buffer, ...], tuple[Executable, ...]]],
    ) -> None: ...
    def _submit(
        self, inputs: dict[str, Any], single: bool, timeout: float | None, signal: Signal
    ) -> Request: ...
    def _expire(self, request: Request, timeout: float) -> None: ...
    def _cancel(self, request: Request) -> None: ...
    def _shut(self, drained: Signal) -> None: ...
    def _drain(self, timeout: float | None) -> None: ...
    def _snapshot(self) -> tuple[dict[str, int], list[int], list[int]]: ...
