// Host-compiled kernels, loaded from memory.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "rtcore/cpu_kernel.h"

namespace rtcore::cpu {

struct Function {
    const rt_cpu_kernel* kernel = nullptr;
    // From its latest launch; unknown counts as slow.
    std::atomic<float> ns_per_thread{1e9f};
    void* library = nullptr;
    size_t thread_local_bytes = 0;

    // Shared memory is thread-local. The loader allocates it on first use, and aborts if it cannot.
    bool fits_this_thread() const;
};

class Module {
public:
    // Null on failure, with the reason in `problem`. It throws if memory or descriptors have run out.
    static std::unique_ptr<Module> load(const void* image, uint64_t nbytes, std::string& problem);
    ~Module();

    Function* function(const char* symbol);
    const rt_cpu_variable* variable(const char* symbol) const;

private:
    void* library_ = nullptr;
    size_t thread_local_bytes_ = 0;
    std::mutex mutex_;
    std::map<std::string, Function> functions_;
};

}  // namespace rtcore::cpu
