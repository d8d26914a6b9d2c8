// Devices and what they say about themselves.
#include <cstdio>

#include "memory.h"

namespace simcuda {
namespace {

std::vector<Device>& devices() { return immortal<std::vector<Device>>(); }

int attribute_of(CUdevice_attribute attribute, CUdevice ordinal) {
#define IS(name) case CU_DEVICE_ATTRIBUTE_##name
    switch (attribute) {
        IS(MAX_THREADS_PER_BLOCK): return limits::threads_per_block;
        IS(MAX_BLOCK_DIM_X): return limits::block[0];
        IS(MAX_BLOCK_DIM_Y): return limits::block[1];
        IS(MAX_BLOCK_DIM_Z): return limits::block[2];
        IS(MAX_GRID_DIM_X): return limits::grid[0];
        IS(MAX_GRID_DIM_Y): return limits::grid[1];
        IS(MAX_GRID_DIM_Z): return limits::grid[2];
        IS(MAX_SHARED_MEMORY_PER_BLOCK): return limits::shared_default;
        IS(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN): return limits::shared_opt_in;
        IS(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR): return limits::shared_per_multiprocessor;
        IS(RESERVED_SHARED_MEMORY_PER_BLOCK): return limits::shared_reserved;
        IS(MAX_REGISTERS_PER_BLOCK):
        IS(MAX_REGISTERS_PER_MULTIPROCESSOR): return limits::registers;
        IS(MULTIPROCESSOR_COUNT): return limits::multiprocessors;
        IS(MAX_THREADS_PER_MULTIPROCESSOR): return limits::threads_per_multiprocessor;
        IS(MAX_BLOCKS_PER_MULTIPROCESSOR): return limits::blocks_per_multiprocessor;
        IS(COMPUTE_CAPABILITY_MAJOR): return settings().architecture / 10;
        IS(COMPUTE_CAPABILITY_MINOR): return settings().architecture % 10;
        IS(CLUSTER_LAUNCH):
        IS(TENSOR_MAP_ACCESS_SUPPORTED): return has_hopper_features();
        IS(MAX_PITCH): return limits::pitch;
        IS(TOTAL_CONSTANT_MEMORY): return 64 << 10;
        IS(WARP_SIZE): return 32;
        IS(CLOCK_RATE):
        IS(MEMORY_CLOCK_RATE): return 1'000'000;
        IS(GLOBAL_MEMORY_BUS_WIDTH): return 5120;
        IS(L2_CACHE_SIZE): return 50 << 20;
        IS(TEXTURE_ALIGNMENT): return 512;
        IS(ASYNC_ENGINE_COUNT): return 3;
        IS(PCI_BUS_ID): return ordinal + 1;
        IS(HOST_NUMA_ID): return -1;
        IS(GPU_OVERLAP):
        IS(CAN_MAP_HOST_MEMORY):
        IS(CONCURRENT_KERNELS):
        IS(UNIFIED_ADDRESSING):
        IS(STREAM_PRIORITIES_SUPPORTED):
        IS(GLOBAL_L1_CACHE_SUPPORTED):
        IS(LOCAL_L1_CACHE_SUPPORTED):
        IS(COMPUTE_PREEMPTION_SUPPORTED):
        IS(COOPERATIVE_LAUNCH):
        IS(HOST_REGISTER_SUPPORTED):
        IS(READ_ONLY_HOST_REGISTER_SUPPORTED):
        IS(CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM):
        IS(MANAGED_MEMORY):
        IS(CONCURRENT_MANAGED_ACCESS):
        IS(MEMORY_POOLS_SUPPORTED): return 1;
        default:
            require(attribute > 0 && attribute < CU_DEVICE_ATTRIBUTE_MAX);
            return 0;  // a feature that this device lacks
    }
#undef IS
}

}  // namespace

void create_devices() {
    devices().resize(settings().device_count);
    for (int ordinal = 0; ordinal < settings().device_count; ++ordinal) {
        Device& device = devices()[ordinal];
        device.primary = create<Context>();
        device.primary->device = ordinal;
        device.primary->primary = true;
        device.primary->callers_to_destroy = false;
        device.current_pool = device.default_pool = create<Pool>();
        device.default_pool->device = ordinal;
        device.default_pool->callers_to_destroy = false;
    }
}

Device& device_at(CUdevice ordinal) {
    require(ordinal >= 0 && size_t(ordinal) < devices().size(), CUDA_ERROR_INVALID_DEVICE);
    return devices()[ordinal];
}

OFFER(cuDeviceGetCount, 2000, init, (int* count)) { out(count) = int(devices().size()); }

OFFER(cuDeviceGet, 2000, init, (CUdevice* device, int ordinal)) {
    device_at(ordinal);
    out(device) = ordinal;
}

OFFER(cuDeviceGetName, 2000, init, (char* name, int length, CUdevice device)) {
    device_at(device);
    require(name && length > 0);
    snprintf(name, length, "Simulated CUDA device %d (not a GPU)", device);
}

OFFER(cuDeviceGetUuid, 11040, init, (CUuuid* uuid, CUdevice device)) {
    device_at(device);
    memcpy(out(uuid).bytes, "simulated cuda  ", sizeof uuid->bytes);
    uuid->bytes[15] = char(device);
}

OFFER(cuDeviceGetPCIBusId, 4010, init, (char* text, int length, CUdevice device)) {
    device_at(device);
    require(text && length > 0);
    snprintf(text, length, "0000:%02x:00.0", device + 1);
}

OFFER(cuDeviceTotalMem, 3020, init, (size_t* bytes, CUdevice device)) {
    device_at(device);
    out(bytes) = settings().device_memory;
}

OFFER(cuDeviceGetAttribute, 2000, init, (int* value, CUdevice_attribute attribute, CUdevice device)) {
    device_at(device);
    out(value) = attribute_of(attribute, device);
}

OFFER(cuDeviceCanAccessPeer, 4000, init, (int* can, CUdevice device, CUdevice peer)) {
    device_at(device);
    device_at(peer);
    out(can) = can_be_peers(device, peer);
}

}  // namespace simcuda
