// Stands between callers and the real NVRTC, and stores the PTX of every cubin that it compiles.
#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <string>

#include "../kernels/ptx_store.h"

namespace {

using Compile = int (*)(void* program, int count, const char* const* options);
using GetSize = int (*)(void* program, size_t* size);
using GetBytes = int (*)(void* program, char* bytes);

void* nvrtc = nullptr;
Compile real_compile = nullptr;

std::string output_of(void* program, const char* size_function, const char* bytes_function) {
    auto get_size = reinterpret_cast<GetSize>(dlsym(nvrtc, size_function));
    auto get_bytes = reinterpret_cast<GetBytes>(dlsym(nvrtc, bytes_function));
    size_t size = 0;
    if (get_size(program, &size) != 0 || size == 0) return {};
    std::string bytes(size, '\0');
    return get_bytes(program, bytes.data()) == 0 ? bytes : std::string();
}

int compile_and_record(void* program, int count, const char* const* options) {
    if (int status = real_compile(program, count, options)) return status;
    std::string cubin = output_of(program, "nvrtcGetCUBINSize", "nvrtcGetCUBIN");
    std::string ptx = output_of(program, "nvrtcGetPTXSize", "nvrtcGetPTX");
    if (!cubin.empty() && !ptx.empty() && !simcuda::kernels::store_ptx(cubin.data(), ptx.c_str())) {
        std::fprintf(stderr, "simcuda: cannot write to %s, so this cubin will not run; set SIMCUDA_PTX_STORE\n",
                     simcuda::kernels::ptx_store_folder().c_str());
    }
    return 0;
}

}  // namespace

// Returns null, or what went wrong.
//
// Callers find NVRTC's functions with dlsym, some through its handle and some through the global scope.
// Changing the entry in its loaded symbol table serves both, and leaves every other function as it is.
extern "C" __attribute__((visibility("default"))) const char* simcuda_record_ptx_from(void* handle) {
    if (nvrtc) return nullptr;
    void* compile = dlsym(handle, "nvrtcCompileProgram");
    Dl_info library;
    void* entry = nullptr;
    if (!compile || !dladdr1(compile, &library, &entry, RTLD_DL_SYMENT) || !entry) {
        return "the library has no nvrtcCompileProgram";
    }
    auto& value = static_cast<ElfW(Sym)*>(entry)->st_value;
    const auto page_size = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
    void* page = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(&value) & ~(page_size - 1));
    // The page stays executable because older linkers put the table in the same segment as code.
    if (mprotect(page, page_size, PROT_READ | PROT_WRITE | PROT_EXEC) != 0) {
        return "its symbol table cannot be made writable";
    }
    nvrtc = handle;
    real_compile = reinterpret_cast<Compile>(compile);
    value = reinterpret_cast<uintptr_t>(&compile_and_record) - reinterpret_cast<uintptr_t>(library.dli_fbase);
    mprotect(page, page_size, PROT_READ | PROT_EXEC);
    return nullptr;
}

// For a cubin that NVRTC did not make. Returns whether the PTX was stored.
extern "C" __attribute__((visibility("default"))) bool simcuda_register_ptx(const void* cubin, const char* ptx) {
    return simcuda::kernels::store_ptx(cubin, ptx);
}
