// Stands in for CUDA's header of this name.
#pragma once

#include "../cooperative_groups.h"

namespace cooperative_groups {

#define RTCORE_OPERATION(name, result)                                        \
    template <class Value>                                                    \
    struct name {                                                             \
        Value operator()(Value first, Value second) const { return result; }  \
    };
RTCORE_OPERATION(plus, first + second)
RTCORE_OPERATION(less, second < first ? second : first)
RTCORE_OPERATION(greater, first < second ? second : first)
RTCORE_OPERATION(bit_and, first & second)
RTCORE_OPERATION(bit_or, first | second)
RTCORE_OPERATION(bit_xor, first ^ second)
#undef RTCORE_OPERATION

template <class Value, class Operation>
auto reduce(const coalesced_group& group, Value value, Operation operation) {
    auto total = static_cast<decltype(operation(value, value))>(value);
    for (unsigned distance = 16; distance; distance /= 2) {
        if (distance >= group.size()) continue;
        auto other = group.shfl_down(total, distance);
        if (group.thread_rank() + distance < group.size()) total = operation(total, other);
    }
    return group.shfl(total, 0);
}

}  // namespace cooperative_groups
