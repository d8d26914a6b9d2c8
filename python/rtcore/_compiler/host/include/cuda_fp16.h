// Stands in for CUDA's header of this name.
#pragma once

#include "rtcore_cpu/small_float.h"

struct __nv_bfloat16;

#define RTCORE_FORMAT rtcore_cpu::Binary16
#define RTCORE_SCALAR __half
#define RTCORE_PAIR __half2
#define RTCORE_OTHER __nv_bfloat16
#define RTCORE_NAME(before, after) before##half##after
#include "rtcore_cpu/half_family.h"

typedef __half half, nv_half, __nv_half;
typedef __half2 half2, nv_half2, __nv_half2;
typedef __half_raw __nv_half_raw;
typedef __half2_raw __nv_half2_raw;

#define __CUDA_FP16_TYPES_EXIST__
#define CUDART_ZERO_FP16 __ushort_as_half(0x0000)
#define CUDART_NEG_ZERO_FP16 __ushort_as_half(0x8000)
#define CUDART_MIN_DENORM_FP16 __ushort_as_half(0x0001)
#define CUDART_ONE_FP16 __ushort_as_half(0x3c00)
#define CUDART_MAX_NORMAL_FP16 __ushort_as_half(0x7bff)
#define CUDART_INF_FP16 __ushort_as_half(0x7c00)
#define CUDART_NAN_FP16 __ushort_as_half(0x7fff)
