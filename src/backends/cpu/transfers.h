// Copies and fills of host memory.
#pragma once

#include <string>
#include <vector>

#include "rtcore/backend.h"

namespace rtcore::cpu {

struct Copy {
    void* target;
    const void* source;
    uint64_t nbytes;

    void run() const;
};

struct Fill {
    char* target;
    std::string pattern;
    uint64_t count;

    void run() const;
};

struct CopyBatch {
    std::vector<Copy> copies;

    void run() const;
};

struct Dimension {
    uint64_t extent, target_stride, source_stride;
};

// The dimensions of a layout, outermost first. A fill's source strides are zero.
std::vector<Dimension> dimensions_of(const rt_strided& layout, bool has_source);

struct StridedCopy {
    char* target;
    const char* source;
    uint64_t run_bytes;
    std::vector<Dimension> dimensions;

    void run() const;
};

struct StridedFill {
    char* target;
    uint64_t run_bytes;
    std::vector<Dimension> dimensions;
    std::string pattern;

    void run() const;
};

}  // namespace rtcore::cpu
