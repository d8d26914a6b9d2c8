// Shared objects of kernels, loaded from memory.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "kernel_abi.h"

namespace rtcore::cpu {

class Module;

struct Function {
    const KernelHead* head = nullptr;
    const Kernel* kernel = nullptr;  // null in a program of the first version
    std::atomic<const Kernel*> checked{nullptr};  // made when it is first launched under the checker
    // From its latest launch; unknown counts as slow.
    std::atomic<float> ns_per_thread{1e9f};
    Module* module = nullptr;
    const char* symbol = nullptr;
    size_t thread_local_bytes = 0;

    // In the first version, shared memory is thread-local. The loader allocates it on first use, and aborts if it cannot.
    bool fits_this_thread() const;
};

class Module {
public:
    // Null on failure, with the reason in `problem`. It throws if memory or descriptors have run out.
    static std::unique_ptr<Module> load(const void* image, uint64_t nbytes, std::string& problem);
    ~Module();

    Function* function(const char* symbol);
    const Variable* variable(const char* symbol) const;
    // `image` has the function's checked code. It throws if that cannot be loaded.
    void add_checked(Function& function, const void* image, uint64_t nbytes);

private:
    friend struct Function;
    const void* find(const char* kind, const char* symbol) const;

    void* library_ = nullptr;
    size_t thread_local_bytes_ = 0;
    std::mutex mutex_;
    std::map<std::string, Function> functions_;
    std::vector<std::unique_ptr<Module>> checked_;
};

}  // namespace rtcore::cpu
