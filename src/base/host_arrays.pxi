"""Host arrays that queued work keeps alive: how much memory that is, and when it is safe to let go."""

cimport cython
from libc.stdint cimport uintptr_t

from numpy import ndarray

# One large array, such as a table that every call gets, does not make each call wait for the one before.
cdef object MAX_COUNTED_BYTES = 64 << 20

cdef dict holders = {}  # how many queued operations keep each root, by its address


cdef object root_of(object array):
    """The object that a view keeps alive."""
    while True:
        if type(array) is memoryview and array.obj is not None:
            array = array.obj
        elif isinstance(array, ndarray) and isinstance(array.base, (ndarray, memoryview, bytes, bytearray)):
            array = array.base
        else:
            return array


cdef uint64_t held_bytes(object root) except? 0:
    if isinstance(root, (bytes, bytearray)):
        return min(len(root), MAX_COUNTED_BYTES)
    return min(root.nbytes, MAX_COUNTED_BYTES) if isinstance(root, ndarray) else 0


cdef bint is_plain(object array) except -1:
    """Whether letting go of it runs no other library's code, which might break a capture."""
    while type(array) is ndarray or type(array) is memoryview:
        if type(array) is ndarray and array.dtype.hasobject:
            return False
        array = array.base if type(array) is ndarray else array.obj
    return array is None or type(array) is bytes or type(array) is bytearray


@cython.final
@cython.no_gc
cdef class HostArrays(KeepAlive):
    cdef list arrays
    cdef list roots

    cdef int dispose(self) except -1:
        for address in self.roots:
            holders[address] -= 1
            if not holders[address]:
                del holders[address]
        self.arrays = [array for array in self.arrays if not is_plain(array)]
        if self.arrays:
            return KeepAlive.dispose(self)
        self.nbytes = 0
        return 0 if self.payload is None else KeepAlive.dispose(self)

    cdef int destroy(self) except -1:
        self.arrays = None
        return KeepAlive.destroy(self)


cdef KeepAlive keep_arrays(DeviceCore device, object arrays, uint64_t nbytes, object payload):
    """As `keep`. It counts `nbytes`, or all that its views keep alive if no earlier operation counts that."""
    cdef HostArrays kept = HostArrays.__new__(HostArrays)
    cdef uint64_t unseen = 0
    kept.device, kept.payload, kept.owners, kept.arrays, kept.roots = device, payload, 1, list(arrays), []
    for root, size in [(root, held_bytes(root)) for root in [root_of(array) for array in arrays]]:
        address = <uintptr_t><void*>root
        holders[address] = count = holders.get(address, 0) + 1
        kept.roots.append(address)
        unseen += size if count == 1 else 0
    kept.nbytes = max(nbytes, unseen)
    return kept
