"""Arrays that describe themselves through `__cuda_array_interface__`."""

from rtcore._native._base cimport DeviceCore, StreamCore, to_index
from rtcore._native._memory cimport Buffer, plan_buffer

import numpy as np

from rtcore._native._base import reraise_interrupt


cdef object dtype_in(object interface):
    name = interface["typestr"]
    if "V" in name and any([field[0] for field in interface.get("descr") or ()]):
        return np.lib.format.descr_to_dtype(interface["descr"])
    return name if name in KNOWN_TYPE_STRINGS else np.dtype(name)


cdef frozenset KNOWN_TYPE_STRINGS = frozenset([np.dtype(code).str for code in "?bBhHiIlLefdFD"])


cdef Buffer import_interface(object source, object interface, StreamCore user):
    try:
        shape, (address, readonly), dtype = tuple(interface["shape"]), interface["data"], dtype_in(interface)
        strides = interface.get("strides")
        if strides is not None:
            strides = tuple([to_index(stride, "each stride") for stride in strides])
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        reraise_interrupt(error)
        raise TypeError(f"{type(source).__name__}.__cuda_array_interface__ is malformed: {error!r}") from None
    if interface.get("mask") is not None:
        raise ValueError("a masked array cannot be used as a buffer")
    cdef Buffer buffer = plan_buffer(shape[0] if len(shape) == 1 else shape, dtype)
    if strides is not None and buffer.size:
        if len(strides) != len(shape):
            raise ValueError(f"strides {strides} describe neither a contiguous nor a strided {shape}")
        buffer.set_strides(strides)
    # Versions before 2 left an empty array's address open, so the driver is not asked about it.
    cdef uint64_t pointer = to_address(address or 0, "ptr") if buffer.size else 0
    cdef DeviceCore device = some_gpu(user, 0)
    place = locate(device, pointer)
    if place is None and buffer.size:
        raise ValueError(f"{type(source).__name__} points to {pointer:#x}, which is not CUDA memory")
    cdef bint pinned = place is not None and place[1]
    if place is not None and not pinned:
        device = gpu_at(place[0])
    discount_if_seen(borrow(buffer, device, pointer, source, pinned, readonly), source)
    return buffer
