"""Page-locking host memory that rtcore did not allocate."""

cimport cython
from libc.stdint cimport uint64_t

from rtcore._native._backend cimport RT_HOST_DEVICE, RT_NOT_SUPPORTED, RT_OK
from rtcore._native._base cimport (
    Deadline, DeviceCore, FairLock, Timeline, acquire, capture_is_open, release, start_deadline,
)
from rtcore._native._memory cimport Buffer, Memory, plan_buffer, span_of

from bisect import bisect_right

from rtcore._errors import CaptureError

# The ranges that are page-locked, in order. The driver allows no two to overlap.
cdef list registered_starts = []
cdef list registrations = []
cdef FairLock registering = FairLock.__new__(FairLock)


@cython.final
@cython.no_gc
cdef class Registration(Memory):
    """Unpinning may wait for the device, so it is left to the disposer."""

    cdef object array
    cdef bint read_only
    cdef bint ending  # it is in line to be unpinned, and must not be used again

    cdef int dispose(self) except -1:
        self.ending = True
        return Memory.dispose(self)

    cdef int destroy(self) except -1:
        cdef int status
        with nogil:
            status = self.device.table.host_unregister(self.device.native, self.pointer)
        index = bisect_right(registered_starts, self.pointer) - 1
        del registered_starts[index], registrations[index]
        self.array = None
        return status


cdef Registration overlapping_registration(uint64_t start, uint64_t stop):
    """The last, if there are several."""
    cdef Py_ssize_t index = bisect_right(registered_starts, stop - 1) - 1
    cdef Registration found = None if index < 0 else <Registration>registrations[index]
    return found if found is not None and start < found.pointer + found.nbytes else None


cdef Registration settled_registration(uint64_t start, uint64_t stop):
    """As above, once those that are on their way out have gone."""
    cdef Deadline deadline
    cdef Registration found = overlapping_registration(start, stop)
    start_deadline(&deadline, None)
    while found is not None and found.ending:
        if capture_is_open():
            raise CaptureError("This memory is about to be unpinned, which cannot happen during a capture.")
        found.device.check_usable()
        found.device.disposer.flush(&deadline, float("inf"))
        found = overlapping_registration(start, stop)
    return found


cdef inline bint covers(Registration registration, uint64_t start, uint64_t stop) noexcept:
    return registration.pointer <= start and stop <= registration.pointer + registration.nbytes


cdef Memory pinned_range(uint64_t start, uint64_t stop, bint written):
    """What a copy of this host memory must keep pinned until it is done, or None."""
    if not registrations:
        return None
    cdef Registration found = settled_registration(start, stop)
    if found is not None and not covers(found, start, stop):
        raise ValueError(
            "only a part of this array is pinned by dev.pin(), and the driver "
            "refuses a copy that crosses the "
            "end of pinned memory. Pin all of it, or copy the parts separately."
        )
    if found is not None and written and found.read_only:
        raise ValueError(
            "dev.pin() has pinned the destination of this copy as read-only, so the GPU cannot write to it. "
            "Pin a writable array, or a tensor under torch.no_grad()."
        )
    return found


cdef Registration wait_for_range(uint64_t start, uint64_t stop, bint read_only):
    """One that can be shared, or None once the range is free. Any other is waited for if it has no owner."""
    cdef Deadline deadline
    cdef Registration found = settled_registration(start, stop)
    start_deadline(&deadline, None)
    while found is not None and not (covers(found, start, stop) and (read_only or not found.read_only)):
        if found.owners:
            raise ValueError(
                "this memory is already pinned as read-only" if covers(found, start, stop) else
                "this array overlaps memory that is pinned already, and does not "
                "lie inside it. Pin the whole "
                "array once, and take views of that buffer."
            )
        for timeline, count in found.uses():
            (<Timeline>timeline).wait(count, &deadline)
        found = settled_registration(start, stop)
    return found


cdef Registration register(DeviceCore device, object array, uint64_t start, uint64_t nbytes, bint read_only):
    cdef Registration made = Registration.__new__(Registration)
    cdef int status
    with nogil:
        status = device.table.host_register(device.native, start, nbytes, read_only)
        if status == RT_NOT_SUPPORTED and read_only:  # the pages themselves may be writable
            read_only = False
            status = device.table.host_register(device.native, start, nbytes, False)
    if status != RT_OK:
        kind = "memory" if array.flags.writeable else "read-only memory"
        error = device.error(status, f"pin {nbytes} bytes of {kind}")
        error.args = (f"{error} If the array cannot be pinned, copy it into dev.pinned() memory.",)
        raise error
    made.device, made.array, made.read_only = device, array, read_only
    made.pointer, made.nbytes = start, nbytes
    made.on_host = made.pinned = made.foreign = True
    index = bisect_right(registered_starts, start)
    registered_starts.insert(index, start)
    registrations.insert(index, made)
    return made


cdef bint is_pinned_already(DeviceCore device, uint64_t start, uint64_t stop) except -1:
    return all([(locate(device, address) or (0, False))[1] for address in (start, stop - 1)])


def pin(DeviceCore device not None, array):
    """`array` is NumPy's."""
    cdef Buffer buffer = plan_buffer(array.shape, array.dtype)
    cdef Registration registration
    buffer.set_strides(array.strides)
    address, read_only = array.__array_interface__["data"]
    cdef uint64_t start = address if buffer.size else 0, stop = start + span_of(buffer)
    device.check_usable()
    check_address(buffer, start)
    if device.traits & RT_HOST_DEVICE or not buffer.size:
        return borrow(buffer, device, start, array, True, read_only)
    buffer.read_only = read_only
    acquire(registering)
    try:
        registration = wait_for_range(start, stop, read_only)
        if registration is None:
            if is_pinned_already(device, start, stop):
                return borrow(buffer, device, start, array, True, read_only)
            registration = register(device, array, start, stop - start, read_only)
        buffer.attach(registration, start - registration.pointer)
    finally:
        release(registering)
    if registration.device is device:
        return buffer
    cdef Buffer twin = plan_buffer(array.shape, array.dtype)
    twin.set_strides(array.strides)
    return borrow(twin, device, start, buffer, True, read_only)
