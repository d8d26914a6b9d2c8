// A folder of PTX files, each named by a hash of the cubin assembled from it. Many processes share it.
#pragma once

#include <elf.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <string>
#include <string_view>

namespace simcuda::kernels {

// The driver is given no length, but a cubin ends with its header tables.
inline size_t cubin_size(const void* cubin) {
    Elf64_Ehdr header;
    std::memcpy(&header, cubin, sizeof header);
    return std::max<size_t>(header.e_shoff + size_t{header.e_shnum} * header.e_shentsize,
                            header.e_phoff + size_t{header.e_phnum} * header.e_phentsize);
}

inline std::string ptx_store_folder() {
    auto setting = [](const char* name) {
        const char* value = std::getenv(name);
        return std::string(value ? value : "");
    };
    if (auto folder = setting("SIMCUDA_PTX_STORE"); !folder.empty()) return folder;
    auto cache = setting("XDG_CACHE_HOME");
    return (cache.empty() ? setting("HOME") + "/.cache" : cache) + "/rtcore-simcuda/ptx";
}

inline std::string ptx_path(const void* cubin) {
    const std::string_view bytes(static_cast<const char*>(cubin), cubin_size(cubin));
    uint64_t hash = 0xcbf29ce484222325;  // FNV-1a
    for (unsigned char byte : bytes) hash = (hash ^ byte) * 0x100000001b3;
    char name[64];
    std::snprintf(name, sizeof name, "/v1-%016llx-%zu.ptx", static_cast<unsigned long long>(hash), bytes.size());
    return ptx_store_folder() + name;
}

// Empty if the store has none.
inline std::string stored_ptx(const void* cubin) {
    std::ifstream file(ptx_path(cubin), std::ios::binary);
    return {std::istreambuf_iterator<char>(file), std::istreambuf_iterator<char>()};
}

inline bool store_ptx(const void* cubin, std::string_view ptx) {
    if (stored_ptx(cubin) == ptx) return true;
    std::error_code ignored;
    std::filesystem::create_directories(ptx_store_folder(), ignored);
    const std::string path = ptx_path(cubin);
    std::string draft = path + ".XXXXXX";
    const int file = mkstemp(draft.data());
    if (file < 0) return false;
    const bool written = write(file, ptx.data(), ptx.size()) == static_cast<ssize_t>(ptx.size());
    if (close(file) == 0 && written && std::rename(draft.c_str(), path.c_str()) == 0) return true;
    unlink(draft.c_str());
    return false;
}

}  // namespace simcuda::kernels
