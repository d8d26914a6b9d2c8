// What the operating system says about this machine.
#pragma once

#include "rtcore/backend.h"

namespace rtcore::cpu {

void describe_machine(rt_device_info& info);
uint64_t total_memory();
uint64_t available_memory();

}  // namespace rtcore::cpu
