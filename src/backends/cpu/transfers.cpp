#include "transfers.h"

#include <algorithm>
#include <cstring>

namespace rtcore::cpu {
namespace {

constexpr uint64_t CACHE_LINE = 64;
// The side of a transpose's tile, in runs. The lines that a tile touches stay in the first-level cache.
constexpr uint64_t TILE = 32;
// A fill with runs up to this long prepares one run and copies it.
constexpr uint64_t SHORT_RUN = 256;

void fill_bytes(char* target, uint64_t nbytes, const std::string& pattern) {
    if (pattern.size() == 1) return void(std::memset(target, pattern[0], nbytes));
    // Double the filled part while it fits the cache, then repeat it.
    uint64_t filled = pattern.copy(target, pattern.size()), step = filled;
    while (filled < nbytes) {
        std::memcpy(target + filled, target, std::min(step, nbytes - filled));
        filled += step;
        if (step < 16384) step = filled;
    }
}

// Calls body(target offset, source offset) for each index of the first `count` dimensions.
template <class Body>
void for_each_index(const Dimension* dimensions, size_t count, Body body) {
    uint64_t index[RT_MAX_DIMENSIONS], target = 0, source = 0;
    std::fill_n(index, count, 0);
    for (;;) {
        body(target, source);
        for (size_t axis = count;;) {
            if (axis-- == 0) return;
            const Dimension& dimension = dimensions[axis];
            target += dimension.target_stride;
            source += dimension.source_stride;
            if (++index[axis] < dimension.extent) break;
            index[axis] = 0;
            target -= dimension.extent * dimension.target_stride;
            source -= dimension.extent * dimension.source_stride;
        }
    }
}

// With a size that is known when compiling, each memcpy is one load and one store. Zero means any size.
template <uint64_t Size>
void copy_plane(char* target, const char* source, uint64_t run_bytes, Dimension rows, Dimension columns) {
    for (uint64_t row = 0; row < rows.extent; ++row) {
        char* to = target + row * rows.target_stride;
        const char* from = source + row * rows.source_stride;
        for (uint64_t left = columns.extent; left; --left, to += columns.target_stride, from += columns.source_stride)
            std::memcpy(to, from, Size ? Size : run_bytes);
    }
}

auto plane_copier(uint64_t run_bytes) {
    switch (run_bytes) {
    case 1: return copy_plane<1>;
    case 2: return copy_plane<2>;
    case 4: return copy_plane<4>;
    case 8: return copy_plane<8>;
    case 16: return copy_plane<16>;
    case 32: return copy_plane<32>;
    default: return copy_plane<0>;
    }
}

void copy_runs(char* target, const char* source, uint64_t run_bytes, const std::vector<Dimension>& dimensions) {
    const auto copy = plane_copier(run_bytes);
    const Dimension columns = dimensions.back();
    size_t count = dimensions.size() - 1;
    if (count == 0) return copy(target, source, run_bytes, {1, 0, 0}, columns);

    // The target is densest along the columns. If the source is densest elsewhere, this is a transpose.
    size_t row_axis = count - 1;
    uint64_t densest = columns.source_stride;
    for (size_t axis = 0; axis < count && run_bytes < CACHE_LINE; ++axis) {
        const uint64_t stride = dimensions[axis].source_stride;
        if (stride && stride < densest) densest = stride, row_axis = axis;
    }
    const Dimension rows = dimensions[row_axis];
    const uint64_t tile = densest < columns.source_stride ? TILE : std::max(rows.extent, columns.extent);

    Dimension outer[RT_MAX_DIMENSIONS];
    std::copy_n(dimensions.begin(), row_axis, outer);
    std::copy(dimensions.begin() + row_axis + 1, dimensions.end() - 1, outer + row_axis);
    for_each_index(outer, count - 1, [&](uint64_t to, uint64_t from) {
        for (uint64_t row = 0; row < rows.extent; row += tile)
            for (uint64_t column = 0; column < columns.extent; column += tile)
                copy(target + to + row * rows.target_stride + column * columns.target_stride,
                     source + from + row * rows.source_stride + column * columns.source_stride, run_bytes,
                     {std::min(tile, rows.extent - row), rows.target_stride, rows.source_stride},
                     {std::min(tile, columns.extent - column), columns.target_stride, columns.source_stride});
    });
}

}  // namespace

std::vector<Dimension> dimensions_of(const rt_strided& layout, bool has_source) {
    std::vector<Dimension> dimensions(layout.dimensions);
    for (uint32_t axis = 0; axis < layout.dimensions; ++axis)
        dimensions[axis] = {layout.extents[axis], layout.target_strides[axis], has_source ? layout.source_strides[axis] : 0};
    return dimensions;
}

void Copy::run() const { std::memcpy(target, source, nbytes); }

void Fill::run() const { fill_bytes(target, pattern.size() * count, pattern); }

void CopyBatch::run() const {
    for (const Copy& copy : copies) copy.run();
}

void StridedCopy::run() const { copy_runs(target, source, run_bytes, dimensions); }

void StridedFill::run() const {
    if (run_bytes <= SHORT_RUN) {
        char one_run[SHORT_RUN];
        fill_bytes(one_run, run_bytes, pattern);
        return copy_runs(target, one_run, run_bytes, dimensions);
    }
    for_each_index(dimensions.data(), dimensions.size(),
                   [&](uint64_t offset, uint64_t) { fill_bytes(target + offset, run_bytes, pattern); });
}

}  // namespace rtcore::cpu
