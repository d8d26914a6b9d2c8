from collections.abc import Callable
from typing import Self, final

import rtcore as rt

@final
class Backend:
    def __new__(cls, kind: str, capsule: object) -> Self: ...
    @property
    def kind(self) -> str: ...
    def count(self) -> int: ...

class DeviceCore:
    @property
    def kind(self) -> str: ...
    @property
    def index(self) -> int: ...

def configure(
    *,
    buffer: type[rt.Buffer],
    stream: type[rt.Stream],
    event: type[rt.Event],
    graph: type[rt.Graph],
    executable: type[rt.Executable],
    module: type[rt.Module],
    kernel: type[rt.Kernel],
    translate: Callable[..., rt.Error],
    import_array: Callable[[object, rt.Stream | None, bool], object],
    current_device: Callable[[], rt.Device],
) -> None: ...
def is_fatal(status: int) -> bool: ...
