// Picks the cubin and the PTX that a device would use out of a fatbin.
#include <dlfcn.h>

#include <cstring>

#include "containers.h"
#include "failure.h"

namespace simcuda::kernels {
namespace {

constexpr char fatbin_magic[] = "\x50\xed\x55\xba";
constexpr char wrapper_magic[] = "\xb1\x43\x62\x46";  // what nvcc embeds in host code: points at a fatbin
constexpr uint64_t largest_entry = uint64_t{1} << 30;

struct Header {
    uint32_t magic;
    uint16_t version;
    uint16_t header_size;
    uint64_t entries_size;
};

struct EntryHeader {
    static constexpr uint16_t ptx = 1, cubin = 2;
    static constexpr uint64_t lz4 = 0x2000, zstd = 0x8000;

    uint16_t kind;
    uint16_t version;
    uint32_t header_size;
    uint64_t padded_size;
    uint32_t compressed_size;
    uint32_t options_offset;
    uint32_t code_version;
    uint32_t architecture;
    uint32_t name_offset;
    uint32_t name_size;
    uint64_t flags;
    uint64_t reserved;
    uint64_t uncompressed_size;
};

struct Entry {
    EntryHeader header{};
    const char* payload = nullptr;
};

[[noreturn]] void damaged_fatbin() { fail(Status::invalid_image, "the fatbin is truncated or damaged"); }

bool starts_with(const void* data, const char* magic) {
    return std::strncmp(static_cast<const char*>(data), magic, 4) == 0;
}

template <class Function>
Function* decompressor(const std::string& library, const char* name) {
    void* handle = dlopen(library.c_str(), RTLD_NOW);
    void* function = handle ? dlsym(handle, name) : nullptr;
    if (!function) {
        fail(Status::not_supported, "the simulator needs " + library + " to read this compressed fatbin");
    }
    return reinterpret_cast<Function*>(function);
}

std::string contents(const Entry& entry) {
    const EntryHeader& header = entry.header;
    if (!entry.payload) return {};
    if (!(header.flags & (EntryHeader::lz4 | EntryHeader::zstd))) return {entry.payload, header.padded_size};
    if (header.uncompressed_size > largest_entry || header.compressed_size > header.padded_size) damaged_fatbin();
    std::string bytes(header.uncompressed_size, '\0');
    size_t size;
    if (header.flags & EntryHeader::zstd) {
        auto expand = decompressor<size_t(void*, size_t, const void*, size_t)>("libzstd.so.1", "ZSTD_decompress");
        size = expand(bytes.data(), bytes.size(), entry.payload, header.compressed_size);
    } else {
        auto expand = decompressor<int(const char*, char*, int, int)>("liblz4.so.1", "LZ4_decompress_safe");
        size = expand(entry.payload, bytes.data(), header.compressed_size, bytes.size());
    }
    if (size != bytes.size()) damaged_fatbin();
    return bytes;
}

}  // namespace

bool is_fatbin(const void* data) { return starts_with(data, fatbin_magic) || starts_with(data, wrapper_magic); }

FatbinChoice read_fatbin(const void* data, const Target& target) {
    const char* at = static_cast<const char*>(data);
    if (starts_with(at, wrapper_magic)) std::memcpy(&at, at + 8, sizeof at);
    if (!at || !starts_with(at, fatbin_magic)) damaged_fatbin();
    Header header;
    std::memcpy(&header, at, sizeof header);
    if (header.version != 1 || header.header_size < sizeof header) damaged_fatbin();
    at += header.header_size;

    Entry cubin, ptx;
    for (uint64_t left = header.entries_size; left > 0;) {
        EntryHeader entry;
        if (left < sizeof entry) damaged_fatbin();
        std::memcpy(&entry, at, sizeof entry);
        const uint64_t size = entry.header_size + entry.padded_size;
        if (entry.header_size < sizeof entry || entry.padded_size > largest_entry || size > left) damaged_fatbin();
        const int architecture = entry.architecture;
        Entry* best = nullptr;
        if (entry.kind == EntryHeader::cubin && runs_on(architecture, target)) best = &cubin;
        if (entry.kind == EntryHeader::ptx && architecture <= target.architecture) best = &ptx;
        if (best && entry.architecture >= best->header.architecture) *best = {entry, at + entry.header_size};
        at += size;
        left -= size;
    }
    if (!cubin.payload && !ptx.payload) {
        fail(Status::no_binary_for_gpu, "the fatbin has no code for sm_" + std::to_string(target.architecture));
    }
    return {contents(cubin), contents(ptx).c_str()};
}

}  // namespace simcuda::kernels
