// Runs a range of a launch's blocks on the calling thread.
#pragma once

#include <vector>

#include "fault.h"
#include "module.h"

namespace rtcore::cpu {

// Several threads may run ranges of one launch at once. Blocks are numbered with x fastest.
FaultPtr run_blocks(const Function& function, const Shape& shape, uint64_t first, uint64_t count);

// Runs all the blocks, in order, with the function's checked code.
FaultPtr run_checked(const Function& function, const Shape& shape, const std::vector<rt_region>& regions);

}  // namespace rtcore::cpu
