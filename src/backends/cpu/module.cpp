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
    if (!thread_local_bytes || dlinfo(module->library_, RTLD_DI_TLS_DATA, &block) != 0 || block) return true;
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

const void* Module::find(const char* kind, const char* symbol) const {
    // The first version's symbols are rtcore_kernel_0 and so on.
    if (const void* found = dlsym(library_, (std::string("rtcore.") + kind + "." + symbol).c_str())) return found;
    const std::string prefix = std::string("rtcore_") + kind + "_";
    return prefix.compare(0, prefix.size(), symbol, 0, prefix.size()) ? nullptr : dlsym(library_, symbol);
}

Function* Module::function(const char* symbol) {
    const auto* head = static_cast<const KernelHead*>(find("kernel", symbol));
    if (!head || (head->abi != KERNEL_ABI && head->abi != FIRST_ABI)) return nullptr;
    std::lock_guard lock(mutex_);
    auto [entry, added] = functions_.try_emplace(symbol);
    Function& function = entry->second;
    if (added) {
        function.head = head, function.module = this, function.symbol = entry->first.c_str();
        function.kernel = head->abi == KERNEL_ABI ? reinterpret_cast<const Kernel*>(head) : nullptr;
        function.thread_local_bytes = thread_local_bytes_;
    }
    return &function;
}

const Variable* Module::variable(const char* symbol) const { return static_cast<const Variable*>(find("variable", symbol)); }

void Module::add_checked(Function& function, const void* image, uint64_t nbytes) {
    std::string problem;
    std::unique_ptr<Module> module = load(image, nbytes, problem);
    const Function* checked = module ? module->function(function.symbol) : nullptr;
    if (!checked) throw std::runtime_error("a kernel's checked code could not be loaded: " + problem);
    std::lock_guard lock(mutex_);
    checked_.push_back(std::move(module));
    function.checked = checked->kernel;
}

}  // namespace rtcore::cpu
