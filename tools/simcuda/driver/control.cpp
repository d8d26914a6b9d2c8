// The C side of the Python module simcuda: counters, records, violations and injected failures.
#include <dlfcn.h>
#include <unistd.h>

#include "module.h"

namespace simcuda {
namespace {

struct Injection {
    std::string function;  // empty for any
    CUresult status;
    uint64_t calls_to_pass;
    uint64_t failures_left;
    bool one_thread;
    uint64_t thread;
    const char* hit = "";
};
std::map<uint64_t, Injection>& injections() { return immortal<std::map<uint64_t, Injection>>(); }

bool matches(const Injection& injection, const EntryPoint& entry) {
    if (injection.one_thread && injection.thread != this_thread().id) return false;
    if (!injection.function.empty()) return injection.function == entry.name;
    // These serve to load the driver and to describe the failure.
    return strcmp(entry.name, "cuGetProcAddress") != 0 && strncmp(entry.name, "cuGetError", 10) != 0;
}

struct GilWatch {
    int (*holds_gil)() = nullptr;
    int watchers = 0;
    std::map<std::string, uint64_t> calls;  // by "function:thread"
};
GilWatch& gil_watch() { return immortal<GilWatch>(); }

struct LaunchRecord {
    int watchers = 0;
    std::string lines;  // since there last were none
};
LaunchRecord& launch_record() { return immortal<LaunchRecord>(); }

// Valid until the calling thread's next answer.
const char* answer(std::string text) {
    thread_local std::string kept;
    kept = std::move(text);
    return kept.c_str();
}

const char* answer(const std::map<std::string, uint64_t>& counts) {
    std::string text;
    for (auto& [name, count] : counts) text += format("%s %lu\n", name.c_str(), count);
    return answer(text);
}

}  // namespace

std::map<std::string, uint64_t>& memory_traffic() {
    struct Totals : std::map<std::string, uint64_t> {};
    return immortal<Totals>();
}

void note_if_holding_gil(const EntryPoint& entry) {
    GilWatch& watch = gil_watch();
    if (watch.watchers && watch.holds_gil()) ++watch.calls[format("%s:%d", entry.name, gettid())];
}

void note_launch(const KernelWork& work) {
    if (!launch_record().watchers) return;
    const CUDA_KERNEL_NODE_PARAMS& s = work.shape;
    const LaunchAttributes& a = work.attributes;
    const kernels::Kernel& kernel = work.function->kernel();
    std::string& lines = launch_record().lines;
    lines += format("%s %u %u %u %u %u %u %u %u %u %u %d %d", kernel.name.c_str(), s.gridDimX, s.gridDimY, s.gridDimZ,
                    s.blockDimX, s.blockDimY, s.blockDimZ, a.cluster[0], a.cluster[1], a.cluster[2], s.sharedMemBytes,
                    a.cooperative, a.programmatic);
    for (const kernels::Parameter& parameter : kernel.parameters) {
        lines += ' ';
        for (size_t i = 0; i < parameter.size; ++i) lines += format("%02x", int(work.parameters[parameter.offset + i]));
    }
    lines += '\n';
}

CUresult injected_failure(const EntryPoint& entry) {
    CUresult status = CUDA_SUCCESS;
    for (auto& [id, injection] : injections()) {
        if (injection.failures_left == 0 || !matches(injection, entry)) continue;
        if (injection.calls_to_pass > 0) {
            --injection.calls_to_pass;
        } else if (!status) {
            --injection.failures_left;
            injection.hit = entry.name;
            status = injection.status;
        }
    }
    if (is_fault(status)) raise_fault(status);
    return status;
}

#pragma GCC visibility push(default)
extern "C" {

const char* simcuda_call_counts() {
    std::lock_guard lock(driver_mutex());
    std::map<std::string, uint64_t> counts;
    for (const EntryPoint* entry : entry_points()) counts[entry->name] += entry->calls;
    return answer(counts);
}

// Adds `change` to the number of watchers, and gives the calls that were noted while there were any.
const char* simcuda_watch_gil(int change) {
    void* check = dlsym(RTLD_DEFAULT, "PyGILState_Check");
    if (!check) return nullptr;
    std::lock_guard lock(driver_mutex());
    GilWatch& watch = gil_watch();
    watch.holds_gil = reinterpret_cast<int (*)()>(check);
    watch.watchers += change;
    return answer(watch.calls);
}

// In the same way, gives a line for each launch that was queued while there were watchers.
const char* simcuda_watch_launches(int change) {
    std::lock_guard lock(driver_mutex());
    LaunchRecord& record = launch_record();
    record.watchers += change;
    return answer(record.watchers ? record.lines : std::exchange(record.lines, {}));
}

const char* simcuda_memory_traffic() {
    std::lock_guard lock(driver_mutex());
    return answer(memory_traffic());
}

const char* simcuda_live_handles() {
    std::lock_guard lock(driver_mutex());
    auto counts = live_handles();
    counts.merge(live_allocations());
    return answer(counts);
}

const char* simcuda_live_bytes() {
    std::lock_guard lock(driver_mutex());
    return answer(live_bytes());
}

const char* simcuda_take_violations() {
    std::lock_guard lock(driver_mutex());
    return answer(take_violations());
}

int simcuda_status_named(const char* name) {
    for (int status = 0; status <= CUDA_ERROR_UNKNOWN; ++status) {
        const char* known = status_name(CUresult(status));
        if (known && strcmp(known, name) == 0) return status;
    }
    return -1;
}

uint64_t simcuda_inject(const char* function, int status, uint64_t nth, uint64_t times, int one_thread) {
    std::lock_guard lock(driver_mutex());
    const uint64_t id = unique_id();
    injections()[id] = {function, CUresult(status), nth - 1, times, one_thread != 0, this_thread().id};
    return id;
}

const char* simcuda_injection_hit(uint64_t id, int withdraw) {
    std::lock_guard lock(driver_mutex());
    auto found = injections().find(id);
    if (found == injections().end()) return "";
    const char* hit = found->second.hit;
    if (withdraw) injections().erase(found);
    return hit;
}

int simcuda_inject_fault(int status, int in_next_kernel) {
    std::lock_guard lock(driver_mutex());
    if (!is_fault(CUresult(status))) return 0;
    if (in_next_kernel)
        process().next_kernel_fault = CUresult(status);
    else
        raise_fault(CUresult(status));
    return 1;
}
}
#pragma GCC visibility pop

}  // namespace simcuda
