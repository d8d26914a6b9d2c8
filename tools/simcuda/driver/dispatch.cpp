// How a call gets in: the exported symbols, cuGetProcAddress and the checks that every call shares.
#include <pthread.h>
#include <sched.h>

#include <cstdio>

#include "context.h"

namespace simcuda {
namespace {

struct Symbol {
    const char* name;
    int version;
    CUresult (*stub)();
};

CUresult refuse(const char* name, int version) {
    std::lock_guard lock(driver_mutex());
    violation(format("%s (ABI version %d) is not simulated", name, version));
    return CUDA_ERROR_NOT_SUPPORTED;
}

// Every ABI version of every function in cudaTypedefs.h, oldest first.
const Symbol symbols[] = {
#define SYMBOL(name, version) {name, version, [] { return refuse(name, version); }},
#include "symbols.inc"
};

struct StatusText {
    int status;
    const char* name;
    const char* words;
};

const StatusText statuses[] = {
#include "statuses.inc"
};

const StatusText* text_of(CUresult status) {
    for (const StatusText& text : statuses)
        if (text.status == status) return &text;
    return nullptr;
}

void forget_thread(void* state);
thread_local Thread* thread_state = nullptr;

// A key, because the main thread's thread_local objects die before the last exit handlers have run.
pthread_key_t thread_key() {
    static const pthread_key_t key = [] {
        pthread_key_t created;
        pthread_key_create(&created, forget_thread);
        return created;
    }();
    return key;
}

void forget_thread(void* state) {
    std::lock_guard lock(driver_mutex());
    auto* thread = static_cast<Thread*>(state);
    for (auto& [context, stream] : thread->default_streams) close_stream(*stream);
    delete thread;
    thread_state = nullptr;
}

void admit(EntryPoint& entry, const Thread& thread) {
    if (CUresult status = injected_failure(entry)) fail(status);
    if (entry.needs == Needs::nothing) return;
    require(!process().exiting, CUDA_ERROR_DEINITIALIZED);
    require(process().initialized && !process().forked, CUDA_ERROR_NOT_INITIALIZED);
    if (thread.in_callback) violate(CUDA_ERROR_NOT_PERMITTED, "called from a host function or destructor");
    if (entry.needs != Needs::health) return;
    if (!thread.contexts.empty()) wait_for_context_lock(thread.contexts.back()->id);
    if (process().fault) fail(process().fault);
}

}  // namespace

std::mutex& driver_mutex() { return immortal<std::mutex>(); }

uint64_t unique_id() {
    static std::atomic<uint64_t> last{0};
    return ++last;
}

Thread& this_thread() {
    if (!thread_state) {
        thread_state = new Thread();
        thread_state->id = unique_id();
        pthread_setspecific(thread_key(), thread_state);
    }
    return *thread_state;
}

void fail(CUresult status) { throw Failure{status}; }

const char* status_name(CUresult status) {
    const StatusText* text = text_of(status);
    return text ? text->name : nullptr;
}

bool is_fault(CUresult status) {
    for (int fault : {214, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810})
        if (status == fault) return true;
    return false;
}

std::vector<EntryPoint*>& entry_points() { return immortal<std::vector<EntryPoint*>>(); }

EntryPoint::EntryPoint(const char* name, int version, Needs needs)
    : name(name), version(version), needs(needs) {
    entry_points().push_back(this);
}

CUresult invoke(EntryPoint& entry, bool per_thread, void (*body)(void*), void* closure) {
    Thread& thread = this_thread();
    CUresult status = CUDA_SUCCESS;
    {
        std::lock_guard lock(driver_mutex());
        ++entry.calls;
        note_if_holding_gil(entry);
        thread.call = entry.name;
        thread.per_thread_call = per_thread;
        thread.not_ready = false;
        try {
            admit(entry, thread);
            body(closure);
            if (thread.not_ready) status = CUDA_ERROR_NOT_READY;
        } catch (const Failure& failure) {
            status = failure.status;
        } catch (const std::bad_alloc&) {
            status = CUDA_ERROR_OUT_OF_MEMORY;
        }
    }
    if (settings().trace) {
        const char* name = status_name(status);
        fprintf(stderr, "simcuda: thread %lu: %s: %s\n", thread.id, entry.name,
                name ? name : "unknown status");
    }
    if (status == CUDA_ERROR_NOT_READY) sched_yield();  // a spinning caller must not starve the workers
    return status;
}

OFFER(cuGetProcAddress, 12000, nothing,
      (const char* name, void** function, int version, cuuint64_t flags,
       CUdriverProcAddressQueryResult* result)) {
    out(function) = nullptr;
    require(name && version <= settings().driver_version &&
            flags <= CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM);
    set_optional(result, CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND);
    const Symbol* best = nullptr;
    for (const Symbol& symbol : symbols) {
        if (strcmp(symbol.name, name) != 0 || symbol.version > settings().driver_version) continue;
        if (symbol.version <= version) best = &symbol;
        set_optional(result, best ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT);
    }
    if (!best) return;
    *function = reinterpret_cast<void*>(best->stub);
    for (const EntryPoint* entry : entry_points())
        if (entry->version == best->version && strcmp(entry->name, name) == 0)
            *function =
                flags == CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM ? entry->per_thread : entry->legacy;
}

OFFER(cuInit, 2000, nothing, (unsigned flags)) {
    require(!process().exiting, CUDA_ERROR_DEINITIALIZED);
    require(!process().forked, CUDA_ERROR_NOT_INITIALIZED);
    require(flags == 0);
    if (settings().init_status) fail(settings().init_status);
    require(settings().device_count > 0, CUDA_ERROR_NO_DEVICE);
    if (!process().initialized.exchange(true)) create_devices();
}

OFFER(cuDriverGetVersion, 2020, nothing, (int* version)) { out(version) = settings().driver_version; }

OFFER(cuGetErrorName, 6000, nothing, (CUresult status, const char** name)) {
    out(name) = status_name(status);
    require(*name != nullptr);
}

OFFER(cuGetErrorString, 6000, nothing, (CUresult status, const char** words)) {
    const StatusText* text = text_of(status);
    out(words) = text ? text->words : nullptr;
    require(text != nullptr);
}

// NVRTC and the CUDA runtime ask for private tables, and have to cope with a refusal.
OFFER(cuGetExportTable, 3000, nothing, (const void** table, const CUuuid*)) {
    out(table) = nullptr;
    fail(CUDA_ERROR_NOT_SUPPORTED);
}

}  // namespace simcuda

// The few functions that libraries look up with dlsym. The rest come from cuGetProcAddress.
#pragma GCC visibility push(default)
extern "C" {

CUresult cuGetProcAddress_v2(const char* name, void** function, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult* result) {
    return simcuda::cuGetProcAddress_binding12000.call<false>(name, function, version, flags, result);
}

CUresult cuInit(unsigned flags) { return simcuda::cuInit_binding2000.call<false>(flags); }

CUresult cuDriverGetVersion(int* version) {
    return simcuda::cuDriverGetVersion_binding2020.call<false>(version);
}

CUresult cuGetExportTable(const void** table, const CUuuid* id) {
    return simcuda::cuGetExportTable_binding3000.call<false>(table, id);
}
}
#pragma GCC visibility pop
