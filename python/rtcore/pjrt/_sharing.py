"""Making an array of another library's memory."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

import rtcore
from rtcore._native import _pjrt
from rtcore._native._base import reraise_interrupt
from rtcore.pjrt import _array, _elements
from rtcore.pjrt._array import HOST, Array
from rtcore.pjrt._errors import PjrtError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from rtcore._native._pjrt import Form
    from rtcore.pjrt._device import Device

_PINNED_HOST = 3
# What XLA's kernels assume of an argument. A plugin that needs more refuses the view.
_HOST_ALIGNMENT, _DEVICE_ALIGNMENT = 64, 16


class _Memory(NamedTuple):
    owner: NDArray[Any] | rtcore.Buffer | Array
    place: tuple[int, int]
    address: int
    readonly: bool
    # None where it has gaps, or its bytes are swapped.
    form: Form | None
    # Keeps the address valid, where the owner alone does not.
    pin: object = None


def _of_numpy(host: NDArray[Any]) -> _Memory:
    form = _elements.row_major_form(host.dtype, host.shape)
    if not host.flags.c_contiguous:
        order = tuple(sorted(range(host.ndim), key=host.strides.__getitem__))
        form = _elements.form(_elements.BY_PJRT[form.code], host.shape, order)
    is_dense = host.transpose(form.minor_to_major[::-1]).flags.c_contiguous and host.dtype.isnative
    return _Memory(host.view(), HOST, host.ctypes.data, not host.flags.writeable, form if is_dense else None)


def _contiguous_buffer(source: Any) -> rtcore.Buffer:
    buffer = rtcore.from_dlpack(source)
    if not buffer.contiguous:
        raise ValueError(
            f"an array of shape {buffer.shape} with strides {buffer.strides} is not contiguous in C order. "
            "Make a contiguous copy first."
        )
    return buffer


def _describe(source: Any) -> _Memory:
    if isinstance(source, np.ndarray):
        return _of_numpy(source)
    if _array.is_host_buffer_in_callback(source):
        return _of_numpy(source.array)
    if isinstance(source, Array):
        address, pin = _pjrt.hold_array(source)
        return _Memory(source._share(), source.__dlpack_device__(), address, True, source._form, pin)
    try:
        buffer = _contiguous_buffer(source)
    except ValueError as strided:
        reraise_interrupt(strided)
        if not hasattr(source, "__dlpack_device__") or source.__dlpack_device__() != HOST:
            raise
        try:
            return _of_numpy(np.from_dlpack(source))
        except (RuntimeError, BufferError) as error:
            reraise_interrupt(error)
            raise strided from None  # NumPy before 2.5 imports neither bfloat16 nor float8
    buffer.synchronize()
    place = buffer.__dlpack_device__()
    # Through an export, which holds the memory still whatever becomes of the user's buffer.
    held = rtcore.from_dlpack(buffer.__dlpack__(stream=-1, max_version=(1, 0)))
    form = _elements.row_major_form(held.dtype, held.shape)
    return _Memory(held, HOST if place[0] == _PINNED_HOST else place, held.ptr, held.readonly, form)


def _view(memory: _Memory, device: Device) -> Array | str:
    """The array, or why there cannot be one."""
    if memory.place != _array.place_of(device):
        return f"it is not in the memory of {device.platform} device {device.id}"
    if memory.form is None:
        return "it has gaps between its elements, or its bytes are swapped"
    if 0 in memory.form.shape:
        return _array.upload(memory.owner, device)
    alignment = _HOST_ALIGNMENT if memory.place == HOST else _DEVICE_ALIGNMENT
    if memory.address % alignment:
        return f"its address is not a multiple of {alignment}"
    try:
        array = _pjrt.view(device, memory.form, memory.address, memory, memory.readonly)
    except PjrtError as error:
        return str(error)
    array._is_view = True
    return array


def from_dlpack(
    source: object, devices: tuple[Device, ...], device: Device | None, copy: bool | None
) -> Array:
    target = devices[0]._sibling(device)
    if isinstance(source, Array) and not copy and source.device in (devices if device is None else [target]):
        twin = source._share()
        twin._is_view = _array.is_view(source)
        return twin
    memory = _describe(source)
    if device is None:
        target = next((near for near in devices if _array.place_of(near) == memory.place), target)
    shared = "" if copy else _view(memory, target)
    if isinstance(shared, Array):
        return shared
    if copy is not None and not copy:
        raise BufferError(f"the array cannot be shared without a copy: {shared}")
    if isinstance(source, Array) and source.device is target:
        return _array.upload(source.numpy(), target)  # upload would share what cannot change
    return _array.upload(memory.owner, target)
