// What every part of the simulated driver shares: the lock, failures, handles and entry points.
//
// One mutex guards all state. A driver call holds it throughout, except while it waits, and a worker
// drops it round anything slow. Simulator objects are created and destroyed only with it held.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

namespace simcuda {

template <class T>
using Ref = std::shared_ptr<T>;

// For process-wide state, which detached workers may use while static destructors run.
template <class T>
T& immortal() {
    static T* const instance = new T();
    return *instance;
}

std::mutex& driver_mutex();

class Unlocked {
public:
    Unlocked() { driver_mutex().unlock(); }
    ~Unlocked() { driver_mutex().lock(); }
    Unlocked(const Unlocked&) = delete;
};

struct Settings {
    int driver_version;
    int device_count;
    uint64_t device_memory;
    uint64_t pinned_memory;
    uint64_t delay_ms;
    CUresult init_status;
    bool check_leaks;
    bool trace;
    uint64_t most_pools;
    uint64_t hardware_queues;  // 0: each stream has its own
    int peers;
    bool loses_peer_writes;
    int architecture;  // 10 * major + minor
};
const Settings& settings();

struct Process {
    std::atomic<bool> initialized{false};
    std::atomic<bool> forked{false};
    std::atomic<bool> exiting{false};
    CUresult fault = CUDA_SUCCESS;  // sticky, and for every device
    CUresult next_kernel_fault = CUDA_SUCCESS;
};
inline Process& process() { return immortal<Process>(); }

struct Context;
struct Stream;

struct Thread {
    std::vector<Ref<Context>> contexts;
    std::map<uint64_t, Ref<Stream>> default_streams;  // by context id
    CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
    uint64_t id = 0;
    bool in_callback = false;

    // About the call in progress.
    const char* call = "";
    bool per_thread_call = false;
    bool not_ready = false;
};
Thread& this_thread();
uint64_t unique_id();

// Failures

struct Failure {
    CUresult status;
};
[[noreturn]] void fail(CUresult status);

inline void require(bool condition, CUresult status = CUDA_ERROR_INVALID_VALUE) {
    if (!condition) fail(status);
}

// An output argument that must not be null.
template <class T>
T& out(T* pointer) {
    require(pointer != nullptr);
    return *pointer;
}

template <class T, class U>
void set_optional(T* pointer, U value) {
    if (pointer) *pointer = value;
}

std::string format(const char* pattern, ...) __attribute__((format(printf, 1, 2)));
const char* status_name(CUresult status);  // null when there is no such status
bool is_fault(CUresult status);

// A violation is behaviour that hardware leaves undefined, and need not report.
void violation(const std::string& message);
[[noreturn]] void violate(CUresult status, const std::string& message);
[[noreturn]] void not_simulated(const std::string& what);
std::string take_violations();

// Handles

enum class Kind {
    context,
    stream,
    event,
    pool,
    module,
    function,
    library,
    kernel,
    graph,
    node,
    executable,
    user_object,
    green_context,
};

struct Object {
    virtual ~Object() = default;
    uintptr_t handle = 0;
    bool callers_to_destroy = true;  // false for what the driver or another object owns
    uint64_t context_id = 0;         // of the context that it dies with, if any

    template <class Handle>
    Handle as() const {
        return reinterpret_cast<Handle>(handle);
    }
};

void publish(Kind kind, Ref<Object> object);
void retire(Object& object);
Ref<Object> lookup(Kind kind, const void* handle, CUresult status);
bool is_kind(Kind kind, const void* handle);
std::vector<Ref<Object>> objects_of(Kind kind);
std::map<std::string, uint64_t> live_handles();

template <class T>
Ref<T> create() {
    auto object = std::make_shared<T>();
    publish(T::kind, object);
    return object;
}

template <class T>
Ref<T> find(const void* handle, CUresult status = CUDA_ERROR_INVALID_HANDLE) {
    return std::static_pointer_cast<T>(lookup(T::kind, handle, status));
}

// Entry points

enum class Needs {
    nothing,  // works before cuInit
    init,     // works after a device fault
    health,
};

struct EntryPoint {
    EntryPoint(const char* name, int version, Needs needs);
    const char* name;
    int version;
    Needs needs;
    void* legacy = nullptr;
    void* per_thread = nullptr;
    uint64_t calls = 0;
};
std::vector<EntryPoint*>& entry_points();

CUresult invoke(EntryPoint& entry, bool per_thread, void (*body)(void*), void* closure);
CUresult injected_failure(const EntryPoint& entry);
void note_if_holding_gil(const EntryPoint& entry);

// Running totals of what the driver has done with memory, by name.
std::map<std::string, uint64_t>& memory_traffic();

// Blocks while a module load holds the context's lock, and says whether it had to.
bool wait_for_context_lock(uint64_t context_id);

template <class Prototype, auto Body, EntryPoint& entry>
struct Binding;

template <class... Arguments, auto Body, EntryPoint& entry>
struct Binding<CUresult (*)(Arguments...), Body, entry> {
    static_assert(std::is_same_v<decltype(Body), void (*)(Arguments...)>, "differs from cudaTypedefs.h");

    template <bool per_thread>
    static CUresult call(Arguments... arguments) {
        auto closure = [&] { Body(arguments...); };
        return invoke(entry, per_thread, [](void* c) { (*static_cast<decltype(closure)*>(c))(); }, &closure);
    }

    Binding() {
        entry.legacy = reinterpret_cast<void*>(call<false>);
        entry.per_thread = reinterpret_cast<void*>(call<true>);
    }
};

// Defines one ABI version of a driver function, checked against NVIDIA's prototype. The body runs
// under the lock, and succeeds unless it calls fail().
#define OFFER(name, version, needs, parameters)                                          \
    static void name##_body##version parameters;                                         \
    static EntryPoint name##_entry##version(#name, version, Needs::needs);               \
    static Binding<PFN_##name##_v##version, name##_body##version, name##_entry##version> \
        name##_binding##version;                                                         \
    static void name##_body##version parameters

}  // namespace simcuda
