"""A launch's grid, block and shared memory, and the options that go with them."""

from cpython.tuple cimport PyTuple_GET_ITEM, PyTuple_GET_SIZE
from libc.stdint cimport uint32_t, uint64_t

from rtcore._native._backend cimport (
    RT_HAS_CLUSTERS, RT_HAS_COOPERATIVE, RT_HAS_PDL, RT_LAUNCH_COOPERATIVE, RT_LAUNCH_PDL, RT_NOT_SUPPORTED,
    rt_launch, rt_launch_options,
)
from rtcore._native._base cimport DeviceCore, call_backend, hold, read_small_int, to_index

import numpy as np

from rtcore._errors import UnsupportedError

cdef enum:
    MAX_CAPACITIES = 64

# Kernels that were launched plainly though some path reaches a grid-wide barrier, by their device.
barrier_suspects = {}


cdef tuple as_extents(object value):
    return tuple(value) if isinstance(value, (tuple, list)) else (value,)


cdef inline bint read_plain_extent(object value, uint32_t* into, uint32_t lowest, uint32_t highest) noexcept:
    cdef long long extent = 0
    if not read_small_int(value, &extent):
        return False
    into[0] = <uint32_t>extent
    return lowest <= extent <= highest


cdef inline int read_extents(
    object value, uint32_t* into, uint32_t lowest, uint32_t* highest, str what,
) except -1:
    into[1] = into[2] = 1
    if read_plain_extent(value, into, lowest, highest[0]):
        return 0
    return read_any_extents(value, into, lowest, highest, what)


cdef int read_any_extents(
    object value, uint32_t* into, uint32_t lowest, uint32_t* highest, str what,
) except -1:
    cdef Py_ssize_t axis
    if type(value) is not tuple:
        value = as_extents(value)
    if not 1 <= PyTuple_GET_SIZE(value) <= 3:
        raise ValueError(f"{what} must have one to three extents, not {len(value)}")
    for axis in range(PyTuple_GET_SIZE(value)):
        if read_plain_extent(<object>PyTuple_GET_ITEM(value, axis), into + axis, lowest, highest[axis]):
            continue
        extent = to_index(value[axis], f"each extent of {what}")
        if not lowest <= extent <= highest[axis]:
            raise ValueError(
                f"{what}'s {'xyz'[axis]} extent must be {lowest} to {highest[axis]} on this device, "
                f"not {extent}"
            )
        into[axis] = extent
    return 0


cdef inline int read_block(Kernel kernel, object block, PyObject* shared, rt_launch* shape) except -1:
    """`shared` is NULL if it was not given."""
    if block is None and kernel.has_block:
        shape.block = kernel.block
    else:
        if block is None:
            raise TypeError(
                f"kernel {kernel.name!r} requires no particular block size, so block cannot be None")
        read_extents(block, shape.block, 1, kernel.device.info.max_block, "block")
        if kernel.has_block:
            check_required_block(kernel, shape.block)
    if shape.block[0] * shape.block[1] * shape.block[2] > kernel.info.max_threads_per_block:
        raise ValueError(
            f"kernel {kernel.name!r} can have at most {kernel.info.max_threads_per_block} threads in "
            "a block, "
            f"not {shape.block[0] * shape.block[1] * shape.block[2]}"
        )
    shape.shared_bytes = kernel.shared
    if shared != NULL or kernel.shared > kernel.info.max_dynamic_shared_bytes:
        shape.shared_bytes = shared_bytes_for(kernel, 0 if shared == NULL else <object>shared)
    return 0


cdef uint32_t shared_bytes_for(Kernel kernel, object shared) except? 0:
    cdef uint32_t given = kernel.allow_shared(shared)
    if given >= kernel.shared:
        return given
    if given:
        raise ValueError(f"kernel {kernel.name!r} needs {kernel.shared} bytes of shared memory, not {given}")
    return kernel.allow_shared(kernel.shared)


cdef tuple as_triple(const uint32_t* extents):
    return extents[0], extents[1], extents[2]


cdef int check_required_block(Kernel kernel, const uint32_t* block) except -1:
    if block[0] != kernel.block[0] or block[1] != kernel.block[1] or block[2] != kernel.block[2]:
        raise ValueError(
            f"kernel {kernel.name!r} was compiled for a block of {as_triple(kernel.block)}, not "
            f"{as_triple(block)}. Pass None for the block."
        )
    return 0


cdef bint has_feature(DeviceCore device, uint32_t feature) except -1:
    cdef uint32_t features = 0
    cdef int status = call_backend(device, device.table.device_features, &features)
    if status != RT_NOT_SUPPORTED:
        device.check(status, "report its features")
    return features & feature != 0


cdef int require_feature(DeviceCore device, uint32_t feature, str what, str needs) except -1:
    if not has_feature(device, feature):
        raise UnsupportedError(f"{device.label} has no {what}, which needs {needs}.")
    return 0


cdef tuple required_cluster(DeviceCore device, void* function, object info):
    cdef uint32_t[3] cluster = [0, 0, 0]
    if info.cluster is not None or not has_feature(device, RT_HAS_CLUSTERS):
        return info.cluster
    device.check(call_backend(device, device.table.function_cluster, function, cluster), "describe a kernel")
    return as_triple(cluster) if cluster[0] else None


cdef bint needs_options(Kernel kernel) except -1:
    """Whether every launch of it is more than a plain one."""
    info, triton = kernel._info, kernel._info.triton
    if triton is not None and (triton.num_ctas > 1 or any([size for size, _ in triton.scratch])):
        return True
    return kernel.cluster is not None or info.cooperative or info.pdl or info.grid_barrier != "none"


cdef bint to_flag(object value, str what) except -1:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{what} must be True or False, not {type(value).__name__}")
    return value


cdef int read_options(
    Kernel kernel, object cluster, object cooperative, object pdl, rt_launch_options* options,
) except -1:
    cdef DeviceCore device = kernel.device
    info = kernel._info
    if cluster is not None and info.triton is not None:
        raise ValueError(
            f"kernel {kernel.name!r} is Triton's, so its cluster is the num_ctas it was compiled with")
    if cluster is not None or kernel.cluster is not None:
        require_feature(device, RT_HAS_CLUSTERS, "thread block clusters", "a GPU of compute capability 9.0")
        cluster = kernel.cluster if cluster is None else cluster
        read_extents(cluster, options.cluster, 1, device.info.max_grid, "cluster")
        if kernel.cluster is not None and as_triple(options.cluster) != kernel.cluster:
            raise ValueError(
                f"kernel {kernel.name!r} was compiled for a cluster of {kernel.cluster}, not "
                f"{as_triple(options.cluster)}"
            )
    if to_flag(cooperative, "cooperative") or info.cooperative:
        require_feature(device, RT_HAS_COOPERATIVE, "cooperative launch", "a GPU that supports it")
        options.flags |= RT_LAUNCH_COOPERATIVE
    elif info.grid_barrier == "always":
        require_feature(device, RT_HAS_COOPERATIVE, "grid-wide barrier", "a GPU with cooperative launch")
        raise ValueError(
            f"kernel {kernel.name!r} always reaches a grid-wide barrier, which would lose the GPU in a plain "
            "launch. Pass cooperative=True."
        )
    if to_flag(pdl, "pdl") or info.pdl:
        require_feature(device, RT_HAS_PDL, "programmatic dependent launch", "compute capability 9.0")
        options.flags |= RT_LAUNCH_PDL
    return 0


cdef int read_grid(Kernel kernel, object grid, rt_launch* shape, rt_launch_options* options) except -1:
    """It follows the block and the options, since whether a grid fits depends on them."""
    cdef int axis
    read_extents(grid, shape.grid, 0, kernel.device.info.max_grid, "grid")
    if not (kernel.needs_options or options.flags or options.cluster[0]):
        return 0
    if kernel._info.triton is not None:
        blocks = kernel._info.triton.num_ctas * <object>shape.grid[0], shape.grid[1], shape.grid[2]
        read_extents(blocks, shape.grid, 0, kernel.device.info.max_grid, "grid")
    for axis in range(3 if options.cluster[0] else 0):
        if shape.grid[axis] % options.cluster[axis]:
            raise ValueError(
                f"grid {as_triple(shape.grid)} counts blocks, and must be a multiple of the cluster "
                f"{as_triple(options.cluster)}"
            )
    if options.cluster[0] or options.flags & RT_LAUNCH_COOPERATIVE:
        check_resident(kernel, shape, options)
    return 0


cdef object count_blocks(rt_launch* shape):
    return <object>shape.grid[0] * shape.grid[1] * shape.grid[2]


cdef int check_resident(Kernel kernel, rt_launch* shape, rt_launch_options* options) except -1:
    if not count_blocks(shape):
        return 0
    capacity = capacity_of(kernel, shape, options)
    threads = shape.block[0] * shape.block[1] * shape.block[2]
    each = f"of {threads} threads and {shape.shared_bytes} shared bytes"
    if options.cluster[0] and not capacity:
        raise ValueError(
            f"kernel {kernel.name!r}: not even one cluster of "
            f"{as_triple(options.cluster)} blocks {each} fits "
            f"on {kernel.device.label}. Use a smaller cluster or block, or less shared memory."
        )
    if options.flags & RT_LAUNCH_COOPERATIVE and count_blocks(shape) > capacity:
        raise ValueError(
            f"kernel {kernel.name!r}: all {count_blocks(shape)} blocks of a "
            "cooperative launch must be resident "
            f"at once, and {kernel.device.label} holds {capacity} blocks {each}"
        )
    return 0


cdef object capacity_of(Kernel kernel, rt_launch* shape, rt_launch_options* options):
    cdef DeviceCore device = kernel.device
    cdef uint64_t blocks = 0
    key = as_triple(shape.block), shape.shared_bytes, as_triple(options.cluster), options.flags
    if kernel.capacities is None or len(kernel.capacities) > MAX_CAPACITIES:
        kernel.capacities = {}
    capacity = kernel.capacities.get(key)
    if capacity is None:
        kernel.check_open()
        device.check_usable()
        _held = hold(kernel.resource)
        device.check(
            call_backend(device, device.table.function_capacity, kernel.native, shape, options, &blocks),
            "find how many blocks fit",
        )
        capacity = kernel.capacities[key] = blocks
    return capacity
