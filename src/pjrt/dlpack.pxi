"""DLPack capsules of a plugin's memory."""

from libc.stdint cimport uint64_t

from rtcore._native._interop cimport DL_CPU, DL_IS_COPIED, DL_READ_ONLY, to_capsule


def export(Array array not None, int device_type, int device_id, bint versioned, bint copied):
    """Waits for the array. A capsule from before DLPack 1.0 cannot say that it is immutable."""
    cdef Form form = array.form
    address, pinned = hold_array(array)
    cdef uint64_t flags = DL_IS_COPIED if copied else DL_READ_ONLY if versioned or array.frozen else 0
    return to_capsule(
        pinned, address, form.shape, form.strides, form.dtype, device_type, device_id, versioned, flags,
    )


def export_host_copy(host, bint versioned):
    """NumPy's own export knows neither bfloat16 nor float8."""
    address = host.ctypes.data
    return to_capsule(host, address, host.shape, None, host.dtype, DL_CPU, 0, versioned, DL_IS_COPIED)


def hold_array(Array array not None):
    """Waits for the array. Gives its address, and an object for whose life that holds."""
    cdef Device device = array.home
    cdef void* address
    cdef Handle handle = array.ready(None)
    cdef Handle pinned = pin(device.table, handle, &address)
    return <uint64_t>address, pinned
