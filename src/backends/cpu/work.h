// The kinds of work that streams queue and graphs replay.
#pragma once

#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "fault.h"
#include "module.h"
#include "rtcore/backend.h"
#include "transfers.h"

namespace rtcore::cpu {

struct Launch {
    Function* function;
    Shape shape;
    std::string params;
    std::vector<rt_region> regions;  // empty unless the launch was observed or captured
    bool checked = false;            // whether it was queued under the checker; a graph's launch decides for its nodes
};

// Either `function` once, or `task` for each index below `count`.
struct Call {
    rt_host_function function;
    rt_task task;
    void* argument;
    uint64_t count;
};

using Work = std::variant<Launch, Copy, StridedCopy, CopyBatch, Fill, StridedFill, Call>;

// The result holds a Launch.
Work make_launch(Function& function, const rt_launch& launch, const rt_launch_options* options);

// One of RT_NODE_*.
int node_kind(const Work& work);

// Returns when the work is done: null, or its fault. `checked` says whether a kernel runs under the checker.
FaultPtr perform(const Work& work, const rt_executor& executor, bool checked);

}  // namespace rtcore::cpu
