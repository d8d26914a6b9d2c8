// A libcuda.so.1 whose every call succeeds at once and is counted, so that only its callers cost time.
//
// It moves no bytes and runs no kernels. It keeps just the state that callers read back: the current
// context, captures, and which addresses are pinned. Host functions run at once, in the caller.
//
// Launches can be told to take a set time. Then queries and waits behave as if the work were running,
// and host functions that are queued behind it run on a thread of the driver's.
#include <cuda.h>
#include <sys/prctl.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <utility>
#include <vector>

namespace {

constexpr size_t max_functions = 1024;
constexpr size_t total_memory = size_t(80) << 30;
constexpr CUdeviceptr first_device_address = CUdeviceptr(1) << 48;  // above every host address

// Each thread counts for itself, since an atomic increment would cost more than the rest of a call.
struct Thread {
    std::array<std::atomic<uint64_t>, max_functions> calls{};
    CUcontext context = nullptr;
    std::vector<CUcontext> contexts_below;
    CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
};

struct Offer {
    const char* name;
    int version;
    void* function;
};

struct State {
    std::mutex mutex;
    std::vector<Thread*> threads;
    std::vector<std::string> names;  // by counter
    std::vector<Offer> offers;
    std::map<CUdeviceptr, size_t> pinned;
};
State& state = *new State;  // never destroyed: other threads may call during exit

__attribute__((tls_model("initial-exec"))) thread_local Thread* self = nullptr;

__attribute__((noinline)) void meet_thread() {
    std::lock_guard lock(state.mutex);
    state.threads.push_back(self = new Thread);
}

inline void count(size_t counter) {
    if (!self) meet_thread();
    auto& calls = self->calls[counter];
    calls.store(calls.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
}

size_t counter_for(const char* name) {
    std::lock_guard lock(state.mutex);
    for (size_t counter = 0; counter < state.names.size(); ++counter)
        if (state.names[counter] == name) return counter;
    if (state.names.size() == max_functions) {
        fputs("null driver: too many functions; raise max_functions\n", stderr);
        abort();
    }
    state.names.push_back(name);
    return state.names.size() - 1;
}

// Any function that is not defined below only counts.
template <size_t counter>
CUresult only_count() {
    count(counter);
    return CUDA_SUCCESS;
}

template <size_t... counters>
void* counting_stub(size_t counter, std::index_sequence<counters...>) {
    static CUresult (*const stubs[])() = {only_count<counters>...};
    return reinterpret_cast<void*>(stubs[counter]);
}

template <auto body>
struct Counted;

template <class Result, class... Arguments, Result (*body)(Arguments...)>
struct Counted<body> {
    static inline size_t counter;

    static CUresult call(Arguments... arguments) {
        count(counter);
        if constexpr (std::is_void_v<Result>) return body(arguments...), CUDA_SUCCESS;
        else return body(arguments...);
    }

    Counted(const char* name, int version) {
        counter = counter_for(name);
        state.offers.push_back({name, version, reinterpret_cast<void*>(call)});
    }
};

// Defines a function for callers that ask for `version` or later. A body may leave out trailing parameters.
#define OFFER_SINCE(version, result, name, ...)                          \
    result name##_##version(__VA_ARGS__);                                \
    Counted<name##_##version> name##_##version##_offer(#name, version);  \
    result name##_##version(__VA_ARGS__)
#define OFFER(name, ...)                                 \
    void name##_body(__VA_ARGS__);                       \
    Counted<name##_body> name##_offer(#name, 0);         \
    void name##_body(__VA_ARGS__)

template <class T, class U>
void set_optional(T* pointer, U value) {
    if (pointer) *pointer = value;
}

template <class Handle>
Handle new_handle() {
    static std::atomic<uintptr_t> next{0x7000'0000'0000};
    return reinterpret_cast<Handle>(next.fetch_add(64, std::memory_order_relaxed));
}

const CUcontext primary = new_handle<CUcontext>();
const CUmemoryPool default_pool = new_handle<CUmemoryPool>();

// The device

int device_attribute(CUdevice_attribute attribute) {
#define IS(name) case CU_DEVICE_ATTRIBUTE_##name
    switch (attribute) {
        IS(MAX_THREADS_PER_BLOCK): IS(MAX_BLOCK_DIM_X): IS(MAX_BLOCK_DIM_Y): return 1024;
        IS(MAX_BLOCK_DIM_Z): return 64;
        IS(MAX_GRID_DIM_X): return INT32_MAX;
        IS(MAX_GRID_DIM_Y): IS(MAX_GRID_DIM_Z): return 65535;
        IS(MAX_SHARED_MEMORY_PER_BLOCK): return 48 << 10;
        IS(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN): return 227 << 10;
        IS(MAX_THREADS_PER_MULTIPROCESSOR): return 2048;
        IS(COMPUTE_CAPABILITY_MAJOR): return 9;
        IS(MULTIPROCESSOR_COUNT): return 132;
        IS(WARP_SIZE): return 32;
        IS(CLOCK_RATE): return 1'000'000;
        IS(L2_CACHE_SIZE): return 50 << 20;
        IS(MAX_PITCH): return INT32_MAX;
        IS(CLUSTER_LAUNCH): IS(COOPERATIVE_LAUNCH): IS(TENSOR_MAP_ACCESS_SUPPORTED): return 1;
        IS(HOST_REGISTER_SUPPORTED): IS(READ_ONLY_HOST_REGISTER_SUPPORTED): return 1;
        IS(CAN_MAP_HOST_MEMORY): IS(UNIFIED_ADDRESSING): IS(MEMORY_POOLS_SUPPORTED): return 1;
        default: return 0;
    }
#undef IS
}

OFFER(cuDriverGetVersion, int* version) { *version = CUDA_VERSION; }
OFFER(cuGetErrorName, CUresult, const char** name) { *name = "CUDA_ERROR_UNKNOWN"; }
OFFER(cuGetErrorString, CUresult, const char** text) { *text = "the null driver names no status"; }
OFFER_SINCE(0, CUresult, cuGetExportTable) { return CUDA_ERROR_NOT_SUPPORTED; }
OFFER(cuDeviceGetCount, int* count) { *count = 1; }
OFFER(cuDeviceGet, CUdevice* device) { *device = 0; }
OFFER(cuDeviceGetName, char* name, int size) { snprintf(name, size, "Null driver (not a GPU)"); }
OFFER(cuDeviceGetUuid, CUuuid* uuid) { *uuid = {}; }
OFFER(cuDeviceTotalMem, size_t* bytes) { *bytes = total_memory; }
OFFER(cuDeviceGetAttribute, int* value, CUdevice_attribute which) { *value = device_attribute(which); }

// Contexts

std::atomic<unsigned> context_flags{0};

OFFER(cuDevicePrimaryCtxSetFlags, CUdevice, unsigned flags) { context_flags = flags; }
OFFER(cuDevicePrimaryCtxRetain, CUcontext* context) { *context = primary; }
OFFER(cuDevicePrimaryCtxGetState, CUdevice, unsigned* flags, int* active) { *flags = context_flags, *active = 1; }
OFFER(cuCtxGetCurrent, CUcontext* context) { *context = self->context; }
OFFER(cuCtxSetCurrent, CUcontext context) { self->context = context; }
OFFER(cuCtxGetDevice, CUdevice* device) { *device = 0; }
OFFER(cuCtxGetFlags, unsigned* flags) { *flags = context_flags; }
OFFER(cuCtxGetId, CUcontext, unsigned long long* id) { *id = 1; }
OFFER(cuCtxGetStreamPriorityRange, int* least, int* greatest) {
    set_optional(least, 0);
    set_optional(greatest, -5);
}

OFFER(cuCtxPushCurrent, CUcontext context) {
    self->contexts_below.push_back(self->context);
    self->context = context;
}

OFFER(cuCtxPopCurrent, CUcontext* context) {
    set_optional(context, self->context);
    self->context = self->contexts_below.empty() ? nullptr : self->contexts_below.back();
    if (!self->contexts_below.empty()) self->contexts_below.pop_back();
}

// Memory. Device addresses have nothing behind them and are never given out twice.

CUdeviceptr new_address(size_t bytes) {
    static std::atomic<CUdeviceptr> next{first_device_address};
    return next.fetch_add((bytes + 511) & ~size_t(511), std::memory_order_relaxed);
}

void pin(void* pointer, size_t bytes) {
    std::lock_guard lock(state.mutex);
    state.pinned[CUdeviceptr(pointer)] = bytes;
}

void unpin(void* pointer) {
    std::lock_guard lock(state.mutex);
    state.pinned.erase(CUdeviceptr(pointer));
}

CUresult allocate_pinned(void** pointer, size_t bytes) {
    if (posix_memalign(pointer, 4096, bytes) != 0) return CUDA_ERROR_OUT_OF_MEMORY;
    pin(*pointer, bytes);
    return CUDA_SUCCESS;
}

unsigned memory_type(CUdeviceptr address) {
    if (address >= first_device_address) return CU_MEMORYTYPE_DEVICE;
    std::lock_guard lock(state.mutex);
    auto range = state.pinned.upper_bound(address);
    if (range == state.pinned.begin()) return 0;
    --range;
    return address - range->first < range->second ? CU_MEMORYTYPE_HOST : 0;
}

void pointer_attribute(void* value, CUpointer_attribute which, CUdeviceptr address) {
    unsigned type = memory_type(address);
    auto give = [value](auto answer) { memcpy(value, &answer, sizeof answer); };
    switch (which) {
        case CU_POINTER_ATTRIBUTE_CONTEXT: return give(type ? primary : nullptr);
        case CU_POINTER_ATTRIBUTE_MEMORY_TYPE: return give(type);
        case CU_POINTER_ATTRIBUTE_DEVICE_POINTER: return give(type ? address : 0);
        case CU_POINTER_ATTRIBUTE_HOST_POINTER: return give(type == CU_MEMORYTYPE_HOST ? address : 0);
        case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: return give(type ? 0 : -2);
        case CU_POINTER_ATTRIBUTE_IS_MANAGED: return give(false);
        default: return;
    }
}

OFFER(cuMemGetInfo, size_t* available, size_t* total) { *available = *total = total_memory; }
OFFER(cuMemAlloc, CUdeviceptr* address, size_t bytes) { *address = new_address(bytes); }
OFFER(cuMemAllocAsync, CUdeviceptr* address, size_t bytes) { *address = new_address(bytes); }
OFFER(cuMemAllocFromPoolAsync, CUdeviceptr* address, size_t bytes) { *address = new_address(bytes); }
OFFER(cuMemPoolCreate, CUmemoryPool* pool) { *pool = new_handle<CUmemoryPool>(); }
OFFER(cuMemPoolGetAttribute, CUmemoryPool, CUmemPool_attribute which, void* value) {
    if (which < CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) *static_cast<int*>(value) = 1;  // the reuse policies
    else *static_cast<cuuint64_t*>(value) = 0;  // a pool holds nothing, so trimming it only counts
}
OFFER(cuDeviceGetDefaultMemPool, CUmemoryPool* pool) { *pool = default_pool; }
OFFER(cuDeviceGetMemPool, CUmemoryPool* pool) { *pool = default_pool; }
OFFER(cuMemGetDefaultMemPool, CUmemoryPool* pool) { *pool = default_pool; }
OFFER(cuMemGetMemPool, CUmemoryPool* pool) { *pool = default_pool; }
OFFER_SINCE(0, CUresult, cuMemAllocHost, void** at, size_t bytes) { return allocate_pinned(at, bytes); }
OFFER_SINCE(0, CUresult, cuMemHostAlloc, void** at, size_t bytes) { return allocate_pinned(at, bytes); }
OFFER(cuMemFreeHost, void* pointer) { unpin(pointer), free(pointer); }
OFFER(cuMemHostRegister, void* pointer, size_t bytes) { pin(pointer, bytes); }
OFFER(cuMemHostUnregister, void* pointer) { unpin(pointer); }
OFFER(cuMemHostGetDevicePointer, CUdeviceptr* address, void* pointer) { *address = CUdeviceptr(pointer); }

OFFER(cuPointerGetAttribute, void* value, CUpointer_attribute which, CUdeviceptr address) {
    pointer_attribute(value, which, address);
}

OFFER(cuPointerGetAttributes, unsigned count, CUpointer_attribute* which, void** values, CUdeviceptr address) {
    for (unsigned i = 0; i < count; ++i) pointer_attribute(values[i], which[i], address);
}

// Modules. Any image loads and has any kernel, of which nothing is known.

int function_attribute(CUfunction_attribute which) {
    if (which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) return 1024;
    return which == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES ? 48 << 10 : 0;
}

OFFER(cuModuleLoadData, CUmodule* module) { *module = new_handle<CUmodule>(); }
OFFER(cuModuleLoadDataEx, CUmodule* module) { *module = new_handle<CUmodule>(); }
OFFER(cuModuleGetFunction, CUfunction* function) { *function = new_handle<CUfunction>(); }
OFFER(cuModuleGetFunctionCount, unsigned* count) { *count = 0; }
OFFER(cuLibraryLoadData, CUlibrary* library) { *library = new_handle<CUlibrary>(); }
OFFER(cuLibraryGetKernel, CUkernel* kernel) { *kernel = new_handle<CUkernel>(); }
OFFER(cuKernelGetFunction, CUfunction* function, CUkernel kernel) { *function = CUfunction(kernel); }
OFFER(cuFuncGetAttribute, int* value, CUfunction_attribute which) { *value = function_attribute(which); }
OFFER(cuKernelGetAttribute, int* value, CUfunction_attribute which) { *value = function_attribute(which); }
OFFER(cuOccupancyMaxPotentialBlockSize, int* grid, int* block) { *grid = 264, *block = 1024; }
OFFER(cuOccupancyMaxActiveBlocksPerMultiprocessor, int* blocks) { *blocks = 2; }
OFFER(cuOccupancyMaxActiveClusters, int* clusters) { *clusters = 16; }
OFFER(cuTensorMapEncodeTiled, CUtensorMap* map) { memset(map, 0, sizeof *map); }
// Callers count parameters by asking until they are refused, so success would never let them stop.
OFFER_SINCE(0, CUresult, cuFuncGetParamInfo) { return CUDA_ERROR_INVALID_VALUE; }
OFFER_SINCE(0, CUresult, cuKernelGetParamInfo) { return CUDA_ERROR_INVALID_VALUE; }

// Work that takes time. Times are nanoseconds of CLOCK_MONOTONIC.

std::atomic<int64_t> work_duration{0};
std::atomic<int64_t> latest_end{0};  // of all launches so far

int64_t now() { return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count(); }

// A real driver's sleeper is woken by an interrupt, which has no timer slack.
void sleep_until(int64_t time) {
    int slack = prctl(PR_GET_TIMERSLACK);
    prctl(PR_SET_TIMERSLACK, 1ul);
    std::this_thread::sleep_for(std::chrono::nanoseconds(time - now()));
    prctl(PR_SET_TIMERSLACK, static_cast<unsigned long>(slack));
}

void raise_to(std::atomic<int64_t>& value, int64_t least) {
    int64_t seen = value.load(std::memory_order_relaxed);
    while (seen < least && !value.compare_exchange_weak(seen, least)) {}
}

struct HostCall {
    CUhostFn function;
    void* argument;
};

// Runs host functions in the order of their queuing, each once its time has come.
struct LateCalls {
    std::mutex mutex;
    std::condition_variable arrived;
    std::deque<std::pair<int64_t, HostCall>> queue;
    std::atomic<int64_t> queued{0}, done{0};

    int64_t add(int64_t time, HostCall call) {
        std::lock_guard lock(mutex);
        if (!queued) std::thread([this] { run(); }).detach();
        queue.emplace_back(time, call);
        arrived.notify_one();
        return ++queued;
    }

    void run() {
        for (;; ++done) {
            std::unique_lock lock(mutex);
            arrived.wait(lock, [this] { return !queue.empty(); });
            auto [time, call] = queue.front();
            queue.pop_front();
            lock.unlock();
            sleep_until(time);
            call.function(call.argument);
        }
    }
};
LateCalls& late_calls = *new LateCalls;

// The end of what a stream has queued, or of what an event has recorded.
struct Backlog {
    std::atomic<int64_t> end{0};  // 0 until a launch takes time, so that the clock is not read
    std::atomic<int64_t> late_calls_needed{0};

    bool done() const {
        int64_t time = end.load(std::memory_order_relaxed);
        return !time || (now() >= time && late_calls.done >= late_calls_needed);
    }

    void become(const Backlog& other) {
        int64_t time = other.end.load(std::memory_order_relaxed);
        if (time || end.load(std::memory_order_relaxed)) end = time, late_calls_needed = other.late_calls_needed.load();
    }

    void follow(const Backlog& other) {
        raise_to(end, other.end);
        raise_to(late_calls_needed, other.late_calls_needed);
    }

    // Waits for the work so far. It spins unless told to block, as a driver with a core to spare does.
    void wait(bool blocking) const {
        if (done()) return;
        const Backlog so_far{{end.load()}, {late_calls_needed.load()}};
        while (!so_far.done())
            if (blocking) sleep_until(std::max(so_far.end.load(), now() + 1000));
    }
};

bool context_blocks() { return (context_flags & CU_CTX_SCHED_MASK) == CU_CTX_SCHED_BLOCKING_SYNC; }

OFFER(cuCtxSynchronize) { Backlog{{latest_end.load()}, {late_calls.queued.load()}}.wait(context_blocks()); }

// Streams, events and graphs. A graph has no nodes to list: it keeps host functions and user objects.

struct UserObject {
    HostCall destructor;
    std::atomic<unsigned> references;
};

void release(UserObject* object, unsigned references) {
    if (object->references.fetch_sub(references) != references) return;
    object->destructor.function(object->destructor.argument);
    delete object;
}

struct Graph {
    std::vector<HostCall> host_calls;
    std::vector<std::shared_ptr<UserObject>> objects;  // each stands for one reference
};

struct Capture {
    Graph* graph;  // null once the capture has ended
    cuuint64_t id;
};

// Serves as an event too: recording one and waiting for it carry a capture from stream to stream.
struct Stream {
    std::shared_ptr<Capture> capture;
    unsigned flags = 0;
    int priority = 0;
    Backlog backlog{};
    CUgraphNode last_kernel = nullptr;  // in its capture

    bool capturing() const { return capture && capture->graph; }
};

Stream& default_stream = *new Stream;
Stream& resolve(Stream* stream) { return uintptr_t(stream) <= 2 ? default_stream : *stream; }

void record(Stream* event, Stream* stream) {
    if (event->capture != resolve(stream).capture) event->capture = resolve(stream).capture;
    event->backlog.become(resolve(stream).backlog);
}

void launch(Stream* stream) {
    int64_t duration = work_duration.load(std::memory_order_relaxed);
    if (!duration || resolve(stream).capturing()) return;
    auto& end = resolve(stream).backlog.end;
    end = std::max(end.load(), now()) + duration;
    raise_to(latest_end, end);
}

CUresult query(const Stream& stream) { return stream.backlog.done() ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY; }

void call_in_order(Stream* stream, HostCall call) {
    Backlog& backlog = resolve(stream).backlog;
    if (resolve(stream).capturing()) stream->capture->graph->host_calls.push_back(call);
    else if (backlog.done()) call.function(call.argument);
    else backlog.late_calls_needed = late_calls.add(backlog.end, call);
}

CUstreamCaptureStatus capture_status(Stream* stream) {
    return resolve(stream).capturing() ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
}

void describe_capture(Stream* stream, CUstreamCaptureStatus* status, cuuint64_t* id, Graph** graph) {
    *status = capture_status(stream);
    if (!resolve(stream).capturing()) return;
    set_optional(id, stream->capture->id);
    set_optional(graph, stream->capture->graph);
}

OFFER(cuStreamCreate, Stream** stream, unsigned flags) { *stream = new Stream{nullptr, flags}; }
OFFER(cuStreamCreateWithPriority, Stream** stream, unsigned flags, int priority) {
    *stream = new Stream{nullptr, flags, priority};
}
OFFER(cuStreamDestroy, Stream* stream) { delete stream; }
OFFER(cuStreamGetFlags, Stream* stream, unsigned* flags) { *flags = resolve(stream).flags; }
OFFER(cuStreamGetPriority, Stream* stream, int* priority) { *priority = resolve(stream).priority; }
OFFER(cuStreamGetId, Stream* stream, unsigned long long* id) { *id = uintptr_t(&resolve(stream)); }
OFFER(cuStreamGetDevice, Stream*, CUdevice* device) { *device = 0; }
OFFER(cuStreamGetCtx, Stream*, CUcontext* context) { *context = primary; }
OFFER_SINCE(12050, void, cuStreamGetCtx, Stream*, CUcontext* context, CUgreenCtx* green) {
    set_optional(context, primary);
    set_optional(green, nullptr);
}
OFFER(cuLaunchHostFunc, Stream* stream, CUhostFn function, void* argument) {
    call_in_order(stream, {function, argument});
}
OFFER(cuStreamAddCallback, Stream* stream, CUstreamCallback callback, void* argument) {
    using Call = std::function<void()>;
    auto run = [](void* call) { (*std::unique_ptr<Call>(static_cast<Call*>(call)))(); };
    call_in_order(stream, {run, new Call([=] { callback(CUstream(stream), CUDA_SUCCESS, argument); })});
}
OFFER(cuLaunchKernel, CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
      Stream* stream) {
    launch(stream);
}
OFFER(cuLaunchKernelEx, const CUlaunchConfig* config) {
    Stream& stream = resolve(reinterpret_cast<Stream*>(config->hStream));
    if (stream.capturing()) stream.last_kernel = new_handle<CUgraphNode>();
    launch(&stream);
}
OFFER_SINCE(0, CUresult, cuStreamQuery, Stream* stream) { return query(resolve(stream)); }
OFFER(cuStreamSynchronize, Stream* stream) { resolve(stream).backlog.wait(context_blocks()); }

OFFER(cuEventCreate, Stream** event, unsigned flags) { *event = new Stream{nullptr, flags}; }
OFFER_SINCE(0, CUresult, cuEventQuery, Stream* event) { return query(*event); }
OFFER(cuEventSynchronize, Stream* event) { event->backlog.wait(event->flags & CU_EVENT_BLOCKING_SYNC); }
OFFER(cuEventDestroy, Stream* event) { delete event; }
OFFER(cuEventRecord, Stream* event, Stream* stream) { record(event, stream); }
OFFER(cuEventRecordWithFlags, Stream* event, Stream* stream) { record(event, stream); }
OFFER_SINCE(0, CUresult, cuEventElapsedTime, float* milliseconds, Stream* start, Stream* end) {
    *milliseconds = 0.001f;  // callers may divide by it
    return start->backlog.done() ? query(*end) : CUDA_ERROR_NOT_READY;
}
OFFER(cuStreamWaitEvent, Stream* stream, Stream* event) {
    if (event->capturing()) resolve(stream).capture = event->capture;
    else resolve(stream).backlog.follow(event->backlog);
}

OFFER(cuThreadExchangeStreamCaptureMode, CUstreamCaptureMode* mode) { std::swap(*mode, self->capture_mode); }
OFFER(cuStreamBeginCapture, Stream* stream) {
    resolve(stream).last_kernel = nullptr;
    resolve(stream).capture = std::make_shared<Capture>(Capture{new Graph, cuuint64_t(new_handle<void*>())});
}
OFFER(cuStreamEndCapture, Stream* stream, Graph** graph) {
    *graph = resolve(stream).capturing() ? std::exchange(resolve(stream).capture->graph, nullptr) : nullptr;
}
OFFER(cuStreamIsCapturing, Stream* stream, CUstreamCaptureStatus* status) { *status = capture_status(stream); }
OFFER_SINCE(11030, void, cuStreamGetCaptureInfo, Stream* stream, CUstreamCaptureStatus* status, cuuint64_t* id,
            Graph** graph, void** dependencies, size_t* count) {
    describe_capture(stream, status, id, graph);
    set_optional(dependencies, &resolve(stream).last_kernel);
    set_optional(count, resolve(stream).last_kernel != nullptr);
}
OFFER_SINCE(12030, void, cuStreamGetCaptureInfo, Stream* stream, CUstreamCaptureStatus* status, cuuint64_t* id,
            Graph** graph, void** dependencies, void** edges, size_t* count) {
    cuStreamGetCaptureInfo_11030(stream, status, id, graph, dependencies, count);
    static CUgraphEdgeData plain;
    set_optional(edges, &plain);
}

OFFER(cuGraphCreate, Graph** graph) { *graph = new Graph; }
OFFER(cuGraphClone, Graph** clone, Graph* graph) { *clone = new Graph(*graph); }
OFFER(cuGraphDestroy, Graph* graph) { delete graph; }
OFFER(cuGraphGetNodes, Graph*, void*, size_t* count) { *count = 0; }
OFFER_SINCE(12030, void, cuGraphGetEdges, Graph*, void*, void*, void*, size_t* count) { *count = 0; }
OFFER(cuGraphInstantiateWithFlags, Graph** executable, Graph* graph) { *executable = new Graph(*graph); }
OFFER(cuGraphInstantiateWithParams, Graph** executable, Graph* graph, CUDA_GRAPH_INSTANTIATE_PARAMS* options) {
    *executable = new Graph(*graph);
    options->result_out = CUDA_GRAPH_INSTANTIATE_SUCCESS;
}
OFFER(cuGraphExecUpdate, Graph* executable, Graph* graph, CUgraphExecUpdateResultInfo* result) {
    *executable = *graph;
    *result = {};
}
OFFER(cuGraphExecDestroy, Graph* executable) { delete executable; }
OFFER(cuGraphLaunch, Graph* executable, Stream* stream) {
    launch(stream);
    for (HostCall call : executable->host_calls) call_in_order(stream, call);
}

OFFER(cuUserObjectCreate, UserObject** object, void* argument, CUhostFn destructor, unsigned references) {
    *object = new UserObject{{destructor, argument}, references};
}
OFFER(cuUserObjectRetain, UserObject* object, unsigned references) { object->references += references; }
OFFER(cuUserObjectRelease, UserObject* object, unsigned references) { release(object, references); }
OFFER(cuGraphRetainUserObject, Graph* graph, UserObject* object, unsigned references, unsigned flags) {
    if (!(flags & CU_GRAPH_USER_OBJECT_MOVE)) object->references += references;
    while (references--) graph->objects.emplace_back(object, [](UserObject* held) { release(held, 1); });
}
OFFER(cuGraphReleaseUserObject, Graph* graph, UserObject* object, unsigned references) {
    for (size_t i = graph->objects.size(); i-- && references;)
        if (graph->objects[i].get() == object) graph->objects.erase(graph->objects.begin() + i), --references;
}

OFFER_SINCE(12000, void, cuGetProcAddress, const char* name, void** function, int version, cuuint64_t,
            CUdriverProcAddressQueryResult* result) {
    *function = counting_stub(counter_for(name), std::make_index_sequence<max_functions>());
    for (const Offer& offer : state.offers)  // each function's versions are in rising order
        if (offer.version <= version && strcmp(offer.name, name) == 0) *function = offer.function;
    set_optional(result, CU_GET_PROC_ADDRESS_SUCCESS);
}

}  // namespace

// The few functions that libraries look up with dlsym. The rest come from cuGetProcAddress.
#pragma GCC visibility push(default)
extern "C" {

CUresult cuGetProcAddress_v2(const char* name, void** function, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult* result) {
    return cuGetProcAddress_12000_offer.call(name, function, version, flags, result);
}

CUresult cuInit(unsigned) { return count(counter_for("cuInit")), CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return cuDriverGetVersion_offer.call(version); }
CUresult cuGetExportTable(const void**, const CUuuid*) { return cuGetExportTable_0_offer.call(); }

void null_driver_set_work_duration(int64_t nanoseconds) { work_duration = nanoseconds; }
int64_t null_driver_work_end() { return latest_end; }

// A line of "name count" for each function called so far, on any thread.
const char* null_driver_call_counts() {
    static thread_local std::string text;
    std::lock_guard lock(state.mutex);
    text.clear();
    for (size_t counter = 0; counter < state.names.size(); ++counter) {
        uint64_t calls = 0;
        for (Thread* thread : state.threads) calls += thread->calls[counter].load(std::memory_order_relaxed);
        if (calls) text += state.names[counter] + " " + std::to_string(calls) + "\n";
    }
    return text.c_str();
}
}
#pragma GCC visibility pop
