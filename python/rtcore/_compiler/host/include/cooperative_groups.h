// Stands in for CUDA's header of this name: the grid's indices, the block, and groups within one warp.
#pragma once

namespace cooperative_groups {

// Some lanes of one warp, or the whole block if the mask is zero.
class thread_group {
protected:
    unsigned _mask = 0;

public:
    unsigned num_threads() const { return _mask ? __popc(_mask) : blockDim.x * blockDim.y * blockDim.z; }
    unsigned size() const { return num_threads(); }
    unsigned thread_rank() const {
        return _mask ? __popc(_mask & ((1u << rtcore_cpu::lane_id()) - 1)) : rtcore_cpu::thread_rank();
    }
    void sync() const { _mask ? __syncwarp(_mask) : __syncthreads(); }
};

class thread_block : public thread_group {
public:
    static void sync() { __syncthreads(); }
    static unsigned thread_rank() { return rtcore_cpu::thread_rank(); }
    static unsigned num_threads() { return blockDim.x * blockDim.y * blockDim.z; }
    static unsigned size() { return num_threads(); }
    static dim3 group_index() { return blockIdx; }
    static dim3 thread_index() { return threadIdx; }
    static dim3 dim_threads() { return blockDim; }
    static dim3 group_dim() { return blockDim; }
};

// It has no sync(): blocks do not all run at once.
struct grid_group {
    static unsigned long long num_blocks() { return 1ull * gridDim.x * gridDim.y * gridDim.z; }
    static unsigned long long num_threads() { return num_blocks() * thread_block::num_threads(); }
    static unsigned long long size() { return num_threads(); }
    static unsigned long long block_rank() { return blockIdx.x + gridDim.x * (blockIdx.y + 1ull * gridDim.y * blockIdx.z); }
    static unsigned long long thread_rank() {
        return block_rank() * thread_block::num_threads() + thread_block::thread_rank();
    }
    static dim3 block_index() { return blockIdx; }
    static dim3 dim_blocks() { return gridDim; }
    static dim3 group_dim() { return gridDim; }
};

class coalesced_group : public thread_group {
    unsigned _rank_in_parent, _groups_in_parent;

    // Moves the bit of each member's lane to that of its rank.
    unsigned _by_rank(unsigned lanes) const {
        unsigned ranks = 0;
        for (unsigned rest = _mask, rank = 0; rest; ++rank) ranks |= (lanes >> rtcore_cpu::take_lane(rest) & 1) << rank;
        return ranks;
    }

public:
    coalesced_group(unsigned lanes, unsigned rank_in_parent, unsigned groups_in_parent)
        : _rank_in_parent(rank_in_parent), _groups_in_parent(groups_in_parent) {
        _mask = lanes;
    }

    unsigned meta_group_rank() const { return _rank_in_parent; }
    unsigned meta_group_size() const { return _groups_in_parent; }
    void sync() const { __syncwarp(_mask); }

    int any(int predicate) const { return __any_sync(_mask, predicate); }
    int all(int predicate) const { return __all_sync(_mask, predicate); }
    unsigned ballot(int predicate) const { return _by_rank(__ballot_sync(_mask, predicate)); }
    template <class Value>
    unsigned match_any(Value value) const { return _by_rank(__match_any_sync(_mask, value)); }
    template <class Value>
    unsigned match_all(Value value, int& all_equal) const { return _by_rank(__match_all_sync(_mask, value, &all_equal)); }

    template <class Value>
    Value shfl(Value value, unsigned rank) const {
        unsigned lane = __fns(_mask, 0, rank % size() + 1), words[(sizeof value + 3) / 4] = {};
        __builtin_memcpy(words, &value, sizeof value);
        for (unsigned& word : words) word = rtcore_cpu::shuffle(_mask, word, lane);
        __builtin_memcpy(static_cast<void*>(&value), words, sizeof value);
        return value;
    }
    template <class Value>
    Value shfl_up(Value value, unsigned delta) const {
        return shfl(value, thread_rank() - (delta <= thread_rank() ? delta : 0));
    }
    template <class Value>
    Value shfl_down(Value value, unsigned delta) const {
        return shfl(value, thread_rank() + (delta < size() - thread_rank() ? delta : 0));
    }
};

// The calling thread's part of a group that is cut into runs of `size` ranks.
inline coalesced_group _tile_of(unsigned size, unsigned rank, unsigned parent_size) {
    if (size > 32)
        rtcore_cpu::fail(rtcore_cpu::launch_failed, "a tile of %u threads is larger than a warp", size);
    unsigned lanes = (~0u >> (32 - size)) << (rtcore_cpu::lane_id() & -size);
    return {lanes, rank / size, (parent_size + size - 1) / size};
}

template <unsigned Size, class Parent = void>
class thread_block_tile;

template <unsigned Size>
class thread_block_tile<Size, void> : public coalesced_group {
    static_assert(Size <= 32, "the CPU device does not support tiles that are larger than a warp");

public:
    explicit thread_block_tile(const coalesced_group& lanes) : coalesced_group(lanes) {}
    static constexpr unsigned num_threads() { return Size; }
    static constexpr unsigned size() { return Size; }
    static unsigned thread_rank() { return rtcore_cpu::thread_rank() % Size; }
    template <class Value>
    Value shfl_xor(Value value, unsigned bits) const { return shfl(value, thread_rank() ^ bits); }
};

template <unsigned Size, class Parent>
class thread_block_tile : public thread_block_tile<Size, void> {
public:
    using thread_block_tile<Size, void>::thread_block_tile;
};

inline thread_block this_thread_block() { return {}; }
inline grid_group this_grid() { return {}; }
inline coalesced_group coalesced_threads() { return {__activemask(), 0, 1}; }

template <unsigned Size, class Parent>
thread_block_tile<Size, Parent> tiled_partition(const Parent& parent) {
    return thread_block_tile<Size, Parent>(_tile_of(Size, parent.thread_rank(), parent.size()));
}
inline thread_group tiled_partition(const thread_block& parent, unsigned size) {
    return _tile_of(size, parent.thread_rank(), parent.size());
}
inline thread_block_tile<1> this_thread() { return tiled_partition<1>(this_thread_block()); }

template <class Group>
void sync(const Group& group) { group.sync(); }
template <class Group>
auto thread_rank(const Group& group) { return group.thread_rank(); }
template <class Group>
auto group_size(const Group& group) { return group.size(); }

}  // namespace cooperative_groups
