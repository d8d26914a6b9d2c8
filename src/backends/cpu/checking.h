// Whether launches are checked, and how a kernel gets its checked code.
#pragma once

#include "module.h"
#include "rtcore/backend.h"

namespace rtcore::cpu {

// Gives the function its checked code, or warns that it can have none. It is called where a launch is queued.
using Instrument = rt_status (*)(Function& function);

// Null unless what this thread queues is to be checked.
inline thread_local Instrument instrument = nullptr;

}  // namespace rtcore::cpu
