// The kinds of work that streams queue and graphs replay.
#pragma once

#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "module.h"
#include "rtcore/backend.h"
#include "transfers.h"

namespace rtcore::cpu {

struct Fault {
    rt_status status;
    std::string text;
};
using FaultPtr = std::shared_ptr<const Fault>;

struct Launch {
    Function* function;
    rt_cpu_launch shape;
    std::string params;
    std::vector<rt_region> regions;  // empty unless the launch was observed or captured
};

// Either `function` once, or `task` for each index below `count`.
struct Call {
    rt_host_function function;
    rt_task task;
    void* argument;
    uint64_t count;
};

using Work = std::variant<Launch, Copy, StridedCopy, CopyBatch, Fill, StridedFill, Call>;

// One of RT_NODE_*.
int node_kind(const Work& work);

// Returns when the work is done: null, or its fault.
FaultPtr perform(const Work& work, const rt_executor& executor);

}  // namespace rtcore::cpu
