// Reads kernels, their parameter layouts and their resource use from a cubin.
#include <elf.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <string_view>

#include "containers.h"
#include "failure.h"
#include "ptx_store.h"

namespace simcuda::kernels {
namespace {

constexpr int machine_cuda = 190;
constexpr int symbol_is_kernel = 0x10;  // bits of st_other
constexpr int symbol_is_managed = 0x04;
constexpr int symbol_type_cuda_object = 13;
constexpr size_t largest_cubin = size_t{1} << 30;
constexpr uint32_t reserved_shared_bytes = 1024;  // counted in a kernel's section from sm_90 on

// The records of .nv.info sections that matter here.
enum Attribute : uint8_t {
    max_threads = 0x05,
    required_threads = 0x10,
    frame_size = 0x11,
    parameter = 0x17,
    parameter_bytes = 0x19,
    register_count = 0x2f,
    cluster_extents = 0x3d,
    explicit_cluster = 0x3e,
    most_cluster_blocks = 0x3f,
    large_parameter = 0x45,
};

[[noreturn]] void damaged() { fail(Status::invalid_image, "the cubin is truncated or damaged"); }

std::string_view slice(std::string_view bytes, uint64_t offset, uint64_t size) {
    if (offset > bytes.size() || size > bytes.size() - offset) damaged();
    return bytes.substr(offset, size);
}

template <class T>
T read(std::string_view bytes, uint64_t offset) {
    T value;
    std::memcpy(&value, slice(bytes, offset, sizeof value).data(), sizeof value);
    return value;
}

class Elf {
public:
    explicit Elf(std::string_view bytes) : bytes_(bytes), header_(read<Elf64_Ehdr>(bytes, 0)) {
        for (size_t i = 0; i < header_.e_shnum; ++i) by_name_[section_name(i)] = i;
    }

    Elf64_Shdr section(size_t index) const {
        if (index >= header_.e_shnum) damaged();
        return read<Elf64_Shdr>(bytes_, header_.e_shoff + index * sizeof(Elf64_Shdr));
    }
    // The null section, which is empty, stands for one that is missing.
    Elf64_Shdr section(const std::string& name) const {
        auto found = by_name_.find(name);
        return section(found == by_name_.end() ? 0 : found->second);
    }
    std::string_view contents(const Elf64_Shdr& section) const {
        return slice(bytes_, section.sh_offset, section.sh_size);
    }
    std::string string(size_t table, size_t offset) const {
        const auto strings = contents(section(table));
        return std::string(slice(strings, offset, strings.find('\0', offset) - offset));
    }
    std::string section_name(size_t index) const { return string(header_.e_shstrndx, section(index).sh_name); }

private:
    std::string_view bytes_;
    Elf64_Ehdr header_;
    std::map<std::string, size_t> by_name_;
};

template <class Visit>
void for_each_attribute(std::string_view records, Visit visit) {
    constexpr uint8_t has_length = 4;  // other records hold their value where this kind holds its length
    for (size_t at = 0; at < records.size();) {
        const bool sized = read<uint8_t>(records, at) == has_length;
        const size_t length = sized ? read<uint16_t>(records, at + 2) : 0;
        visit(read<uint8_t>(records, at + 1), sized ? slice(records, at + 4, length) : slice(records, at + 2, 2));
        at += 4 + length;
    }
}

// Each of the four partitions of a multiprocessor has 16384 registers, given to warps 256 at a time.
uint32_t threads_that_fit(uint32_t registers) {
    return 16384 / align_up(std::clamp(registers, 1u, 256u) * 32, 256) * 4 * 32;
}

Kernel read_kernel(const Elf& elf, const std::string& name, uint32_t symbol, int architecture) {
    Kernel kernel;
    kernel.name = name;
    kernel.binary_version = kernel.ptx_version = architecture;
    for_each_attribute(elf.contents(elf.section(".nv.info." + name)), [&](uint8_t attribute, auto value) {
        auto word = [&](size_t index) { return read<uint32_t>(value, 4 * index); };
        if (attribute == parameter || attribute == large_parameter) {
            const size_t ordinal = read<uint16_t>(value, 4);
            if (ordinal >= kernel.parameters.size()) kernel.parameters.resize(ordinal + 1);
            kernel.parameters[ordinal] = {read<uint16_t>(value, 6),
                                          attribute == parameter ? word(2) >> 18 : word(2) & 0xffff};
        } else if (attribute == parameter_bytes) {
            kernel.parameter_bytes = read<uint16_t>(value, 0);
        } else if (attribute == max_threads || attribute == required_threads) {
            kernel.max_threads = std::min(kernel.max_threads, word(0) * word(1) * word(2));
            if (attribute == required_threads) std::memcpy(kernel.required_block, value.data(), 12);
        } else if (attribute == cluster_extents) {
            for (size_t axis = 0; axis < 3; ++axis) kernel.cluster.extents[axis] = word(axis);
        } else if (attribute == explicit_cluster) {
            kernel.cluster.is_explicit = true;
        } else if (attribute == most_cluster_blocks) {
            kernel.cluster.most_blocks = word(0);
        }
    });
    for (const Parameter& one : kernel.parameters) {
        if (one.offset + one.size > kernel.parameter_bytes) damaged();
    }
    for_each_attribute(elf.contents(elf.section(".nv.info")), [&](uint8_t attribute, auto value) {
        if (value.size() != 8 || read<uint32_t>(value, 0) != symbol) return;
        if (attribute == register_count) kernel.registers = read<uint32_t>(value, 4);
        if (attribute == frame_size) kernel.local_bytes = read<uint32_t>(value, 4);
    });
    kernel.max_threads = std::min(kernel.max_threads, threads_that_fit(kernel.registers));
    kernel.const_bytes = elf.section(".nv.constant3").sh_size;
    kernel.static_shared_bytes = elf.section(".nv.shared." + name).sh_size;
    if (architecture >= 90 && kernel.static_shared_bytes >= reserved_shared_bytes) {
        kernel.static_shared_bytes -= reserved_shared_bytes;
    }
    return kernel;
}

void read_variable(const Elf& elf, const std::string& name, const Elf64_Sym& symbol, Cubin& cubin) {
    const std::string home = elf.section_name(symbol.st_shndx);
    const bool constant = home == ".nv.constant3";
    if (!constant && home != ".nv.global" && home != ".nv.global.init") return;
    const Elf64_Shdr section = elf.section(symbol.st_shndx);
    cubin.variables.push_back({name, symbol.st_size, std::max<size_t>(section.sh_addralign, 1), constant,
                               (symbol.st_other & symbol_is_managed) != 0});
    cubin.initial_bytes.emplace_back(
        home == ".nv.global" ? std::string_view() : slice(elf.contents(section), symbol.st_value, symbol.st_size));
}

}  // namespace

bool is_elf(const void* data) { return std::strncmp(static_cast<const char*>(data), ELFMAG, SELFMAG) == 0; }

Cubin read_cubin(const void* data, const Target& target) {
    Elf64_Ehdr header;
    std::memcpy(&header, data, sizeof header);
    if (header.e_ident[EI_CLASS] != ELFCLASS64 || header.e_machine != machine_cuda) {
        fail(Status::invalid_image, "the image is an ELF file, but not a 64-bit cubin");
    }
    if (header.e_shentsize != sizeof(Elf64_Shdr) || cubin_size(data) > largest_cubin) damaged();
    const int architecture = (header.e_ident[EI_ABIVERSION] >= 8 ? header.e_flags >> 8 : header.e_flags) & 0xff;
    if (!runs_on(architecture, target)) {
        fail(Status::no_binary_for_gpu, "the cubin is for sm_" + std::to_string(architecture) +
                                            " and the device is sm_" + std::to_string(target.architecture));
    }

    const Elf elf({static_cast<const char*>(data), cubin_size(data)});
    const Elf64_Shdr table = elf.section(".symtab");
    if (table.sh_type != SHT_SYMTAB) damaged();
    Cubin cubin;
    cubin.ptx = elf.contents(elf.section(".nv_debug_ptx_txt"));
    std::replace(cubin.ptx.begin(), cubin.ptx.end(), '\0', '\n');
    for (uint32_t i = 0; i < table.sh_size / sizeof(Elf64_Sym); ++i) {
        const auto symbol = read<Elf64_Sym>(elf.contents(table), i * sizeof(Elf64_Sym));
        if (symbol.st_shndx == SHN_UNDEF || symbol.st_shndx >= SHN_LORESERVE) continue;
        const std::string name = elf.string(table.sh_link, symbol.st_name);
        const int type = ELF64_ST_TYPE(symbol.st_info);
        if (type == STT_FUNC && (symbol.st_other & symbol_is_kernel)) {
            cubin.kernels.push_back(read_kernel(elf, name, i, architecture));
        } else if (type == STT_OBJECT || type == symbol_type_cuda_object) {
            read_variable(elf, name, symbol, cubin);
        }
    }
    return cubin;
}

}  // namespace simcuda::kernels
