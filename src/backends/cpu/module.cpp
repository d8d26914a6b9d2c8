#include "module.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

namespace rtcore::cpu {
namespace {

bool write_all(int file, const char* bytes, uint64_t nbytes) {
    while (nbytes) {
        const ssize_t written = write(file, bytes, nbytes);
        if (written < 0 && errno == EINTR) continue;
        if (written < 0) return false;
        bytes += written;
        nbytes -= written;
    }
    return true;
}

// dlopen knows a library by its path, and descriptors are reused, so spell each path differently.
std::string unique_path(int file) {
    static std::atomic<uint64_t> loads{0};
    std::string path = "/proc/self/fd/";
    for (uint64_t bits = ++loads; bits; bits >>= 1) path += bits & 1 ? ".//" : "./";
    return path + std::to_string(file);
}

}  // namespace

std::unique_ptr<Module> Module::load(const void* image, uint64_t nbytes, std::string& problem) {
    auto module = std::make_unique<Module>();
    const int file = memfd_create("rtcore-kernels", MFD_CLOEXEC);
    if (file < 0 || !write_all(file, static_cast<const char*>(image), nbytes)) {
        problem = std::strerror(errno);
    } else if (!(module->library_ = dlopen(unique_path(file).c_str(), RTLD_NOW | RTLD_LOCAL))) {
        problem = dlerror();
    }
    if (file >= 0) close(file);
    if (!module->library_) module.reset();
    return module;
}

Module::~Module() {
    if (library_) dlclose(library_);
}

Function* Module::function(const char* symbol) {
    const auto* kernel = static_cast<const rt_cpu_kernel*>(dlsym(library_, symbol));
    if (!kernel || kernel->abi != RT_CPU_KERNEL_ABI) return nullptr;
    std::lock_guard lock(mutex_);
    auto [entry, added] = functions_.try_emplace(symbol);
    if (added) entry->second.kernel = kernel;
    return &entry->second;
}

const rt_cpu_variable* Module::variable(const char* symbol) const {
    return static_cast<const rt_cpu_variable*>(dlsym(library_, symbol));
}

}  // namespace rtcore::cpu
