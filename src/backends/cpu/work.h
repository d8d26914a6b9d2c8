// The four kinds of work that streams queue and graphs replay.
#pragma once

#include <memory>
#include <string>
#include <variant>

#include "module.h"
#include "rtcore/backend.h"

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
};

struct Copy {
    void* target;
    const void* source;
    uint64_t nbytes;
};

struct Fill {
    char* target;
    std::string pattern;
    uint64_t count;
};

// Either `function` once, or `task` for each index below `count`.
struct Call {
    rt_host_function function;
    rt_task task;
    void* argument;
    uint64_t count;
};

// In the order of RT_NODE_*.
using Work = std::variant<Launch, Copy, Fill, Call>;

// Returns when the work is done: null, or its fault.
FaultPtr perform(const Work& work, const rt_executor& executor);

}  // namespace rtcore::cpu
