// What NVRTC knows without an #include, for the host compiler.
// It uses no system header: that keeps compiles short and leaves the user the same free names.
#pragma once

// Each of these relies on the ones before it.
// clang-format off
#include "base.h"
#include "vector_types.h"
#include "thread.h"
#include "block.h"
#include "warp.h"
#include "atomics.h"
#include "bit_intrinsics.h"
#include "maths.h"
#include "math_intrinsics.h"
#include "services.h"
#include "language_support.h"
#include "libcudacxx_support.h"
#include "launch.h"
#include "gpu_arithmetic.h"
// clang-format on
