"""Allocations from a backend, and what happens when it has no more."""

cimport cython
from cpython.object cimport PyObject

from rtcore._native._backend cimport RT_HOST_DEVICE, RT_NOT_SUPPORTED, RT_OK, RT_OUT_OF_MEMORY
from rtcore._native._base cimport (
    Disposer, Deadline, start_deadline, call_backend, capture_is_open, enter, release, in_callback, sleep_or_raise,
    process, to_index,
)

from rtcore._errors import CaptureError

cdef extern from "Python.h":
    Py_ssize_t Py_REFCNT(PyObject* value)

cdef uint64_t MAX_ALIGNMENT = 1 << 30
# An allocation waits while more than this is in line to be freed.
cdef uint64_t MAX_BACKLOG_BYTES = 1 << 30
cdef double FOREVER = float("inf")


@cython.no_gc
cdef class Accounting:
    """Where an allocation is counted."""

    cdef void credit(self, uint64_t nbytes) noexcept:
        pass


@cython.no_gc
cdef class Memory(Resource):
    """A range of addresses that buffers view."""

    cdef int retire(self) except -1:
        if self.accounting is not None:
            self.accounting.credit(self.nbytes)
            self.accounting = None
        if self.allocated_on is not None and self.allocated_on.exposed:
            self.note_use(self.allocated_on, self.allocated_on.count_so_far())
        return self.recycle()

    cdef int recycle(self) except -1:
        """Gives it back: at once where a stream's order makes that safe, else when its work is done."""
        return self.dispose_when_idle()

    cdef int wait_for_move(self) except -1:
        """Waits out a move that another thread has begun."""
        cdef Deadline deadline
        start_deadline(&deadline, None)
        while self.moving:
            self.device.check_usable()
            sleep_or_raise(&deadline)
        return 0


@cython.no_gc
cdef class ExternalMemory(Memory):
    """Memory that other code takes back. That code might break a capture, or call CUDA from a callback."""

    cdef int dispose(self) except -1:
        if capture_is_open() or in_callback():
            return (<Disposer>self.device.disposer).add(self)
        return self.destroy()


@cython.final
@cython.no_gc
cdef class Allocation(Memory):
    cdef uint64_t base

    cdef int destroy(self) except -1:
        cdef int status = RT_OK
        if self.base:
            with nogil:
                if self.pinned:
                    status = self.device.table.free_pinned(self.device.native, self.base)
                else:
                    status = self.device.table.free(self.device.native, self.base)
        return status


@cython.final
@cython.no_gc
cdef class OrderedAllocation(Memory):
    cdef uint64_t base

    cdef int recycle(self) except -1:
        # If only its own stream can still be using it, the free can simply follow that work.
        cdef Timeline timeline = self.allocated_on
        cdef int status
        if process.foreign_captures:
            return self.dispose_when_idle()
        if self.other_uses.empty() and self.progress is timeline and timeline.try_enter():
            with nogil:
                status = self.device.table.free_ordered(self.device.native, timeline.native, self.base)
            timeline.last_free = timeline.current
            timeline.current = 0
            release(timeline.lock)
            if status == RT_OK:
                self.progress = self.allocated_on = self.semantic = None
                self.retired, self.locks, self.address_owners = False, 0, 0
                timeline.spare_allocation = self
                return 0
        return self.dispose_when_idle()

    cdef int destroy(self) except -1:
        cdef Timeline internal = self.device.internal
        cdef int status
        internal.lock.acquire(NULL)
        try:
            with nogil:
                status = self.device.table.free_ordered(self.device.native, internal.native, self.base)
            internal.submitted += 1
            internal.last_free = internal.submitted
        finally:
            internal.lock.release()
        return status


cdef uint64_t to_alignment(object alignment) except? 0:
    if alignment is None:
        return 0
    alignment = to_index(alignment, "alignment")
    if not 0 < alignment <= MAX_ALIGNMENT or alignment & (alignment - 1):
        raise ValueError(f"alignment must be a power of two up to {MAX_ALIGNMENT}, not {alignment}")
    return alignment


cdef inline uint64_t padding(DeviceCore device, uint64_t alignment) noexcept:
    return alignment - device.info.alignment if alignment > device.info.alignment else 0


cdef tuple memory_info(DeviceCore device):
    cdef uint64_t free_bytes = 0, total_bytes = 0
    cdef int status
    with nogil:
        status = device.table.device_memory(device.native, &free_bytes, &total_bytes)
    device.check(status, "report its memory")
    return free_bytes, total_bytes


cdef int wait_for_deferred(DeviceCore device) except -1:
    """Waits for the work that keeps memory which users have let go of."""
    cdef Deadline deadline
    cdef Timeline timeline
    cdef bint waited = True
    start_deadline(&deadline, None)
    # Later work is left out, or other threads could keep this going for ever.
    horizons = {each: (<Timeline>each).submitted for each in tuple(device.timelines)}
    while waited:  # what one stream lets go of may be parked on another
        waited = False
        for timeline, horizon in horizons.items():
            try:
                while timeline.deferred_bytes and ~timeline.deferred.top().first <= horizon:
                    timeline.wait(~timeline.deferred.top().first, &deadline)
                    waited = True
            except CaptureError:
                pass  # another library is capturing it
    return 0


cdef int reclaim(DeviceCore device) except -1:
    """Waits until all that users have let go of is really free."""
    cdef Deadline deadline
    cdef Timeline timeline
    wait_for_deferred(device)
    start_deadline(&deadline, None)
    (<Disposer>device.disposer).flush(&deadline, FOREVER)
    for timeline in tuple(device.timelines):
        timeline.confirm_frees(&deadline)
    (<Disposer>device.disposer).flush(&deadline, FOREVER)  # a closed stream's count once it is destroyed
    if device.info.has_ordered_allocation and not process.foreign_captures:
        with nogil:
            device.table.trim_ordered(device.native)
    return 0


cdef str describe_size(uint64_t nbytes):
    for unit, shift in (("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if nbytes >> shift:
            return f"{nbytes} bytes ({nbytes / 2.0 ** shift:.1f} {unit})"
    return f"{nbytes} bytes"


cdef object allocation_error(DeviceCore device, int status, uint64_t nbytes, bint pinned):
    kind = "pinned host memory" if pinned else "memory"
    error = device.error(status, f"allocate {describe_size(nbytes)} of {kind}")
    if status == RT_OUT_OF_MEMORY:
        free_bytes, total_bytes = host_memory_info() if pinned else memory_info(device)
        error.requested, error.free = nbytes, free_bytes
        error.args = (f"{error} Free: {describe_size(free_bytes)} of {describe_size(total_bytes)}.",)
        waiting = (<Disposer>device.disposer).backlog_bytes
        if capture_is_open() and waiting:
            error.args = (f"{error} {describe_size(waiting)} more can be freed once no capture is open.",)
    return error


cdef tuple host_memory_info():
    import os

    page = os.sysconf("SC_PAGE_SIZE")
    return os.sysconf("SC_AVPHYS_PAGES") * page, os.sysconf("SC_PHYS_PAGES") * page


cdef Memory allocate(DeviceCore device, uint64_t nbytes, uint64_t alignment, bint pinned):
    """Memory that is ready for any stream."""
    cdef Deadline deadline
    cdef int status = RT_OK
    cdef uint64_t base = 0, padded = nbytes + padding(device, alignment)
    cdef Allocation memory = Allocation.__new__(Allocation)
    device.check_usable()
    if (<Disposer>device.disposer).backlog_bytes > MAX_BACKLOG_BYTES:
        start_deadline(&deadline, None)
        (<Disposer>device.disposer).flush(&deadline, FOREVER)
    for retry in range(2 if nbytes else 0):
        if retry:
            reclaim(device)
        with nogil:
            if pinned:
                status = device.table.allocate_pinned(device.native, padded, &base)
            else:
                status = device.table.allocate(device.native, padded, &base)
        if status != RT_OUT_OF_MEMORY or (padded > device.info.total_memory and not pinned):
            break
    if status != RT_OK:
        raise allocation_error(device, status, nbytes, pinned)
    memory.device, memory.nbytes = device, nbytes
    memory.base, memory.pointer = base, align_up(base, alignment)
    memory.pinned, memory.on_host = pinned, pinned or device.traits & RT_HOST_DEVICE
    return memory


cdef Memory allocate_ordered(Timeline timeline, uint64_t nbytes, uint64_t alignment):
    """Memory for work that is queued on this stream from now on."""
    cdef DeviceCore device = timeline.device
    cdef uint64_t base = 0, padded = nbytes + padding(device, alignment)
    cdef OrderedAllocation memory
    cdef int status = RT_OK, retry
    if not (nbytes and device.info.has_ordered_allocation):
        return allocate_for(timeline, nbytes, alignment)
    # A race checker tells allocations apart by these objects, so one that it still knows is not reused.
    if timeline.spare_allocation is not None and Py_REFCNT(<PyObject*>timeline.spare_allocation) == 1:
        memory, timeline.spare_allocation = <OrderedAllocation>timeline.spare_allocation, None
    else:
        memory = OrderedAllocation.__new__(OrderedAllocation)
    for retry in range(2):
        if retry:
            reclaim(device)
        enter(timeline)
        if timeline.capture is not None:
            timeline.leave()
            return allocate_for(timeline, nbytes, alignment)
        memory.progress, memory.count = timeline, timeline.current
        try:
            # Taking back what this stream has just freed is a hit in the driver's pool, and never waits.
            if padded <= memory.nbytes and not retry:
                status = call_backend(device, device.table.allocate_ordered, timeline.native, padded, &base)
            else:
                with nogil:
                    status = device.table.allocate_ordered(device.native, timeline.native, padded, &base)
        finally:
            timeline.current = 0
            release(timeline.lock)
        if status != RT_OUT_OF_MEMORY or padded > device.info.total_memory:
            break
    if status == RT_NOT_SUPPORTED:  # the backend could not make its pool
        device.info.has_ordered_allocation = False
        return allocate_for(timeline, nbytes, alignment)
    if status != RT_OK:
        raise allocation_error(device, status, nbytes, False)
    memory.device, memory.nbytes, memory.allocated_on = device, nbytes, timeline
    memory.base, memory.pointer = base, align_up(base, alignment)
    return memory


cdef Memory allocate_for(Timeline timeline, uint64_t nbytes, uint64_t alignment):
    """Ordinary memory, where the backend or a capture allows no other."""
    timeline.enter()  # holds back a producer that is far ahead
    timeline.finish(RT_OK, "")
    cdef Memory memory = allocate(timeline.device, nbytes, alignment, False)
    memory.allocated_on = timeline
    return memory
