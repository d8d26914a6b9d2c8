"""The public array, and making one from host data."""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING, Any, Self, TypeGuard

import numpy as np

from rtcore._core.buffer import Buffer
from rtcore._errors import ClosedError
from rtcore._native import _pjrt
from rtcore._native._base import Closing
from rtcore.pjrt import _elements

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray

    from rtcore._native._pjrt import Completion
    from rtcore.pjrt._device import Device

HOST = (1, 0)
_DLPACK_DEVICE_TYPES = {"cuda": 2, "rocm": 10}


def place_of(device: Device) -> tuple[int, int] | None:
    """Its memory's DLPack device, if DLPack has one for it."""
    if device.platform == "cpu":
        return HOST
    kind = _DLPACK_DEVICE_TYPES.get(device.platform)
    return None if kind is None else (kind, device._hardware_id)


async def _wait_async(completion: Completion | None) -> None:
    if completion is not None and not completion.ended():
        from rtcore._core import awaiting

        signal, future = awaiting.expect()
        completion.fire_at_end(signal)
        await future
        completion.ended()


class Array(_pjrt.Array, Closing):
    """An immutable array on a plugin's device. Its contents may still be on their way."""

    __module__ = "rtcore.pjrt"
    __slots__ = ("__weakref__", "_is_view")
    # Set only where the memory is another library's, and so can change.
    _is_view: bool

    def numpy(self) -> NDArray[Any]:
        """A copy of the contents in C order, once they are ready."""
        host, completion = _pjrt.start_download(self)
        if completion is not None:
            _pjrt.finish_download(completion)
        return np.asarray(host, order="C")

    async def numpy_async(self) -> NDArray[Any]:
        """As `numpy`, but lets the event loop run while it waits."""
        array = self._share()
        await _wait_async(array._completion)
        host, completion = _pjrt.start_download(array)
        await _wait_async(completion)
        return np.asarray(host, order="C")

    def __await__(self) -> Generator[Any, None, Self]:
        yield from _wait_async(self._completion).__await__()
        return self

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("numpy.asarray copies a pjrt.Array; numpy.from_dlpack shares its memory")
        return np.asarray(self.numpy(), dtype)

    def __bool__(self) -> bool:
        """Waits, and follows NumPy: only an array of one element has a truth value."""
        return bool(self.numpy())

    def __dlpack_device__(self) -> tuple[int, int]:
        place = place_of(self.device)
        if place is None:
            raise BufferError(f"DLPack has no device type for {self.device.platform}; use numpy()")
        return place

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """A read-only DLPack capsule. It waits until the contents are ready, so they are for any stream."""
        versioned = max_version is not None and max_version[0] >= 1
        own = place_of(self.device)
        wanted = self.__dlpack_device__() if dl_device is None else (int(dl_device[0]), int(dl_device[1]))
        if wanted != own and (wanted != HOST or copy is False):
            raise BufferError(f"memory of {self.device!r} cannot be shared with DLPack device {wanted}")
        if wanted == HOST and stream not in (None, -1):
            raise ValueError(f"stream must be None for host memory, not {stream!r}")
        if wanted == HOST and (copy or own != HOST):
            return _pjrt.export_host_copy(self.numpy(), versioned)
        array = upload(self.numpy(), self.device) if copy else self
        return _pjrt.export(array, *wanted, versioned, bool(copy))

    def __enter__(self) -> Self:
        if self.closed:
            raise ClosedError("The array is closed.")
        return self

    def __repr__(self) -> str:
        home = self._home
        state = ", closed" if home is None else f" on {home.platform}:{home.id}"
        return f"<rtcore.pjrt.Array {self._form}{state}>"


def is_view(array: Array) -> bool:
    return getattr(array, "_is_view", False)


def is_host_buffer_in_callback(source: object) -> TypeGuard[Buffer]:
    """A callback is in its stream's order already, and may not wait."""
    return isinstance(source, Buffer) and _pjrt.is_in_callback() and source._on_host


def _first_element_of(source: object, host: NDArray[Any]) -> tuple[int, int]:
    """Its addresses, from which a capture can tell whether it writes the source."""
    if isinstance(source, Array):
        return source._origin
    start = source.ptr if isinstance(source, Buffer) and not source.movable else host.ctypes.data
    return start, start + host.itemsize


def upload(source: object, device: Device) -> Array:
    if isinstance(source, Array) and source.device._is_sibling(device) and not is_view(source):
        return source._share() if source.device is device else _pjrt.copy_to(source, device)
    if is_host_buffer_in_callback(source):
        source = source.array
    host = source.numpy() if isinstance(source, Buffer) else np.asarray(source)
    form = _elements.row_major_form(host.dtype, host.shape)
    # NumPy repacks, since plugins differ in the strides that they can follow.
    array = _pjrt.upload(device, form, np.asarray(host, form.dtype, order="C"))
    if _pjrt.is_capture_open() and host.size:
        _pjrt.note_origin(array, *_first_element_of(source, host))
    return array


_pjrt.configure(Array)
