// The order of accesses where only whole blocks and whole warps have met. It needs no branch, so it is vectorised.
#pragma once

#include "kernel_abi.h"
#include "shadow.h"

namespace rtcore::cpu {

// The stamps that it is given are those of the first lane of half a warp. After a result of false, each lane is looked at.
class CoarseOrder {
public:
    CoarseOrder(Stamp block_start, Stamp barrier, Stamp warp_met, bool in_shared)
        : start_(in_shared ? 0 : block_start), barrier_(barrier), warp_met_(warp_met), first_write_(in_shared ? block_start : 0) {}

    // Each lane has the next `Cells` cells.
    template <uint32_t Cells>
    __attribute__((always_inline)) bool access(Shadow::Page& page, size_t cell, Stamp stamp, bool writes) const {
        Stamp* const written = &page.writes[cell];
        Stamp doubts = 0;
        if (!writes) {
            Stamp *const oldest = &page.oldest_reads[cell], *const newest = &page.newest_reads[cell];
            for (Stamp index = 0; index < 16 * Cells; ++index) doubts |= may_not_read(written[index], stamp + index / Cells);
            if (doubts & SIGN) return false;
#pragma GCC ivdep
            for (Stamp index = 0; index < 16 * Cells; ++index) note_read(oldest[index], newest[index], stamp + index / Cells);
            return true;
        }
        for (const auto* stamps : {&page.writes, &page.oldest_reads, &page.newest_reads})
            if (!stamps->empty())
                for (Stamp index = 0; index < 16 * Cells; ++index) doubts |= unordered((*stamps)[cell + index], stamp + index / Cells);
        if (doubts & SIGN) return false;
        for (Stamp index = 0; index < 16 * Cells; ++index) written[index] = stamp + index / Cells;
        return true;
    }

    // All lanes read the same cells. Two of them are as good as all, since a write races with one or the other.
    __attribute__((always_inline)) bool read_by_all(Shadow::Page& page, size_t cell, size_t count, Stamp stamp) const {
        for (size_t index = cell; index != cell + count; ++index) {
            if ((may_not_read(page.writes[index], stamp) | may_not_read(page.writes[index], stamp + 1)) & SIGN) return false;
            Stamp &oldest = page.oldest_reads[index], &newest = page.newest_reads[index];
            if (!(unordered(oldest, stamp + 1) & SIGN)) oldest = (unordered(newest, stamp) & SIGN) ? newest : stamp;
            newest = stamp + 1;
        }
        return true;
    }

private:
    // Each truth is a sign bit, since older processors cannot compare vectors of 64-bit numbers.
    static constexpr Stamp SIGN = Stamp{1} << 63;

    Stamp unordered(Stamp earlier, Stamp later) const {
        const Stamp threads = (earlier ^ later) & THREAD_BITS;
        const Stamp in_earlier_block = (earlier - start_) & -earlier;
        return in_earlier_block | ~((earlier - barrier_) | (threads - 1) | ((threads - WARP) & (earlier - warp_met_)));
    }

    Stamp may_not_read(Stamp write, Stamp read) const { return unordered(write, read) | (write - first_write_); }

    void note_read(Stamp& oldest, Stamp& newest, Stamp read) const {
        const Stamp keeps_newest = -((unordered(newest, read) & ~unordered(oldest, read)) >> 63);
        oldest ^= (oldest ^ newest) & keeps_newest;
        newest = read;
    }

    Stamp start_, barrier_, warp_met_;
    Stamp first_write_;  // before it, a write was another block's, and shared memory has no value
};

}  // namespace rtcore::cpu
