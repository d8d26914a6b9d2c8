#pragma once

#include "rtcore/backend.h"

namespace rtcore::cpu {

const rt_backend* backend_table();

}  // namespace rtcore::cpu
