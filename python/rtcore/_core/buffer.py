"""The public buffer, and the blocking copy."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeVar

import numpy as np

from rtcore._core import awaiting
from rtcore._errors import ClosedError
from rtcore._native import _base, _interop, _memory, _rt
from rtcore._native._base import Closing, Guard, Operation, contextmanager

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray

    class Interop(Protocol):
        """What buffers need of `interop`. It is a layer above them, as it opens devices by name."""

        def dlpack_device(self, buffer: Buffer) -> tuple[int, int]: ...
        def to_dlpack(
            self,
            buffer: Buffer,
            stream: int | None,
            max_version: tuple[int, int] | None,
            dl_device: tuple[int, int] | None,
            make_copy: bool | None,
        ) -> Any: ...
        def to_cuda_array_interface(self, buffer: Buffer) -> dict[str, Any]: ...
        def from_dlpack(self, obj: object) -> Buffer: ...


Shared = TypeVar("Shared")

_load_interop: Callable[[], Interop]
_cpu_device: Callable[[], Any]


def configure(*, load_interop: Callable[[], Interop], cpu_device: Callable[[], _rt.Device]) -> None:
    """Takes what this module needs from those above it. `wiring` calls it once."""
    global _load_interop, _cpu_device
    _load_interop, _cpu_device = load_interop, cpu_device


def _export(buffer: Buffer, export: Callable[[], Shared]) -> Shared:
    if _base.is_observed():
        return Operation("export", "Buffer.export", export, subjects=(buffer,)).perform()
    return export()


class Buffer(_memory.Buffer, Closing):
    """Memory with a shape and a dtype. Indexing and `view` give views of the same memory."""

    __module__ = "rtcore"
    __slots__ = ("__weakref__",)

    def numpy(self) -> NDArray[Any]:
        """A copy of the contents, once the work queued on them is done."""
        self.synchronize()
        if not (self.contiguous or self._on_host):
            # A driver has no quick way to transpose into pageable memory, so the host does that.
            order = sorted(range(len(self.shape)), key=self.strides.__getitem__, reverse=True)
            if order != sorted(order):
                return self.transpose(order).numpy().transpose(np.argsort(order)).copy()
        array = np.empty(self.shape, self.dtype)
        copy(array, self)
        return array

    @contextmanager
    def locked(self) -> Iterator[Self]:
        """Keeps a movable buffer where it is inside a `with` block, so that `ptr` can be used."""
        # Through a view, so that the lock is undone even if the block closes this buffer.
        with Guard(self.view, Buffer.close) as view, Guard(view.lock, view.unlock):
            yield self

    def __deepcopy__(self, memo: object) -> Buffer:
        """On its device, where pickling would go through the host."""
        _rt.check_has_values(self)
        twin = (self.device.pinned if self._pinned else self.device.empty)(self.shape, self.dtype)
        copy(twin, self)
        return twin

    def __await__(self) -> Generator[Any, None, None]:
        return awaiting.wait_for("await Buffer", self, _rt.of_buffer)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if not self._on_host:
            raise TypeError("device memory does not become a NumPy array by itself; numpy() copies it")
        self._raise_export_failure()
        array = np.asarray(self._settled_array(), dtype)
        return array.copy() if copy else array

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """A DLPack capsule. The consumer's stream, or for host memory this call, waits for queued work."""
        return _export(self, partial(_load_interop().to_dlpack, self, stream, max_version, dl_device, copy))

    def __dlpack_device__(self) -> tuple[int, int]:
        return _load_interop().dlpack_device(self)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return _export(self, partial(_load_interop().to_cuda_array_interface, self))

    def __enter__(self) -> Self:
        if self.closed:
            raise ClosedError("The buffer is closed.")
        return self

    def __repr__(self) -> str:
        state = ", closed" if self.closed else ", pinned" if self._pinned else ""
        strides = "" if self.contiguous else f", strides {self.strides}"
        return f"<rtcore.Buffer {self.dtype}{list(self.shape)} on {self.device}{strides}{state}>"


def from_dlpack(obj: object) -> Buffer:
    """Another library's array as a buffer, with no copy. It is ready for the current stream."""
    run = partial(_load_interop().from_dlpack, obj)
    if _base.is_observed():
        return Operation("import", "Stream.import", run, subjects=(_interop.owner_of_bytes(obj),)).perform()
    return run()


def copy(dst: object, src: object) -> None:
    """Copies between buffers and arrays, after the work queued on either, and waits."""
    importer = _interop.Importer()
    dst, src = importer.operand(dst, True), importer.operand(src, False)
    device = _rt.prepare_blocking_copy(dst, src)
    if device is None:
        device = _base.innermost_device() or _cpu_device()
    stream = _base.blocking_stream(device)
    stream.copy(dst, src)
    importer.note_done()
    stream.synchronize()
