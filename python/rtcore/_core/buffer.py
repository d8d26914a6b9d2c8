"""The public buffer, and the blocking copy."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeVar

import numpy as np

from rtcore._core import awaiting
from rtcore._errors import ClosedError
from rtcore._native import _base, _memory, _rt
from rtcore._native._base import Closing, Guard, Operation, contextmanager

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray

    from rtcore._core.stream import Stream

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
        def import_array(self, source: Any, user: Stream | None, for_copy: bool) -> Any: ...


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


def _import(source: object, user: Stream | None, run: Callable[[], Shared]) -> Shared:
    if _base.is_observed():
        return Operation("import", "Stream.import", run, stream=user, subjects=(source,)).perform()
    return run()


class Buffer(_memory.Buffer, Closing):
    """Contiguous memory with a shape and a dtype. Indexing and `view` give views of the same memory."""

    __module__ = "rtcore"
    __slots__ = ("__weakref__",)

    def numpy(self) -> NDArray[Any]:
        """A copy of the contents, once the work queued on them is done."""
        self.synchronize()
        array = np.empty(self.shape, self.dtype)
        copy(array, self)
        return array

    @contextmanager
    def locked(self) -> Iterator[Self]:
        """Keeps a movable buffer where it is inside a `with` block, so that `ptr` can be used."""
        # Through a view, so that the lock is undone even if the block closes this buffer.
        with Guard(self.view, Buffer.close) as view, Guard(view.lock, view.unlock):
            yield self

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
        return f"<rtcore.Buffer {self.dtype}{list(self.shape)} on {self.device}{state}>"


def from_dlpack(obj: object) -> Buffer:
    """Another library's contiguous array as a buffer, with no copy. It is ready for the current stream."""
    return _import(obj, None, partial(_load_interop().from_dlpack, obj))


def import_array(source: object, user: Stream | None, for_copy: bool) -> Any:
    return _import(source, user, partial(_load_interop().import_array, source, user, for_copy))


def as_operand(operand: object) -> object:
    return import_array(operand, None, True) if _memory.needs_import(operand) else operand


def copy(dst: object, src: object) -> None:
    """Copies between buffers and arrays, after the work queued on either, and waits."""
    dst, src = as_operand(dst), as_operand(src)
    device = _rt.prepare_blocking_copy(dst, src)
    if device is None:
        device = _base.innermost_device() or _cpu_device()
    stream = _base.blocking_stream(device)
    stream.copy(dst, src)
    stream.synchronize()
