// The request of request.py in plain C++ over the driver API. It is timed here, so Python adds nothing.

#include <cuda.h>
#include <cudaTypedefs.h>
#include <dlfcn.h>

#include <chrono>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>

namespace {

void* find(const char* name, int version) {
    static void* library = dlopen("libcuda.so.1", RTLD_NOW);
    auto get = reinterpret_cast<PFN_cuGetProcAddress_v12000>(
        library ? dlsym(library, "cuGetProcAddress_v2") : nullptr);
    void* function = nullptr;
    if (!get || get(name, &function, version, CU_GET_PROC_ADDRESS_DEFAULT, nullptr) || !function)
        throw std::runtime_error(std::string("the driver has no ") + name);
    return function;
}

// Each place looks its function up once.
#define CALL(name, version, ...)                                                              \
    do {                                                                                      \
        static auto call = reinterpret_cast<PFN_##name##_v##version>(find(#name, version));   \
        if (CUresult status = call(__VA_ARGS__))                                              \
            throw std::runtime_error(#name " gave status " + std::to_string(status));         \
    } while (false)

// It lasts until the process ends.
struct Request {
    CUcontext context;
    CUstream stream;
    CUgraphExec executable;
    void *input, *output;
    int width;
};

CUdeviceptr device_address(void* pinned) {
    CUdeviceptr address;
    CALL(cuMemHostGetDevicePointer, 3020, &address, pinned, 0);
    return address;
}

Request prepare(const void* cubin, int width, int layers, bool copies) {
    Request request{};
    request.width = width;
    const size_t bytes = width * sizeof(float);
    CUdevice device;
    CUmodule module;
    CUfunction kernel;
    CUdeviceptr hidden[2];
    CALL(cuInit, 2000, 0);
    CALL(cuDeviceGet, 2000, &device, 0);
    CALL(cuDevicePrimaryCtxRetain, 7000, &request.context, device);
    CALL(cuCtxSetCurrent, 4000, request.context);
    CALL(cuModuleLoadData, 2000, &module, cubin);
    CALL(cuModuleGetFunction, 2000, &kernel, module, "layer");
    CALL(cuStreamCreate, 2000, &request.stream, CU_STREAM_NON_BLOCKING);
    for (void** pinned : {&request.input, &request.output})
        CALL(cuMemHostAlloc, 2020, pinned, bytes, CU_MEMHOSTALLOC_DEVICEMAP);
    for (CUdeviceptr& buffer : hidden) CALL(cuMemAlloc, 3020, &buffer, bytes);
    const CUdeviceptr first = copies ? hidden[0] : device_address(request.input);
    const CUdeviceptr last = copies ? hidden[layers % 2] : device_address(request.output);

    CUgraph graph;
    CALL(cuStreamBeginCapture, 10010, request.stream, CU_STREAM_CAPTURE_MODE_RELAXED);
    if (copies) CALL(cuMemcpyHtoDAsync, 3020, first, request.input, bytes, request.stream);
    for (int index = 0; index < layers; ++index) {
        CUdeviceptr x = index == 0 ? first : hidden[index % 2];
        CUdeviceptr y = index == layers - 1 ? last : hidden[(index + 1) % 2];
        float bias = index;
        void* arguments[] = {&x, &y, &bias};
        CALL(cuLaunchKernel, 4000, kernel, 1, 1, 1, width, 1, 1, 0, request.stream, arguments, nullptr);
    }
    if (copies) CALL(cuMemcpyDtoHAsync, 3020, request.output, last, bytes, request.stream);
    CALL(cuStreamEndCapture, 10000, request.stream, &graph);
    CALL(cuGraphInstantiateWithFlags, 11040, &request.executable, graph, 0);
    CALL(cuGraphDestroy, 10000, graph);
    return request;
}

void run(const Request& request, int count, const float* inputs, float* outputs, int64_t* nanoseconds) {
    using Clock = std::chrono::steady_clock;
    const size_t bytes = request.width * sizeof(float);
    CALL(cuCtxSetCurrent, 4000, request.context);
    for (int index = 0; index < count; ++index) {
        const auto start = Clock::now();
        std::memcpy(request.input, inputs + index * request.width, bytes);
        CALL(cuGraphLaunch, 10000, request.executable, request.stream);
        CALL(cuStreamSynchronize, 2000, request.stream);
        std::memcpy(outputs + index * request.width, request.output, bytes);
        nanoseconds[index] = std::chrono::nanoseconds(Clock::now() - start).count();
    }
}

template <class Work>
const char* error_of(Work work) {
    static std::string message;
    try {
        work();
        return nullptr;
    } catch (const std::exception& error) {
        return (message = error.what()).c_str();
    }
}

}  // namespace

// Both return null, or what went wrong.
extern "C" const char* request_prepare(void** request, const void* cubin, int width, int layers, int copies) {
    return error_of([&] { *request = new Request(prepare(cubin, width, layers, copies)); });
}

extern "C" const char* request_run(void* request, int count, const float* inputs, float* outputs,
                                   int64_t* nanoseconds) {
    return error_of([&] { run(*static_cast<Request*>(request), count, inputs, outputs, nanoseconds); });
}
