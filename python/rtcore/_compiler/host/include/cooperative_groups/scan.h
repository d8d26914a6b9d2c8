// Stands in for CUDA's header of this name.
#pragma once

#include "reduce.h"

namespace cooperative_groups {

template <class Value, class Operation = plus<Value>>
Value inclusive_scan(const coalesced_group& group, Value value, Operation operation = {}) {
    for (unsigned distance = 1; distance < group.size(); distance *= 2) {
        Value other = group.shfl_up(value, distance);
        if (group.thread_rank() >= distance) value = operation(value, other);
    }
    return value;
}

template <class Value, class Operation = plus<Value>>
Value exclusive_scan(const coalesced_group& group, Value value, Operation operation = {}) {
    Value before = group.shfl_up(inclusive_scan(group, value, operation), 1);
    return group.thread_rank() ? before : Value{};
}

}  // namespace cooperative_groups
