from types import CodeType
from typing import Any, TypeAlias, final

import rtcore as rt

_Launched: TypeAlias = tuple[str, tuple[Any, ...], object]
_Extent: TypeAlias = tuple[int, object | None, int, int]

@final
class Journal:
    @property
    def entries(self) -> list[tuple[str, _Launched | None, tuple[CodeType, int] | None, list[_Extent]]]: ...
    accesses: Any

def begin(capture: object) -> Journal: ...
def end(capture: object) -> None: ...
def note(
    timeline: object,
    call: str,
    operands: tuple[object, ...],
    kernel: rt.Kernel | None = ...,
    grid: object = ...,
) -> None: ...
