from typing import Any, final

import rtcore as rt

class Allocator:
    def allocate(
        self, nbytes: int, alignment: int | None = None, stream: rt.Stream | None = None, **tags: Any
    ) -> int: ...
    def free(self, ptr: int, nbytes: int, stream: rt.Stream | None = None) -> None: ...

@final
class DeviceAllocator(Allocator): ...
