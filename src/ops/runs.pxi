"""A strided copy or fill as runs of bytes, which is how backends take it."""

from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memset

from rtcore._native._backend cimport RT_MAX_DIMENSIONS, RT_NOT_SUPPORTED, RT_OK, rt_backend, rt_strided


cdef struct Runs:
    rt_strided layout  # with no dimensions, it is a single run
    uint64_t extents[RT_MAX_DIMENSIONS]
    uint64_t target_strides[RT_MAX_DIMENSIONS]
    uint64_t source_strides[RT_MAX_DIMENSIONS]


cdef struct Cursor:
    uint64_t target, source  # of the current run
    uint64_t index[RT_MAX_DIMENSIONS]


cdef struct Route:
    rt_backend* table
    void* device
    void* target_device  # both are set for a copy between two devices, and otherwise neither
    void* source_device
    bint remote          # a side is memory of a device other than the stream's


cdef int check_distinct_elements(tuple shape, tuple strides, object item, str what) except -1:
    """Each axis must step over all that the finer ones reach, as in any view made by indexing."""
    reach = item
    for stride, extent in sorted([pair for pair in zip(strides, shape) if pair[1] > 1]):
        if stride < reach:
            raise ValueError(
                f"the elements of {what} overlap each other: it has shape {shape} and strides {strides}")
        reach += stride * (extent - 1)
    return 0


cdef int plan_runs(Runs* runs, tuple shape, uint64_t item, tuple target, tuple source) except -1:
    """With as few dimensions as it can. The addresses are left for later."""
    cdef uint64_t extent, to, start
    cdef uint32_t count = 0
    memset(&runs.layout, 0, sizeof(rt_strided))
    runs.layout.run_bytes, runs.layout.extents = item, &runs.extents[0]
    runs.layout.target_strides, runs.layout.source_strides = &runs.target_strides[0], &runs.source_strides[0]
    if not shape:
        return 0
    axes = [axis for axis in zip(target, source, shape) if axis[2] > 1]
    for to, start, extent in sorted(axes, reverse=True):
        if (
            count and runs.target_strides[count - 1] == to * extent
            and runs.source_strides[count - 1] == start * extent
        ):
            count -= 1
            extent *= runs.extents[count]
        runs.extents[count], runs.target_strides[count], runs.source_strides[count] = extent, to, start
        count += 1
    if count and runs.target_strides[count - 1] == runs.source_strides[count - 1] == item:
        count -= 1
        runs.layout.run_bytes *= runs.extents[count]
    runs.layout.dimensions = count
    return 0


cdef object count_runs(Runs* runs):
    count = 1
    for axis in range(runs.layout.dimensions):
        count *= runs.extents[axis]
    return count


cdef inline void first_run(Runs* runs, Cursor* cursor) noexcept nogil:
    cursor.target, cursor.source = runs.layout.target, runs.layout.source
    memset(cursor.index, 0, runs.layout.dimensions * sizeof(uint64_t))


cdef bint next_run(Runs* runs, Cursor* cursor) noexcept nogil:
    cdef uint32_t axis = runs.layout.dimensions
    while axis:
        axis -= 1
        cursor.index[axis] += 1
        cursor.target += runs.target_strides[axis]
        cursor.source += runs.source_strides[axis]
        if cursor.index[axis] < runs.extents[axis]:
            return True
        cursor.index[axis] = 0
        cursor.target -= runs.extents[axis] * runs.target_strides[axis]
        cursor.source -= runs.extents[axis] * runs.source_strides[axis]
    return False


cdef int copy_run(Route* route, void* stream, uint64_t to, uint64_t start, uint64_t size) except? -1 nogil:
    cdef int status = RT_NOT_SUPPORTED
    if route.target_device != NULL:
        return route.table.copy_peer(
            route.device, stream, route.target_device, to, route.source_device, start, size)
    if route.remote:
        status = route.table.copy_remote(route.device, stream, to, start, size)
    return route.table.copy(route.device, stream, to, start, size) if status == RT_NOT_SUPPORTED else status


cdef int copy_runs(Route* route, void* stream, Runs* runs) except? -1 nogil:
    cdef Cursor cursor
    cdef int status
    if runs.layout.dimensions:
        status = route.table.copy_strided(route.device, stream, &runs.layout)
        if status != RT_NOT_SUPPORTED:
            return status
    first_run(runs, &cursor)
    while True:
        status = copy_run(route, stream, cursor.target, cursor.source, runs.layout.run_bytes)
        if status != RT_OK or not next_run(runs, &cursor):
            return status


cdef int fill_runs(
    rt_backend* table, void* device, void* stream, Runs* runs, const char* pattern, uint32_t width,
) except? -1 nogil:
    cdef Cursor cursor
    cdef int status
    if runs.layout.dimensions:
        status = table.fill_strided(device, stream, &runs.layout, pattern, width)
        if status != RT_NOT_SUPPORTED:
            return status
    first_run(runs, &cursor)
    while True:
        status = table.fill(device, stream, cursor.target, pattern, width, runs.layout.run_bytes // width)
        if status != RT_OK or not next_run(runs, &cursor):
            return status
