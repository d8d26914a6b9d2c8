// What the backend does for generated code: atomics, exact rounding, matrix products, printing and the like.
#pragma once

#include <functional>

#include "kernel_abi.h"

namespace rtcore::cpu {

class Checker;

struct RunContext : Context {
    Checker* checker;
    uint32_t local_end;  // of the variables in the current thread's stack
};

extern const Service SERVICES[];

// Is shown what is about to be read, and may throw. A string ends at its zero, or after `nbytes`.
using ReadCheck = std::function<void(const char* start, size_t nbytes, bool is_string)>;

// CUDA's vprintf. It gives the number of arguments.
int print(const char* pattern, const char* arguments, const ReadCheck& check);

}  // namespace rtcore::cpu
