/* The one table through which rtcore drives a device.
 *
 * A backend's loader returns a PyCapsule named RT_BACKEND_CAPSULE that points to a static rt_backend.
 *
 * - The front has checked every argument, and keeps whatever queued work names alive until a query
 *   shows that the work is done. Backends repeat neither job.
 * - Any thread may call any slot, with or without the GIL. Calls that queue on one stream never
 *   overlap, nor do calls on one graph or one executable; queries may overlap anything.
 * - Slots marked "optional" may be NULL; the feature then raises UnsupportedError.
 * - The table only grows at the end. Slots past `size` count as NULL.
 */
#ifndef RTCORE_BACKEND_H
#define RTCORE_BACKEND_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define RT_BACKEND_CAPSULE "rtcore.backend"
#define RT_EXECUTOR_CAPSULE "rtcore.executor"
#define RT_BACKEND_ABI 1

/* Statuses are numbered as the CUDA driver's. A backend may return any other positive value too. */
typedef int rt_status;
enum {
    RT_PYTHON_ERROR = -1, /* a Python exception is set on this thread */
    RT_OK = 0,
    RT_INVALID_VALUE = 1,
    RT_OUT_OF_MEMORY = 2,
    RT_DEINITIALIZED = 4,
    RT_INVALID_IMAGE = 200,
    RT_OPERATING_SYSTEM = 304,
    RT_INVALID_HANDLE = 400,
    RT_NOT_FOUND = 500,
    RT_NOT_READY = 600,
    RT_ASSERT = 710,
    RT_LAUNCH_FAILED = 719,
    RT_NOT_SUPPORTED = 801,
    RT_CAPTURE_UNJOINED = 904,
    RT_GRAPH_UPDATE_FAILURE = 910
};

/* Whether a status says that queued work crashed. Nothing queued behind such work touches memory. */
static inline int rt_status_is_fatal(rt_status status) {
    switch (status) {
    case 214: case 220: case 226: case 700: case 702: case 709: case RT_ASSERT: case 714: case 715:
    case 716: case 717: case 718: case RT_LAUNCH_FAILED: case 721: case 810: case 911:
        return 1;
    default:
        return 0;
    }
}

enum {
    RT_HOST_DEVICE = 1,       /* its memory is host memory, and its streams take an executor */
    RT_FAULT_ENDS_DEVICE = 2, /* otherwise a fault ends only its stream */
    RT_QUERIES_CAN_SLEEP = 4, /* queries honour `patience_ns` */
    RT_RELEASES_ARE_SAFE = 8  /* destroying never blocks or breaks a capture, and works in a host call */
};
enum { RT_SCHEDULE_AUTO = 0, RT_SCHEDULE_SPIN = 1, RT_SCHEDULE_YIELD = 2, RT_SCHEDULE_BLOCKING = 4 };
enum { RT_SCHEDULE_MASK = 7 };
enum { RT_EVENT_TIMING = 1, RT_EVENT_BLOCKING = 2 };
enum { RT_CAPTURE_GLOBAL = 0, RT_CAPTURE_THREAD_LOCAL = 1, RT_CAPTURE_RELAXED = 2 };
enum { RT_NODE_KERNEL = 0, RT_NODE_COPY = 1, RT_NODE_FILL = 2, RT_NODE_CALL = 3 };
enum { RT_TEXT_SIZE = 1024 };

/* The calling thread's latest failure. Text that is not known stays empty. */
typedef struct rt_failure {
    char name[128];
    char call[128];
    char text[RT_TEXT_SIZE];
} rt_failure;

typedef struct rt_device_info {
    char name[256];
    char arch[32]; /* what the compiler targets: "sm_90", "cpu" */
    uint64_t handle;
    uint64_t context;
    uint64_t total_memory;
    uint64_t l2_cache_size;
    uint32_t compute_major, compute_minor;
    uint32_t max_threads_per_block;
    uint32_t max_block[3];
    uint32_t max_grid[3];
    uint32_t max_shared_memory_per_block;
    uint32_t warp_size;
    uint32_t clock_rate_khz;
    uint32_t multiprocessor_count;
    uint32_t alignment; /* of every allocation; 64 or more */
    uint32_t has_ordered_allocation;
} rt_device_info;

typedef void (*rt_host_function)(void* argument);
typedef void (*rt_notification)(void* argument, rt_status status);
typedef void (*rt_task)(void* argument, uint64_t index, uint32_t thread_id);

/* Where a host device's stream runs its work. Each call returns once the work is done. */
typedef struct rt_executor {
    void* self;
    uint32_t threads;
    /* Runs task(argument, 0, 0). NULL: the stream runs it itself. */
    void (*run)(void* self, rt_task task, void* argument);
    /* Runs task(argument, index, thread_id) for every index below count. NULL: a plain loop. */
    void (*run_parallel)(void* self, rt_task task, void* argument, uint64_t count);
} rt_executor;

typedef struct rt_stream_options {
    int priority;                /* in: wanted; out: granted */
    int run_inline;              /* host devices: work runs inside the call that queues it */
    const rt_executor* executor; /* host devices: may be NULL; outlives the stream's work */
} rt_stream_options;

typedef struct rt_launch {
    uint32_t grid[3];
    uint32_t block[3];
    uint32_t shared_bytes;
    uint32_t params_size;
    const void* params; /* the arguments, packed; valid only during the call */
    void** arguments;   /* where each one starts in `params` */
} rt_launch;

typedef struct rt_function_info {
    uint32_t max_threads_per_block;
    uint32_t static_shared_bytes;
    uint32_t max_dynamic_shared_bytes; /* without function_allow_shared */
    uint32_t registers;
    uint32_t local_bytes;
    uint32_t constant_bytes;
} rt_function_info;

enum { RT_HAS_CLUSTERS = 1, RT_HAS_COOPERATIVE = 2, RT_HAS_PDL = 4, RT_HAS_TENSOR_MAPS = 8 };
enum { RT_LAUNCH_COOPERATIVE = 1, RT_LAUNCH_PDL = 2 };

/* Memory that a kernel was given, for a backend that can check its accesses. */
typedef struct rt_region {
    uint64_t pointer;
    uint64_t nbytes;       /* of a strided view: from its first byte to its last */
    uint32_t item_size;
    uint32_t argument;     /* counted from 1 */
    int32_t params_offset; /* where `params` holds its address; -1 for a target of a pointer table */
    uint32_t flags;
} rt_region;
enum { RT_REGION_READ_ONLY = 1, RT_REGION_RACES_UNCHECKED = 2 };

/* What a plain launch lacks. It only grows at the end, and is valid only during the call. */
typedef struct rt_launch_options {
    uint32_t size;
    uint32_t flags;
    uint32_t cluster[3]; /* in blocks; all zero for none */
    uint32_t region_count;
    const rt_region* regions; /* NULL unless the device is a host device, and is observed or capturing */
    void** node;              /* may be NULL; in a capture, it is given the new node */
} rt_launch_options;

enum { RT_MAX_DIMENSIONS = 64 };

/* One run of bytes for each index of an array. The strides are in bytes. No two runs of the target overlap,
   every extent is at least 2, and the target's strides fall from each dimension to the next. */
typedef struct rt_strided {
    uint64_t target, source; /* a fill has no source */
    uint64_t run_bytes;
    uint32_t dimensions; /* 1 or more */
    uint32_t flags;
    const uint64_t* extents;
    const uint64_t* target_strides;
    const uint64_t* source_strides; /* may be zero */
} rt_strided;
/* The device's kernels may be unable to reach a side that is pageable, or that is another device's memory. */
enum { RT_TARGET_PAGEABLE = 1, RT_SOURCE_PAGEABLE = 2, RT_TARGET_REMOTE = 4, RT_SOURCE_REMOTE = 8 };

enum { RT_TENSOR_MAP_BYTES = 128 };

/* The arguments of cuTensorMapEncodeTiled, numbered as there. The innermost dimension comes first. */
typedef struct rt_tensor_map {
    uint64_t pointer;
    uint32_t data_type, rank, interleave, swizzle, l2_promotion, fill;
    uint64_t extents[5];
    uint64_t strides[4];
    uint32_t box[5];
    uint32_t element_strides[5];
} rt_tensor_map;

/* Why a graph was refused, and at which node (NULL if none in particular). */
typedef struct rt_graph_refusal {
    void* node;
    const char* reason;
} rt_graph_refusal;

/* Describes a graph. `function` is NULL but for kernels. Nonzero stops the visit, and is returned. */
typedef struct rt_graph_visitor {
    void* self;
    rt_status (*node)(void* self, void* node, int kind, void* function);
    rt_status (*edge)(void* self, void* source, void* target);
} rt_graph_visitor;

/* The allocation that holds an address. */
typedef struct rt_pointer_info {
    int device_index;
    int on_host; /* page-locked host memory */
} rt_pointer_info;

/* RT_OK when the work is done, RT_NOT_READY if not, or its fault. May sleep up to `patience_ns`. */
typedef rt_status (*rt_query)(void* device, void* target, uint64_t patience_ns);

typedef struct rt_backend {
    uint32_t size; /* sizeof(rt_backend) as the backend was built */
    uint32_t abi;  /* RT_BACKEND_ABI */
    uint64_t traits;

    void (*explain)(rt_status status, rt_failure* failure);

    /* Devices stay open for the life of the process. */
    rt_status (*device_count)(int* count);
    rt_status (*device_open)(int index, void** device, rt_device_info* info);
    rt_status (*device_memory)(void* device, uint64_t* free_bytes, uint64_t* total_bytes);
    rt_status (*device_get_flags)(void* device, uint32_t* flags);
    rt_status (*device_set_flags)(void* device, uint32_t flags);
    rt_status (*device_push)(void* device);        /* optional: make current for other libraries */
    rt_status (*device_pop)(void* device);         /* optional */
    rt_status (*device_synchronize)(void* device); /* optional: wait for other libraries' work */
    rt_status (*device_adopt_thread)(void* device); /* optional: the caller is one of rtcore's threads */

    /* Sizes are never zero. */
    rt_status (*allocate)(void* device, uint64_t nbytes, uint64_t* pointer);
    rt_status (*free)(void* device, uint64_t pointer);
    rt_status (*allocate_pinned)(void* device, uint64_t nbytes, uint64_t* pointer);
    rt_status (*free_pinned)(void* device, uint64_t pointer);
    /* Optional, with has_ordered_allocation. Never called on a capturing stream. If `allocate_ordered`
       gives RT_NOT_SUPPORTED, rtcore uses `allocate` from then on. */
    rt_status (*allocate_ordered)(void* device, void* stream, uint64_t nbytes, uint64_t* pointer);
    rt_status (*free_ordered)(void* device, void* stream, uint64_t pointer);
    rt_status (*trim_ordered)(void* device);

    rt_status (*stream_create)(void* device, rt_stream_options* options, void** stream);
    rt_status (*stream_destroy)(void* device, void* stream);
    rt_query stream_query;
    rt_status (*stream_wait)(void* device, void* stream, void* event);
    rt_status (*stream_recover)(void* device, void* stream); /* optional: forget an idle stream's fault */

    /* An event may be destroyed or recorded again while work waits on it. */
    rt_status (*event_create)(void* device, uint32_t flags, void** event);
    rt_status (*event_destroy)(void* device, void* event);
    rt_status (*event_record)(void* device, void* stream, void* event);
    rt_query event_query;
    rt_status (*event_elapsed)(void* device, void* start, void* end, double* milliseconds);

    /* Each side is host memory or memory of this backend; `copy_peer` is for two different devices. */
    rt_status (*copy)(void* device, void* stream, uint64_t target, uint64_t source, uint64_t nbytes);
    rt_status (*copy_peer)(void* device, void* stream, void* target_device, uint64_t target,
                           void* source_device, uint64_t source, uint64_t nbytes); /* optional */
    rt_status (*fill)(void* device, void* stream, uint64_t target, const void* pattern,
                      uint32_t pattern_size, uint64_t count);
    rt_status (*call)(void* device, void* stream, rt_host_function function, void* argument);
    rt_status (*parallel)(void* device, void* stream, rt_task task, void* argument,
                          uint64_t count); /* optional */

    /* Kernels: optional. A function lives as long as its module. `log` has RT_TEXT_SIZE bytes. */
    rt_status (*module_load)(void* device, const void* image, uint64_t nbytes, void** module, char* log);
    rt_status (*module_unload)(void* device, void* module);
    rt_status (*module_symbols)(void* device, void* module, void* self,
                                rt_status (*visit)(void* self, const char* symbol));
    rt_status (*module_function)(void* device, void* module, const char* symbol, void** function,
                                 rt_function_info* info);
    rt_status (*module_variable)(void* device, void* module, const char* symbol, uint64_t* pointer,
                                 uint64_t* nbytes);
    /* RT_NOT_FOUND past the last parameter. */
    rt_status (*function_parameter)(void* device, void* function, uint32_t index, uint64_t* nbytes);
    rt_status (*function_allow_shared)(void* device, void* function, uint32_t nbytes);
    rt_status (*function_block_size)(void* device, void* function, uint32_t shared_bytes, uint32_t limit,
                                     uint32_t* block, uint32_t* min_grid);
    rt_status (*launch)(void* device, void* stream, void* function, const rt_launch* launch);

    /* Graphs: optional. A stream joins a capture by waiting on an event recorded in it.
       `capture_end` ends the capture on all its streams even when it fails. */
    rt_status (*capture_begin)(void* device, void* stream, int mode);
    rt_status (*capture_end)(void* device, void* stream, void** graph);
    /* For captures that other libraries begin: whether one is active, and a call for when its graph
       and all that was made from it are gone. `release` runs exactly once, even on failure, on any thread. */
    rt_status (*capture_find)(void* device, void* stream, int* active, uint64_t* id);
    rt_status (*capture_attach)(void* device, void* stream, rt_host_function release, void* argument);
    rt_status (*graph_destroy)(void* device, void* graph);
    rt_status (*graph_visit)(void* device, void* graph, const rt_graph_visitor* visitor);
    rt_status (*graph_instantiate)(void* device, void* graph, void** executable, rt_graph_refusal* refusal);
    rt_status (*executable_destroy)(void* device, void* executable);
    rt_status (*executable_update)(void* device, void* executable, void* graph, rt_graph_refusal* refusal);
    rt_status (*executable_upload)(void* device, void* stream, void* executable);
    /* Launches of one executable run one after another, whatever their streams. */
    rt_status (*executable_launch)(void* device, void* stream, void* executable);

    /* Optional, for `await`. On success `notify` runs once, on any thread, when the event's latest record
       is reached or its work has faulted. It neither blocks nor takes the GIL. Records with the same
       nonzero `lane` are reached by rising `order`. These calls never overlap on one device.
       Without this slot, a thread of rtcore's polls `event_query`. */
    rt_status (*event_notify)(void* device, void* event, uint64_t lane, uint64_t order,
                              rt_notification notify, void* argument);

    /* Optional, for other libraries' objects. RT_NOT_FOUND: not this backend's, or not this device's. */
    rt_status (*stream_inspect)(void* device, void* stream, int* priority, uint32_t* flags);
    rt_status (*pointer_inspect)(void* device, uint64_t pointer, rt_pointer_info* info);
    rt_status (*graph_clone)(void* device, void* graph, void** clone);

    /* Optional, for a backend whose queries have fewer effects than its waits. Neither waits for work.
       `event_synchronize` gets an event that a query has shown to be reached, and makes the frees before
       it count for `trim_ordered`. `device_flush` ends each blocking wait, and prints what finished
       kernels have written; `foreign_work` says that other libraries may have queued some of them. */
    rt_status (*event_synchronize)(void* device, void* event);
    rt_status (*device_flush)(void* device, int foreign_work);

    /* Optional. It takes the place of `copy` where a side is memory of a device other than the stream's,
       and `copy_peer` does not apply. */
    rt_status (*copy_remote)(void* device, void* stream, uint64_t target, uint64_t source, uint64_t nbytes);

    /* Optional. Without them, or if they give RT_NOT_SUPPORTED, rtcore calls `copy` or `fill` for each run. */
    rt_status (*copy_strided)(void* device, void* stream, const rt_strided* layout);
    rt_status (*fill_strided)(void* device, void* stream, const rt_strided* layout, const void* pattern,
                              uint32_t pattern_size);
    /* Optional in the same way. The copies are unordered among themselves, and all read their sources in the
       stream's order. `flags` are those of rt_strided, for any of the copies. */
    rt_status (*copy_batch)(void* device, void* stream, const uint64_t* targets, const uint64_t* sources,
                            const uint64_t* sizes, uint64_t count, uint32_t flags);

    /* Optional. Page-locks host memory, so that this backend's devices reach it at the same address. */
    rt_status (*host_register)(void* device, uint64_t pointer, uint64_t nbytes, int read_only);
    rt_status (*host_unregister)(void* device, uint64_t pointer);

    /* Optional. `features` is a mask of RT_HAS_ values, and rtcore asks only for what it names.
       `function_cluster` gives the cluster that a kernel was compiled for, or zeros. `function_capacity` says
       how many blocks can be resident at once, and is 0 if not even one cluster fits. */
    rt_status (*device_features)(void* device, uint32_t* features);
    rt_status (*function_cluster)(void* device, void* function, uint32_t* cluster);
    rt_status (*function_capacity)(void* device, void* function, const rt_launch* launch,
                                   const rt_launch_options* options, uint64_t* blocks);
    rt_status (*launch_with)(void* device, void* stream, void* function, const rt_launch* launch,
                             const rt_launch_options* options);
    rt_status (*tensor_map_encode)(void* device, const rt_tensor_map* description, void* map);

    /* Optional. Changes the grid and the arguments of a kernel node for later launches. `node` belongs to the
       graph that the executable was instantiated from, which rtcore keeps alive. */
    rt_status (*executable_set_launch)(void* device, void* executable, void* node, void* function,
                                       const rt_launch* launch, const rt_launch_options* options);
} rt_backend;

#ifdef __cplusplus
}
#endif

#endif
