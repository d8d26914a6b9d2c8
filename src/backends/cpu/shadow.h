// For each word of memory, the latest write and two reads.
#pragma once

#include <cstdint>
#include <unordered_map>
#include <vector>

namespace rtcore::cpu {

// An access: from the top, its time, flags, site and thread. Zero is none.
using Stamp = uint64_t;
constexpr uint32_t SITE_SHIFT = 10, TIME_SHIFT = 30;
constexpr Stamp THREAD_BITS = (1 << SITE_SHIFT) - 1, SITE_BITS = (1 << 18) - 1;
constexpr Stamp BY_ATOMIC = 1 << 28, BY_SEVERAL = 1 << 29;  // several threads wrote the same value

class Shadow {
public:
    static constexpr uint64_t PAGE = 4096;

    struct Page {
        uint32_t shift = 2;  // a cell has 4 bytes until something smaller is accessed
        std::vector<Stamp> writes, oldest_reads, newest_reads;  // the reads are empty until there is one
    };

    // With cells that are no larger than `size`.
    Page& page_at(uint64_t address, uint64_t size, bool for_reading) {
        Recent& recent = recent_for(address);
        if (recent.number != address / PAGE || !recent.page) recent = {address / PAGE, &pages_[address / PAGE]};
        Page& page = *recent.page;
        if (!is_ready(page, size, for_reading)) prepare(page, size, for_reading);
        return page;
    }

    // The same, or null where that would need memory.
    Page* ready_page_at(uint64_t address, uint64_t size, bool for_reading) {
        Recent& recent = recent_for(address);
        if (recent.number != address / PAGE || !recent.page) {
            const auto found = pages_.find(address / PAGE);
            if (found == pages_.end()) return nullptr;
            recent = {address / PAGE, &found->second};
        }
        return is_ready(*recent.page, size, for_reading) ? recent.page : nullptr;
    }

    uint64_t nbytes() const { return nbytes_; }

    // Keeps only the pages of one range.
    void forget_all_but(uint64_t start, uint64_t nbytes) {
        nbytes_ = 0;
        for (auto each = pages_.begin(); each != pages_.end();)
            each = each->first * PAGE - start < nbytes ? std::next(each) : pages_.erase(each);
        for (Recent& recent : recent_) recent = {};
    }

private:
    static constexpr uint32_t RECENT = 256;
    struct Recent {
        uint64_t number;
        Page* page;
    };

    Recent& recent_for(uint64_t address) { return recent_[address / PAGE % RECENT]; }

    static bool is_ready(const Page& page, uint64_t size, bool for_reading) {
        return !(for_reading ? page.newest_reads : page.writes).empty() && !(size & ((1u << page.shift) - 1));
    }

    void prepare(Page& page, uint64_t size, bool for_reading) {
        const auto grow = [&](std::vector<Stamp>& cells) {
            const size_t before = cells.size(), after = PAGE >> page.shift;
            cells.resize(after);
            nbytes_ += (after - before) * sizeof(Stamp);
            // A cell that is split passes its access on to each part.
            for (size_t index = after; before && before != after && index-- > 0;) cells[index] = cells[index / (after / before)];
        };
        while (size & ((1u << page.shift) - 1)) --page.shift;
        grow(page.writes);
        if (for_reading || !page.newest_reads.empty()) grow(page.oldest_reads), grow(page.newest_reads);
    }

    std::unordered_map<uint64_t, Page> pages_;
    Recent recent_[RECENT] = {};
    uint64_t nbytes_ = 0;
};

}  // namespace rtcore::cpu
