// Ranges of a chunk of memory, and free lists that find, split and merge them in constant time.
#pragma once

#include <algorithm>
#include <cstdint>

namespace rtcore {

class Bins;

struct Block {
    uint64_t start, size;  // sizes are 16 or more
    void* chunk;
    Block *before = nullptr, *after = nullptr;   // its neighbours in the chunk
    Bins* bins = nullptr;                        // null while in use
    Block *previous = nullptr, *next = nullptr;  // in its bin
    uint64_t count = 0;                          // how far a stream must get before it is idle
    void* occupant = nullptr;

    uint64_t padding(uint64_t alignment) const { return -start & (alignment - 1); }
    bool fits(uint64_t wanted, uint64_t alignment) const { return padding(alignment) + wanted <= size; }
    bool is_whole_chunk() const { return !before && !after; }

    // The lower block always survives a split or a merge, so a chunk's first block lasts.
    Block* split(uint64_t offset) {
        Block* rest = new Block{start + offset, size - offset, chunk, this, after};
        rest->count = count;
        if (after) after->before = rest;
        after = rest;
        size = offset;
        return rest;
    }

    void merge_next() {
        Block* merged = after;
        size += merged->size;
        count = std::max(count, merged->count);
        if ((after = merged->after)) after->before = this;
        delete merged;
    }
};

inline Block* new_chunk_block(uint64_t start, uint64_t size, void* chunk) { return new Block{start, size, chunk}; }

// Free blocks by size: 16 bins to each power of two, with a bit for each bin that has any.
class Bins {
public:
    uint64_t bytes = 0;

    // Frees a block, and returns it merged with its neighbours in these bins.
    Block* put(Block* block, uint64_t count) {
        block->count = count;
        block->occupant = nullptr;
        if (block->after && block->after->bins == this) {
            remove(block->after);
            block->merge_next();
        }
        if (block->before && block->before->bins == this) {
            block = block->before;
            remove(block);
            block->merge_next();
        }
        add(block);
        return block;
    }

    void remove(Block* block) {
        const unsigned bin = bin_of(block->size);
        if (block->next) block->next->previous = block->previous;
        (block->previous ? block->previous->next : heads_[bin]) = block->next;
        if (!heads_[bin] && !(filled_[bin / 64] &= ~bit(bin % 64))) filled_words_ &= ~bit(bin / 64);
        block->bins = nullptr;
        bytes -= block->size;
    }

    // A close fit. It may miss one that only `search` would find.
    Block* find(uint64_t size, uint64_t alignment) const {
        const unsigned bin = bin_of(size);
        Block* block = from_bin(bin);
        for (int tries = 0; block && tries < 8; ++tries, block = following(block))
            if (block->fits(size, alignment)) return block;
        if (!block) return nullptr;
        block = from_bin(bin + 1);
        return !block || block->fits(size, alignment) ? block : from_bin(bin_of(size + alignment) + 1);
    }

    Block* search(uint64_t size, uint64_t alignment) const {
        Block* block = from_bin(bin_of(size));
        while (block && !block->fits(size, alignment)) block = following(block);
        return block;
    }

    // Takes the lowest aligned part of a free block that fits, and leaves the rest free.
    Block* carve(Block* block, uint64_t size, uint64_t alignment) {
        remove(block);
        if (const uint64_t padding = block->padding(alignment)) {
            block = block->split(padding);
            add(block->before);
        }
        if (block->size > size) add(block->split(size));
        return block;
    }

    Block* first() const { return from_bin(0); }
    Block* following(const Block* block) const { return block->next ? block->next : from_bin(bin_of(block->size) + 1); }

    // One from the highest bin.
    Block* large() const {
        if (!filled_words_) return nullptr;
        const unsigned word = 63 - __builtin_clzll(filled_words_);
        return heads_[word * 64 + 63 - __builtin_clzll(filled_[word])];
    }

    // Moves the blocks whose count is at most `reached` to other bins.
    void move_to(Bins& other, uint64_t reached, uint64_t count) {
        for (Block* block = first(); block;) {
            Block* next = following(block);
            if (block->count <= reached) {
                remove(block);
                other.put(block, count);
            }
            block = next;
        }
    }

    // Makes a block that fits out of one here and the `idle` ones round it, looking at up to `tries`.
    Block* widen(Bins& idle, uint64_t size, uint64_t alignment, uint64_t tries) {
        const auto joins = [&](const Block* block) { return block && (block->bins == this || block->bins == &idle); };
        for (Block* block = first(); block && tries--; block = following(block)) {
            if (joins(block->before) && joins(block->before->before)) continue;  // its run starts further down
            Block* low = joins(block->before) ? block->before : block;
            const uint64_t needed = low->padding(alignment) + size;
            uint64_t run = 0;
            for (const Block* part = low; joins(part) && run < needed; part = part->after) run += part->size;
            if (run < needed) continue;
            low->bins->remove(low);
            while (low->size < needed) {
                Block* part = low->after;
                if (part->bins == &idle && low->size + part->size > needed) idle.carve(part, needed - low->size, 1);
                else part->bins->remove(part);
                low->merge_next();
            }
            return put(low, low->count);
        }
        return nullptr;
    }

private:
    static constexpr unsigned BIN_COUNT = 64 * 16;
    static constexpr uint64_t bit(unsigned index) { return uint64_t(1) << index; }

    static unsigned bin_of(uint64_t size) {
        const unsigned power = 63 - __builtin_clzll(size);
        return power * 16 + ((size >> (power - 4)) & 15);
    }

    Block* from_bin(unsigned bin) const {
        if (bin >= BIN_COUNT) return nullptr;
        if (const uint64_t here = filled_[bin / 64] >> (bin % 64)) return heads_[bin + __builtin_ctzll(here)];
        const uint64_t higher = filled_words_ & (~uint64_t(1) << (bin / 64));
        if (!higher) return nullptr;
        const unsigned word = __builtin_ctzll(higher);
        return heads_[word * 64 + __builtin_ctzll(filled_[word])];
    }

    void add(Block* block) {
        const unsigned bin = bin_of(block->size);
        block->bins = this;
        block->previous = nullptr;
        if ((block->next = heads_[bin])) block->next->previous = block;
        heads_[bin] = block;
        filled_[bin / 64] |= bit(bin % 64);
        filled_words_ |= bit(bin / 64);
        bytes += block->size;
    }

    uint64_t filled_words_ = 0;
    uint64_t filled_[BIN_COUNT / 64] = {};
    Block* heads_[BIN_COUNT] = {};
};

}  // namespace rtcore
