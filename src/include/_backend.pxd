# backend.h for Cython. A slot returns -1 when a backend written in Cython has raised.
from libc.stdint cimport int32_t, uint32_t, uint64_t

cdef extern from "rtcore/backend.h" nogil:
    const char* RT_BACKEND_CAPSULE
    const char* RT_EXECUTOR_CAPSULE
    enum:
        RT_BACKEND_ABI
        RT_PYTHON_ERROR
        RT_OK, RT_INVALID_VALUE, RT_OUT_OF_MEMORY, RT_DEINITIALIZED, RT_INVALID_HANDLE
        RT_NOT_FOUND, RT_NOT_READY, RT_NOT_SUPPORTED
        RT_HOST_DEVICE, RT_FAULT_ENDS_DEVICE, RT_QUERIES_CAN_SLEEP, RT_RELEASES_ARE_SAFE
        RT_SCHEDULE_AUTO, RT_SCHEDULE_SPIN, RT_SCHEDULE_YIELD, RT_SCHEDULE_BLOCKING, RT_SCHEDULE_MASK
        RT_EVENT_TIMING, RT_EVENT_BLOCKING
        RT_CAPTURE_GLOBAL, RT_CAPTURE_THREAD_LOCAL, RT_CAPTURE_RELAXED
        RT_NODE_KERNEL
        RT_TEXT_SIZE
        RT_HAS_CLUSTERS, RT_HAS_COOPERATIVE, RT_HAS_PDL, RT_HAS_TENSOR_MAPS
        RT_LAUNCH_COOPERATIVE, RT_LAUNCH_PDL
        RT_REGION_READ_ONLY, RT_REGION_RACES_UNCHECKED
        RT_MAX_DIMENSIONS
        RT_TARGET_PAGEABLE, RT_SOURCE_PAGEABLE, RT_TARGET_REMOTE, RT_SOURCE_REMOTE
        RT_TENSOR_MAP_BYTES

    bint rt_status_is_fatal(int status)

    ctypedef struct rt_failure:
        char name[128]
        char call[128]
        char text[1024]

    ctypedef struct rt_device_info:
        char name[256]
        char arch[32]
        uint64_t handle, context, total_memory, l2_cache_size
        uint32_t compute_major, compute_minor, max_threads_per_block
        uint32_t max_block[3]
        uint32_t max_grid[3]
        uint32_t max_shared_memory_per_block, warp_size, clock_rate_khz, multiprocessor_count
        uint32_t alignment, has_ordered_allocation

    ctypedef void (*rt_host_function)(void*) noexcept nogil
    ctypedef void (*rt_notification)(void*, int) noexcept nogil
    ctypedef void (*rt_task)(void*, uint64_t, uint32_t) noexcept nogil

    ctypedef struct rt_executor:
        void* self
        uint32_t threads
        void (*run)(void*, rt_task, void*) noexcept nogil
        void (*run_parallel)(void*, rt_task, void*, uint64_t) noexcept nogil

    ctypedef struct rt_stream_options:
        int priority, run_inline
        const rt_executor* executor

    ctypedef struct rt_launch:
        uint32_t grid[3]
        uint32_t block[3]
        uint32_t shared_bytes, params_size
        const void* params
        void** arguments

    ctypedef struct rt_function_info:
        uint32_t max_threads_per_block, static_shared_bytes, max_dynamic_shared_bytes
        uint32_t registers, local_bytes, constant_bytes

    ctypedef struct rt_region:
        uint64_t pointer, nbytes
        uint32_t item_size, argument
        int32_t params_offset
        uint32_t flags

    ctypedef struct rt_launch_options:
        uint32_t size, flags
        uint32_t cluster[3]
        uint32_t region_count
        const rt_region* regions
        void** node

    ctypedef struct rt_strided:
        uint64_t target, source, run_bytes
        uint32_t dimensions, flags
        const uint64_t* extents
        const uint64_t* target_strides
        const uint64_t* source_strides

    ctypedef struct rt_tensor_map:
        uint64_t pointer
        uint32_t data_type, rank, interleave, swizzle, l2_promotion, fill
        uint64_t extents[5]
        uint64_t strides[4]
        uint32_t box[5]
        uint32_t element_strides[5]

    ctypedef struct rt_graph_refusal:
        void* node
        const char* reason

    ctypedef struct rt_graph_visitor:
        void* self
        int (*node)(void*, void*, int, void*) except? -1 nogil
        int (*edge)(void*, void*, void*) except? -1 nogil

    ctypedef struct rt_pointer_info:
        int device_index, on_host

    ctypedef int (*rt_query)(void*, void*, uint64_t) except? -1 nogil

    ctypedef struct rt_backend:
        uint32_t size, abi
        uint64_t traits
        void (*explain)(int, rt_failure*) noexcept nogil

        int (*device_count)(int*) except? -1 nogil
        int (*device_open)(int, void**, rt_device_info*) except? -1 nogil
        int (*device_memory)(void*, uint64_t*, uint64_t*) except? -1 nogil
        int (*device_get_flags)(void*, uint32_t*) except? -1 nogil
        int (*device_set_flags)(void*, uint32_t) except? -1 nogil
        int (*device_push)(void*) except? -1 nogil
        int (*device_pop)(void*) except? -1 nogil
        int (*device_synchronize)(void*) except? -1 nogil
        int (*device_adopt_thread)(void*) except? -1 nogil

        int (*allocate)(void*, uint64_t, uint64_t*) except? -1 nogil
        int (*free)(void*, uint64_t) except? -1 nogil
        int (*allocate_pinned)(void*, uint64_t, uint64_t*) except? -1 nogil
        int (*free_pinned)(void*, uint64_t) except? -1 nogil
        int (*allocate_ordered)(void*, void*, uint64_t, uint64_t*) except? -1 nogil
        int (*free_ordered)(void*, void*, uint64_t) except? -1 nogil
        int (*trim_ordered)(void*) except? -1 nogil

        int (*stream_create)(void*, rt_stream_options*, void**) except? -1 nogil
        int (*stream_destroy)(void*, void*) except? -1 nogil
        rt_query stream_query
        int (*stream_wait)(void*, void*, void*) except? -1 nogil
        int (*stream_recover)(void*, void*) except? -1 nogil

        int (*event_create)(void*, uint32_t, void**) except? -1 nogil
        int (*event_destroy)(void*, void*) except? -1 nogil
        int (*event_record)(void*, void*, void*) except? -1 nogil
        rt_query event_query
        int (*event_elapsed)(void*, void*, void*, double*) except? -1 nogil

        int (*copy)(void*, void*, uint64_t, uint64_t, uint64_t) except? -1 nogil
        int (*copy_peer)(void*, void*, void*, uint64_t, void*, uint64_t, uint64_t) except? -1 nogil
        int (*fill)(void*, void*, uint64_t, const void*, uint32_t, uint64_t) except? -1 nogil
        int (*call)(void*, void*, rt_host_function, void*) except? -1 nogil
        int (*parallel)(void*, void*, rt_task, void*, uint64_t) except? -1 nogil

        int (*module_load)(void*, const void*, uint64_t, void**, char*) except? -1 nogil
        int (*module_unload)(void*, void*) except? -1 nogil
        int (*module_symbols)(
            void*, void*, void*, int (*)(void*, const char*) except? -1 nogil) except? -1 nogil
        int (*module_function)(void*, void*, const char*, void**, rt_function_info*) except? -1 nogil
        int (*module_variable)(void*, void*, const char*, uint64_t*, uint64_t*) except? -1 nogil
        int (*function_parameter)(void*, void*, uint32_t, uint64_t*) except? -1 nogil
        int (*function_allow_shared)(void*, void*, uint32_t) except? -1 nogil
        int (*function_block_size)(void*, void*, uint32_t, uint32_t, uint32_t*, uint32_t*) except? -1 nogil
        int (*launch)(void*, void*, void*, const rt_launch*) except? -1 nogil

        int (*capture_begin)(void*, void*, int) except? -1 nogil
        int (*capture_end)(void*, void*, void**) except? -1 nogil
        int (*capture_find)(void*, void*, int*, uint64_t*) except? -1 nogil
        int (*capture_attach)(void*, void*, rt_host_function, void*) except? -1 nogil
        int (*graph_destroy)(void*, void*) except? -1 nogil
        int (*graph_visit)(void*, void*, const rt_graph_visitor*) except? -1 nogil
        int (*graph_instantiate)(void*, void*, void**, rt_graph_refusal*) except? -1 nogil
        int (*executable_destroy)(void*, void*) except? -1 nogil
        int (*executable_update)(void*, void*, void*, rt_graph_refusal*) except? -1 nogil
        int (*executable_upload)(void*, void*, void*) except? -1 nogil
        int (*executable_launch)(void*, void*, void*) except? -1 nogil

        int (*event_notify)(void*, void*, uint64_t, uint64_t, rt_notification, void*) except? -1 nogil
        int (*stream_inspect)(void*, void*, int*, uint32_t*) except? -1 nogil
        int (*pointer_inspect)(void*, uint64_t, rt_pointer_info*) except? -1 nogil
        int (*graph_clone)(void*, void*, void**) except? -1 nogil
        int (*event_synchronize)(void*, void*) except? -1 nogil
        int (*device_flush)(void*, int) except? -1 nogil
        int (*copy_remote)(void*, void*, uint64_t, uint64_t, uint64_t) except? -1 nogil

        int (*copy_strided)(void*, void*, const rt_strided*) except? -1 nogil
        int (*fill_strided)(void*, void*, const rt_strided*, const void*, uint32_t) except? -1 nogil
        int (*copy_batch)(
            void*, void*, const uint64_t*, const uint64_t*, const uint64_t*, uint64_t, uint32_t,
        ) except? -1 nogil
        int (*host_register)(void*, uint64_t, uint64_t, int) except? -1 nogil
        int (*host_unregister)(void*, uint64_t) except? -1 nogil

        int (*device_features)(void*, uint32_t*) except? -1 nogil
        int (*function_cluster)(void*, void*, uint32_t*) except? -1 nogil
        int (*function_capacity)(
            void*, void*, const rt_launch*, const rt_launch_options*, uint64_t*) except? -1 nogil
        int (*launch_with)(void*, void*, void*, const rt_launch*, const rt_launch_options*) except? -1 nogil
        int (*tensor_map_encode)(void*, const rt_tensor_map*, void*) except? -1 nogil
        int (*executable_set_launch)(
            void*, void*, void*, void*, const rt_launch*, const rt_launch_options*) except? -1 nogil
