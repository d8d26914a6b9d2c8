"""The CUDA backend's strided copies and fills.

One call of the driver's covers up to two axes of a copy, or one of a fill, and is repeated for the rest.
Where that would take more than a few calls, a kernel does the work instead, if it can reach the memory.
"""

from libc.stdint cimport uint8_t, uint16_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy, memset

cimport cuda.bindings.cydriver as cu

from rtcore._native._backend cimport (
    RT_NOT_READY, RT_OK, RT_OUT_OF_MEMORY, RT_SOURCE_PAGEABLE, RT_SOURCE_REMOTE, RT_TARGET_PAGEABLE,
    RT_TARGET_REMOTE, rt_backend, rt_strided,
)

cdef extern from "strided_kernel.h" nogil:
    const char* STRIDED_PTX
    enum:
        MOST_AXES
        LONGEST_PATTERN

    ctypedef struct Axis:
        uint64_t extent, target_stride, source_stride

    ctypedef struct StridedArguments:
        uint64_t target, source, units
        uint32_t unit_bytes, axis_count
        unsigned char pattern[LONGEST_PATTERN]
        Axis axes[MOST_AXES]

cdef uint64_t FEW_CALLS = 4
# A load waits for the GPU's queued work, so up to this many calls are better than a load behind busy work.
cdef uint64_t MOST_CALLS_TO_AVOID_LOAD = 256
cdef uint32_t KERNEL_BLOCK = 256
cdef uint64_t KERNEL_MOST_BLOCKS = 1 << 16


# Axes

cdef struct Axes:
    int count
    Axis items[MOST_AXES]  # innermost first


cdef void append_axis(Axes* axes, uint64_t extent, uint64_t to_stride, uint64_t from_stride) noexcept nogil:
    if extent > 1:
        axes.items[axes.count] = Axis(extent, to_stride, from_stride)
        axes.count += 1


cdef void append_layout(Axes* axes, const rt_strided* layout, bint has_source) noexcept nogil:
    cdef int at
    for at in range(<int>layout.dimensions - 1, -1, -1):
        append_axis(
            axes, layout.extents[at], layout.target_strides[at],
            layout.source_strides[at] if has_source else 0,
        )


cdef Axis take_axis(Axes* axes, int at) noexcept nogil:
    """Leaves an extent of 1 in its place. Position -1 stands for no axis."""
    if at < 0:
        return Axis(1, 0, 0)
    cdef Axis taken = axes.items[at]
    axes.items[at].extent = 1
    return taken


cdef uint64_t count_indices(const Axes* axes) noexcept nogil:
    cdef uint64_t total = 1
    cdef int at
    for at in range(axes.count):
        total *= axes.items[at].extent
    return total


cdef void advance_to(const Axes* axes, uint64_t index, uint64_t* target, uint64_t* source) noexcept nogil:
    cdef int at
    for at in range(axes.count):
        target[0] += index % axes.items[at].extent * axes.items[at].target_stride
        source[0] += index % axes.items[at].extent * axes.items[at].source_stride
        index //= axes.items[at].extent


cdef uint32_t widest_unit(const rt_strided* layout, uint32_t pattern_size, uint32_t limit) noexcept nogil:
    """The largest power of two, up to `limit`, to which every address is aligned. A copy has no pattern."""
    cdef uint64_t bits = limit | layout.target | layout.run_bytes | (pattern_size or layout.source)
    cdef uint32_t at
    for at in range(layout.dimensions):
        bits |= layout.target_strides[at] | (0 if pattern_size else layout.source_strides[at])
    return bits & (~bits + 1)


# The kernels

cdef int load_strided_kernels(Gpu* gpu) except? -1 nogil:
    cdef StridedKernels* kernels = <StridedKernels*>calloc(1, sizeof(StridedKernels))
    cdef cu.CUmodule module = NULL
    if kernels == NULL:
        return RT_OK
    cdef int status = (
        checked(cu.cuModuleLoadData(&module, STRIDED_PTX), "cuModuleLoadData")
        or load_function(module, "rtcore_copy_strided", &kernels.copy)
        or load_function(module, "rtcore_fill_strided", &kernels.fill)
    )
    if status != RT_OK:
        kernels.copy = kernels.fill = NULL
    # Only a shortage of memory is worth another try. Any other refusal, as with the JIT disabled, is kept.
    cdef bint kept = status != RT_OUT_OF_MEMORY and compare_and_swap_handle(
        <void**>&gpu.strided_kernels, NULL, kernels)
    if module != NULL and not (kept and status == RT_OK):
        cu.cuModuleUnload(module)
    if not kept:
        free(kernels)
    return only_if_fatal(status)


cdef int load_unless_busy(Gpu* gpu, cu.CUstream stream, uint64_t calls) except? -1 nogil:
    # A capture always loads, or the same work could give graphs that cannot update each other.
    cdef bint capturing = False
    cdef int status = is_capturing(gpu, stream, &capturing)
    if status == RT_OK and not capturing and calls <= MOST_CALLS_TO_AVOID_LOAD:
        status = checked(cu.cuStreamQuery(stream), "cuStreamQuery")
    return RT_OK if status == RT_NOT_READY else status or load_strided_kernels(gpu)


cdef int choose_kernel(
    Gpu* gpu, cu.CUstream stream, const rt_strided* layout, uint64_t calls, bint fills, cu.CUfunction* kernel,
) except? -1 nogil:
    """Gives NULL if the driver's calls are to do the work."""
    cdef ContextScope scope
    cdef int status = RT_OK
    kernel[0] = NULL
    if calls <= FEW_CALLS or layout.flags:
        return RT_OK
    if strided_kernels_of(gpu) == NULL:
        status = enter_relaxed(gpu, &scope) or leave(&scope, load_unless_busy(gpu, stream, calls), NULL)
    cdef StridedKernels* kernels = strided_kernels_of(gpu)
    if kernels != NULL:
        kernel[0] = kernels.fill if fills else kernels.copy
    return status


cdef int launch_strided(
    cu.CUstream stream, cu.CUfunction kernel, const rt_strided* layout, const void* pattern, uint32_t size,
) except? -1 nogil:
    cdef StridedArguments arguments
    cdef void* address = &arguments
    cdef Axes axes
    cdef uint32_t unit = widest_unit(layout, size, 16)
    memset(&arguments, 0, sizeof(arguments))
    axes.count = 0
    append_axis(&axes, (size or layout.run_bytes) // unit, unit, unit)
    if size:
        memcpy(arguments.pattern, pattern, size)
        append_axis(&axes, layout.run_bytes // size, size, 0)
    append_layout(&axes, layout, size == 0)
    arguments.target, arguments.source = layout.target, layout.source
    arguments.units, arguments.unit_bytes, arguments.axis_count = count_indices(&axes), unit, axes.count
    memcpy(arguments.axes, axes.items, axes.count * sizeof(Axis))
    cdef uint32_t blocks = min((arguments.units - 1) // KERNEL_BLOCK + 1, KERNEL_MOST_BLOCKS)
    return checked(
        cu.cuLaunchKernel(kernel, blocks, 1, 1, KERNEL_BLOCK, 1, 1, 0, stream, &address, NULL),
        "cuLaunchKernel",
    )


# Copies

cdef inline bint is_pitch(Gpu* gpu, uint64_t stride, uint64_t width) noexcept nogil:
    return width <= stride <= gpu.max_pitch


cdef inline bint holds_rows(uint64_t stride, uint64_t pitch, uint64_t rows) noexcept nogil:
    return stride % pitch == 0 and stride // pitch >= rows


cdef void take_largest_box(Gpu* gpu, Axes* axes, uint64_t width, Axis* rows, Axis* planes) noexcept nogil:
    """Takes the axes that one copy can cover: both sides have rows at a pitch, and planes of whole rows."""
    cdef int row_at, plane_at, best_rows = -1, best_planes = -1
    cdef uint64_t most = 1
    cdef Axis row, plane
    for row_at in range(axes.count):
        row = axes.items[row_at]
        if not (is_pitch(gpu, row.target_stride, width) and is_pitch(gpu, row.source_stride, width)):
            continue
        if row.extent > most:
            most, best_rows, best_planes = row.extent, row_at, -1
        for plane_at in range(row_at + 1, axes.count):
            plane = axes.items[plane_at]
            if (
                row.extent * plane.extent > most
                and holds_rows(plane.target_stride, row.target_stride, row.extent)
                and holds_rows(plane.source_stride, row.source_stride, row.extent)
            ):
                most, best_rows, best_planes = row.extent * plane.extent, row_at, plane_at
    rows[0], planes[0] = take_axis(axes, best_rows), take_axis(axes, best_planes)


cdef Endpoint side_of(
    uint64_t pitch, uint64_t plane_stride, uint64_t rows, bint pageable
) noexcept nogil:
    return Endpoint(0, pitch, plane_stride // pitch if plane_stride else rows, pageable, NULL, NULL)


cdef int copy_by_boxes(
    Gpu* gpu, cu.CUstream stream, const rt_strided* layout, const Axes* rest, Axis rows, Axis planes,
) except? -1 nogil:
    cdef Box box = Box(layout.run_bytes, rows.extent, planes.extent)
    cdef Endpoint target = side_of(
        rows.target_stride, planes.target_stride, rows.extent, layout.flags & RT_TARGET_PAGEABLE)
    cdef Endpoint source = side_of(
        rows.source_stride, planes.source_stride, rows.extent, layout.flags & RT_SOURCE_PAGEABLE)
    cdef uint64_t index
    cdef int status
    for index in range(count_indices(rest)):
        target.address, source.address = layout.target, layout.source
        advance_to(rest, index, &target.address, &source.address)
        if layout.flags & (RT_TARGET_REMOTE | RT_SOURCE_REMOTE):
            status = route(gpu, stream, target, source, box)
        else:
            status = copy_box(stream, &target, &source, box)
        if status != RT_OK:
            return status
    return RT_OK


cdef int copy_strided(void* gpu, void* stream, const rt_strided* layout) except? -1 nogil:
    cdef ContextScope scope
    cdef cu.CUstream queue = <cu.CUstream>stream
    cdef cu.CUfunction kernel
    cdef Axes axes
    cdef Axis rows, planes
    axes.count = 0
    append_layout(&axes, layout, True)
    take_largest_box(<Gpu*>gpu, &axes, layout.run_bytes, &rows, &planes)
    cdef int status = choose_kernel(<Gpu*>gpu, queue, layout, count_indices(&axes), False, &kernel)
    if kernel != NULL:
        return status or enter(gpu, &scope) or leave(
            &scope, launch_strided(queue, kernel, layout, NULL, 0), NULL)
    return status or enter_relaxed(gpu, &scope) or leave(
        &scope, copy_by_boxes(<Gpu*>gpu, queue, layout, &axes, rows, planes), NULL)


# Fills

cdef int set_rows(
    cu.CUstream stream, uint64_t target, const uint8_t* value, uint32_t unit, uint64_t width, Axis rows,
) except? -1 nogil:
    """Sets `width` units in each row."""
    cdef uint16_t half
    cdef uint32_t word
    cdef uint64_t height = rows.extent, pitch = rows.target_stride or width * unit
    if unit == 1:
        return checked(
            cu.cuMemsetD2D8Async(target, pitch, value[0], width, height, stream), "cuMemsetD2D8Async")
    if unit == 2:
        memcpy(&half, value, 2)
        return checked(
            cu.cuMemsetD2D16Async(target, pitch, half, width, height, stream), "cuMemsetD2D16Async")
    memcpy(&word, value, 4)
    return checked(cu.cuMemsetD2D32Async(target, pitch, word, width, height, stream), "cuMemsetD2D32Async")


cdef int fill_by_rows(
    cu.CUstream stream, uint64_t start, const uint8_t* pattern, uint32_t unit, uint64_t width,
    const Axes* rest, Axis rows,
) except? -1 nogil:
    cdef uint64_t index, target, column
    cdef int status
    for index in range(count_indices(rest)):
        target, column = start, 0
        advance_to(rest, index, &target, &column)
        status = set_rows(stream, target, pattern + column, unit, width, rows)
        if status != RT_OK:
            return status
    return RT_OK


cdef int fill_strided(
    void* gpu, void* stream, const rt_strided* layout, const void* pattern, uint32_t size,
) except? -1 nogil:
    cdef ContextScope scope
    cdef cu.CUstream queue = <cu.CUstream>stream
    cdef cu.CUfunction kernel = NULL
    cdef Axes axes
    cdef uint32_t unit = widest_unit(layout, size, 4)
    cdef uint64_t width = layout.run_bytes // unit
    cdef int at, longest = -1, status = RT_OK
    axes.count = 0
    if size > unit:
        # A memset repeats one unit, so a wider pattern is set a column at a time.
        width = 1
        append_axis(&axes, layout.run_bytes // size, size, 0)
    append_layout(&axes, layout, False)
    for at in range(axes.count):
        if is_pitch(<Gpu*>gpu, axes.items[at].target_stride, width * unit) and (
            longest < 0 or axes.items[at].extent > axes.items[longest].extent
        ):
            longest = at
    cdef Axis rows = take_axis(&axes, longest)
    append_axis(&axes, size // unit, unit, unit)
    if size <= LONGEST_PATTERN:
        status = choose_kernel(<Gpu*>gpu, queue, layout, count_indices(&axes), True, &kernel)
    status = status or enter(gpu, &scope)
    if status != RT_OK:
        return status
    if kernel != NULL:
        return leave(&scope, launch_strided(queue, kernel, layout, pattern, size), NULL)
    status = fill_by_rows(queue, layout.target, <const uint8_t*>pattern, unit, width, &axes, rows)
    return leave(&scope, status, NULL)


cdef void add_strided_slots(rt_backend* table) noexcept:
    table.copy_strided = copy_strided
    table.fill_strided = fill_strided
