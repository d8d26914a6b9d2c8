// Readers for the two binary formats: cubins (ELF) and the fatbins that bundle them with PTX.
#pragma once

#include <string>
#include <vector>

#include "image.h"

namespace simcuda::kernels {

struct Cubin {
    std::vector<Kernel> kernels;
    std::vector<Variable> variables;
    std::vector<std::string> initial_bytes;  // of each variable; empty means zeros
    std::string ptx;                         // empty unless it was assembled with line information
};

bool is_elf(const void* data);
Cubin read_cubin(const void* data, const Target& target);

// A GPU runs machine code of its own major version, up to its own minor version.
constexpr bool runs_on(int architecture, const Target& target) {
    return architecture / 10 == target.architecture / 10 && architecture <= target.architecture;
}

// The entries of a fatbin that suit the target best, decompressed. At most one is empty.
struct FatbinChoice {
    std::string cubin;
    std::string ptx;
};

bool is_fatbin(const void* data);
FatbinChoice read_fatbin(const void* data, const Target& target);

}  // namespace simcuda::kernels
