/* What a shared object of host-compiled kernels exports to the CPU backend. */
#ifndef RTCORE_CPU_KERNEL_H
#define RTCORE_CPU_KERNEL_H

/* Kernel source may define these names for itself, so its prelude declares them in a namespace. */
#ifndef __CUDACC__
#include <stdint.h>
#endif

/* Saved programs carry this layout, so it only grows at the end, with a new version. */
#define RT_CPU_KERNEL_ABI 1

#define RT_CPU_MAX_SHARED_BYTES (227 * 1024)

typedef struct rt_cpu_launch {
    uint32_t grid[3];
    uint32_t block[3];
    uint32_t dynamic_shared_bytes;
    /* Each argument lies at the next multiple of its alignment. The pointer itself may be unaligned. */
    const void* params;
} rt_cpu_launch;

/* One per kernel, exported under the kernel's symbol. */
typedef struct rt_cpu_kernel {
    uint32_t abi;
    uint32_t max_threads_per_block;
    uint32_t static_shared_bytes;
    /* Runs `count` blocks from the linear index `first` (x fastest) on the calling thread; several
       threads call it at once. Returns 0, or a fatal status of backend.h with a NUL-terminated
       description in `fault`. */
    int32_t (*run)(const rt_cpu_launch* launch, uint64_t first, uint64_t count, char* fault,
                   uint32_t fault_capacity);
} rt_cpu_kernel;

/* One per __device__ or __constant__ variable, exported under the variable's symbol. */
typedef struct rt_cpu_variable {
    void* address;
    uint64_t nbytes;
} rt_cpu_variable;

#endif
