// What the backend does for generated code: atomics, exact rounding, matrix products, printing and the like.
#pragma once

#include "kernel_abi.h"

namespace rtcore::cpu {

class Checker;

struct RunContext : Context {
    Checker* checker;
    uint32_t local_end;  // of the variables in the current thread's stack
};

extern const Service SERVICES[];

// CUDA's vprintf. It gives the number of arguments.
int print(const char* pattern, const char* arguments);

}  // namespace rtcore::cpu
