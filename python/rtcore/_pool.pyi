from rtcore._allocator import Allocator

class PoolAllocator(Allocator):
    def __init__(
        self,
        upstream: Allocator,
        *,
        limit: int | None = None,
        block_size: int | None = None,
        max_idle: int | None = None,
    ) -> None: ...
    @property
    def upstream(self) -> Allocator: ...
    @property
    def used_bytes(self) -> int: ...
    @property
    def reserved_bytes(self) -> int: ...
    @property
    def block_size(self) -> int: ...
    limit: int | None
    def trim(self) -> int: ...
