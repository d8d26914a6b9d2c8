// Stands in for CUDA's header of this name.
#pragma once

#include "cuda_fp16.h"

#define RTCORE_FORMAT rtcore_cpu::BrainFloat16
#define RTCORE_SCALAR __nv_bfloat16
#define RTCORE_PAIR __nv_bfloat162
#define RTCORE_OTHER __half
#define RTCORE_NAME(before, after) before##bfloat16##after
#include "rtcore_cpu/half_family.h"

inline __half::__half(const __nv_bfloat16& other) : __half(__bfloat162float(other)) {}
inline __nv_bfloat16::__nv_bfloat16(const __half& other) : __nv_bfloat16(__half2float(other)) {}

typedef __nv_bfloat16 nv_bfloat16;
typedef __nv_bfloat162 nv_bfloat162;

#define __CUDA_BF16_TYPES_EXIST__
#define CUDART_ZERO_BF16 __ushort_as_bfloat16(0x0000)
#define CUDART_NEG_ZERO_BF16 __ushort_as_bfloat16(0x8000)
#define CUDART_MIN_DENORM_BF16 __ushort_as_bfloat16(0x0001)
#define CUDART_ONE_BF16 __ushort_as_bfloat16(0x3f80)
#define CUDART_MAX_NORMAL_BF16 __ushort_as_bfloat16(0x7f7f)
#define CUDART_INF_BF16 __ushort_as_bfloat16(0x7f80)
#define CUDART_NAN_BF16 __ushort_as_bfloat16(0x7fff)
