#include "module.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <stdexcept>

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

// The loader sets no errno, so its words must tell a shortage from a bad image.
bool is_shortage(const std::string& problem) {
    for (const char* words : {"Too many open files", "Cannot allocate memory", "failed to map", "cannot map"})
        if (problem.find(words) != std::string::npos) return true;
    return false;
}

// Of an image that the loader has accepted.
size_t thread_local_bytes(const char* image) {
    ElfW(Ehdr) header;
    std::memcpy(&header, image, sizeof header);
    for (size_t index = 0; index < header.e_phnum; ++index) {
        ElfW(Phdr) segment;
        std::memcpy(&segment, image + header.e_phoff + index * sizeof segment, sizeof segment);
        if (segment.p_type == PT_TLS) return segment.p_memsz + segment.p_align;
    }
    return 0;
}

}  // namespace

bool Function::fits_this_thread() const {
    void* block = nullptr;
    if (!thread_local_bytes || dlinfo(library, RTLD_DI_TLS_DATA, &block) != 0 || block) return true;
    void* volatile trial = std::malloc(2 * thread_local_bytes);
    const bool fits = trial;
    std::free(trial);
    return fits;
}

std::unique_ptr<Module> Module::load(const void* image, uint64_t nbytes, std::string& problem) {
    auto module = std::make_unique<Module>();
    const int file = memfd_create("rtcore-kernels", MFD_CLOEXEC);
    if (file < 0 || !write_all(file, static_cast<const char*>(image), nbytes)) {
        problem = std::strerror(errno);
    } else if (!(module->library_ = dlopen(unique_path(file).c_str(), RTLD_NOW | RTLD_LOCAL))) {
        problem = dlerror();
    }
    if (file >= 0) close(file);
    if (is_shortage(problem)) throw std::runtime_error(problem);
    if (!module->library_) return nullptr;
    module->thread_local_bytes_ = thread_local_bytes(static_cast<const char*>(image));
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
    Function& function = entry->second;
    if (added) function.kernel = kernel, function.library = library_, function.thread_local_bytes = thread_local_bytes_;
    return &function;
}

const rt_cpu_variable* Module::variable(const char* symbol) const {
    return static_cast<const rt_cpu_variable*>(dlsym(library_, symbol));
}

}  // namespace rtcore::cpu
