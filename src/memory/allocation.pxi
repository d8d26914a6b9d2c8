"""Allocations from a backend, and what happens when it has no more."""

cimport cython

from rtcore._native._backend cimport RT_HOST_DEVICE, RT_NOT_SUPPORTED, RT_OK, RT_OUT_OF_MEMORY
from rtcore._native._base cimport (
    OWNED, Deadline, DeviceCore, Resource, Timeline, begin_operation, call_backend, capture_is_open,
    cold_path, empty_operation, forget_last_use, free_in_order, free_when_unused, leave_operation, process,
    reuse, set_first_use, sleep_or_raise, start_deadline, to_index,
)

from rtcore._errors import CaptureError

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
        if self.allocated_on is not None and self.allocated_on.origin != OWNED:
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
        return self.destroy_here_if_safe()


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
        if not (self.other_uses.empty() and self.used_on is timeline and free_in_order(timeline, self.base)):
            return self.dispose_when_idle()
        if not self.remembered:
            self.allocated_on = None
            # Each store of None counts a reference to it, and so waits for the one before.
            if self.semantic is not None:
                self.semantic = None
            forget_last_use(self)
            self.locks = 0
            reuse(self)
            (<AllocatingDevice>self.device).spare_freed_on = <void*>timeline
            (<AllocatingDevice>self.device).spare = self
        return 0

    cdef int destroy(self) except -1:
        return free_when_unused(self.device, self.base)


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
    horizons = {each: (<Timeline>each).submitted for each in list(device.timelines)}
    while waited:  # what one stream lets go of may then wait for another
        waited = False
        for timeline, horizon in horizons.items():
            try:
                while timeline.deferred_bytes and timeline.first_deferred() <= horizon:
                    timeline.wait(timeline.first_deferred(), &deadline)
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
    device.disposer.flush(&deadline, FOREVER)
    for timeline in list(device.timelines):
        timeline.confirm_frees(&deadline)
    device.disposer.flush(&deadline, FOREVER)  # a closed stream's count once it is destroyed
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
        waiting = device.disposer.backlog_bytes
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
    if device.disposer.backlog_bytes > MAX_BACKLOG_BYTES:
        start_deadline(&deadline, None)
        device.disposer.flush(&deadline, FOREVER)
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
    cdef AllocatingDevice device = <AllocatingDevice>timeline.device
    cdef uint64_t padded = nbytes + padding(device, alignment)
    if not (nbytes and device.info.has_ordered_allocation):
        return allocate_for(timeline, nbytes, alignment)
    cdef OrderedAllocation memory = <OrderedAllocation>device.spare
    cdef bint just_freed = (
        memory is not None and device.spare_freed_on == <void*>timeline and padded <= memory.nbytes)
    if memory is None:
        memory = OrderedAllocation.__new__(OrderedAllocation)
        memory.device = device
    device.spare = None
    cdef int status = queue_allocation(timeline, memory, padded, just_freed)
    if status != RT_OK:
        cold_path()
        if status == RT_OUT_OF_MEMORY and padded <= device.info.total_memory:
            reclaim(device)
            status = queue_allocation(timeline, memory, padded, False)
        if status == RT_NOT_SUPPORTED:
            return allocate_for(timeline, nbytes, alignment)
        if status != RT_OK:
            raise allocation_error(device, status, nbytes, False)
    memory.nbytes, memory.allocated_on = nbytes, timeline
    memory.pointer = align_up(memory.base, alignment)
    return memory


cdef inline int queue_allocation(
    Timeline timeline, OrderedAllocation memory, uint64_t nbytes, bint just_freed,
) except -1:
    """Sets `memory.base` and returns the status, which is RT_NOT_SUPPORTED in a capture too."""
    cdef DeviceCore device = timeline.device
    cdef int status
    begin_operation(timeline)
    try:
        if timeline.capture is not None:
            cold_path()
            return RT_NOT_SUPPORTED
        set_first_use(memory, timeline, timeline.current)
        # Taking back what this stream has just freed is a hit in the driver's pool, and never waits.
        if just_freed:
            status = call_backend(
                device, device.table.allocate_ordered, timeline.native, nbytes, &memory.base)
        else:
            with nogil:
                status = device.table.allocate_ordered(device.native, timeline.native, nbytes, &memory.base)
    finally:
        leave_operation(timeline)
    if status == RT_NOT_SUPPORTED:  # the backend could not make its pool
        device.info.has_ordered_allocation = False
    return status


cdef Memory allocate_for(Timeline timeline, uint64_t nbytes, uint64_t alignment):
    """Ordinary memory, where the backend or a capture allows no other."""
    empty_operation(timeline)
    cdef Memory memory = allocate(timeline.device, nbytes, alignment, False)
    memory.allocated_on = timeline
    return memory
