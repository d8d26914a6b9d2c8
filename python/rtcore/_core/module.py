"""The public modules and kernels."""

from __future__ import annotations

from collections.abc import Iterator
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

from rtcore import _shortage
from rtcore._core import status
from rtcore._errors import ClosedError, Error
from rtcore._native import _rt

if TYPE_CHECKING:
    from rtcore._compiler.signature import CType, VariableInfo
    from rtcore._core.buffer import Buffer


class KernelAttributes(NamedTuple):
    """A kernel's limits and what it uses. The CPU device counts no registers, local or constant bytes."""

    max_threads_per_block: int
    static_shared_bytes: int
    max_dynamic_shared_bytes: int
    registers: int
    local_bytes: int
    constant_bytes: int


class Occupancy(NamedTuple):
    """What `Kernel.occupancy` suggests."""

    block_size: int
    min_grid_size: int  # the fewest such blocks that fill the device


class Kernel(_rt.Kernel):
    """A `__global__` function, for `stream.launch`. It keeps its module loaded."""

    __module__ = "rtcore"
    __slots__ = ("__weakref__",)

    @property
    def attributes(self) -> KernelAttributes:
        """Its limits on threads and shared memory, and what it uses."""
        return KernelAttributes(**self._attributes())

    def occupancy(self, *, shared: int = 0, limit: int | None = None) -> Occupancy:
        """The block size, up to `limit`, that keeps the device busiest, given `shared` bytes a block."""
        return Occupancy(*self._occupancy(shared, limit))

    def typed(self, types: str) -> Kernel:
        """A foreign binary's kernel with these parameter types, such as "const float*, float*, int"."""
        return self._retyped(_foreign().retype(self.name, self.signature, types))

    def __repr__(self) -> str:
        state = ", closed" if self.closed else ""
        types = ", ".join(map(str, self.signature))
        return f"<rtcore.Kernel {self.name}({types}) on {self.module.device}{state}>"


class Module(_rt.Module):
    """A program loaded on a device. `module[name]` is a kernel, and iterating gives the names."""

    __module__ = "rtcore"
    __slots__ = ("__weakref__",)

    def _check_open(self) -> None:
        if self.closed:
            raise ClosedError("The module is closed.")

    @property
    def binary(self) -> bytes:
        """What was loaded: a cubin, a fatbin, PTX, or a shared object for the CPU."""
        self._check_open()
        return self._program.binary

    def __getitem__(self, name: str) -> Kernel:
        self._check_open()
        info = self._program._kernel(name)
        if info.parameters is None:
            info = _foreign().describe(self._program, info)
        return self._kernel(info, _untyped)

    def __iter__(self) -> Iterator[str]:
        self._check_open()
        return iter(self._program.kernels)

    def __contains__(self, name: object) -> bool:
        self._check_open()
        try:
            return isinstance(name, str) and bool(self._program._kernel(name))
        except KeyError:
            return False

    def variable(self, name: str) -> Buffer:
        """A `__device__` or `__constant__` variable. Waits on it include every kernel of this module."""
        self._check_open()
        info = self._program._variable(name)
        read_only = info.element is not None and info.element.const
        try:
            return _typed(self._variable(info.name, info.symbol.encode(), read_only), info)
        except Error as error:
            if error.code == status.NOT_FOUND:
                raise KeyError(f"{self._program.name} has no variable named {name}.") from None
            raise

    def __repr__(self) -> str:
        if self.device is None:
            return "<rtcore.Module, never loaded>"
        state = "closed" if self.closed else f"{len(self._program.kernels)} kernel(s)"
        return f"<rtcore.Module {self._program.name!r} on {self.device}, {state}>"


def _foreign() -> ModuleType:
    return _shortage.import_late("rtcore._compiler.foreign", "The reader of binaries")


def _untyped(size: int) -> CType:
    from rtcore._compiler.signature import CType

    return CType(f"{size} bytes", "untyped", size, 1)


def _typed(raw: Buffer, info: VariableInfo) -> Buffer:
    """Gives a variable's bytes its dtype and shape, where it has them."""
    element = info.element
    if element is None or element.size == 0:
        return raw
    if element.kind == "pointer":
        return raw.view("uint64", info.shape)
    if element.dtype is None:
        return raw.view("uint8", (*info.shape, element.size))
    return raw.view(element.dtype, (*info.shape, element.lanes) if element.kind == "vector" else info.shape)
