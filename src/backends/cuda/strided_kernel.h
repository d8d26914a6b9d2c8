// The kernels that copy and fill layouts which the driver's own calls cannot express.
//
// They are PTX, so that no compiler is needed and any GPU takes them. Each thread moves one unit of 1 to 16
// bytes at a time, and neighbouring threads write neighbouring units.
#pragma once

#include <cstddef>
#include <cstdint>

#include "rtcore/backend.h"

struct Axis {
    uint64_t extent, target_stride, source_stride;
};

// A run adds one axis to a layout, and a fill's pattern another.
constexpr int MOST_AXES = RT_MAX_DIMENSIONS + 2;
constexpr int LONGEST_PATTERN = 256;

// The one parameter of both kernels.
struct alignas(16) StridedArguments {
    uint64_t target, source, units;
    uint32_t unit_bytes, axis_count;
    unsigned char pattern[LONGEST_PATTERN];  // a fill's source
    Axis axes[MOST_AXES];                    // innermost first
};
static_assert(sizeof(StridedArguments) == 1872 && offsetof(StridedArguments, pattern) == 32 &&
                  offsetof(StridedArguments, axes) == 288,
              "the PTX names these figures");

#define RT_STRIDED_KERNEL(name, find_source) \
    ".visible .entry " name "(.param .align 16 .b8 arguments[1872]) {\n" \
    "    .reg .pred %p;\n" \
    "    .reg .b32 %bytes, %axes, %left, %a, %b, %c, %d;\n" \
    "    .reg .b64 %base, %target, %source, %units, %unit, %step, %axis, %rest, %extent, %quotient, %x, %to, %from;\n" \
    "    mov.u64 %base, arguments;\n" \
    "    ld.param.u64 %target, [arguments];\n" \
    find_source \
    "    ld.param.u64 %units, [arguments+16];\n" \
    "    ld.param.u32 %bytes, [arguments+24];\n" \
    "    ld.param.u32 %axes, [arguments+28];\n" \
    "    mov.u32 %a, %ctaid.x; mov.u32 %b, %ntid.x; mov.u32 %c, %tid.x; mov.u32 %d, %nctaid.x;\n" \
    "    cvt.u64.u32 %x, %c;\n" \
    "    mad.wide.u32 %unit, %a, %b, %x;\n" \
    "    mul.wide.u32 %step, %d, %b;\n" \
    "next_unit:\n" \
    "    setp.ge.u64 %p, %unit, %units;\n" \
    "    @%p ret;\n" \
    "    mov.u64 %to, %target; mov.u64 %from, %source; mov.u64 %rest, %unit; mov.u32 %left, %axes;\n" \
    "    add.u64 %axis, %base, 288;\n" \
    "    add.u64 %unit, %unit, %step;\n" \
    "next_axis:\n" \
    "    ld.param.u64 %extent, [%axis];\n" \
    "    or.b64 %x, %rest, %extent;\n" \
    "    setp.gt.u64 %p, %x, 0xFFFFFFFF;\n" \
    "    @%p bra wide;\n" /* a 64-bit division is several times slower */ \
    "    cvt.u32.u64 %a, %rest; cvt.u32.u64 %b, %extent;\n" \
    "    div.u32 %a, %a, %b;\n" \
    "    cvt.u64.u32 %quotient, %a;\n" \
    "    bra divided;\n" \
    "wide:\n" \
    "    div.u64 %quotient, %rest, %extent;\n" \
    "divided:\n" \
    "    mul.lo.u64 %x, %quotient, %extent;\n" \
    "    sub.u64 %rest, %rest, %x;\n" \
    "    ld.param.u64 %x, [%axis+8];\n" \
    "    mad.lo.u64 %to, %rest, %x, %to;\n" \
    "    ld.param.u64 %x, [%axis+16];\n" \
    "    mad.lo.u64 %from, %rest, %x, %from;\n" \
    "    mov.u64 %rest, %quotient;\n" \
    "    add.u64 %axis, %axis, 24;\n" \
    "    sub.u32 %left, %left, 1;\n" \
    "    setp.ne.u32 %p, %left, 0;\n" \
    "    @%p bra next_axis;\n" \
    "    setp.eq.u32 %p, %bytes, 1;\n" \
    "    @%p ld.u8 %a, [%from]; @%p st.u8 [%to], %a;\n" \
    "    setp.eq.u32 %p, %bytes, 2;\n" \
    "    @%p ld.u16 %a, [%from]; @%p st.u16 [%to], %a;\n" \
    "    setp.eq.u32 %p, %bytes, 4;\n" \
    "    @%p ld.u32 %a, [%from]; @%p st.u32 [%to], %a;\n" \
    "    setp.eq.u32 %p, %bytes, 8;\n" \
    "    @%p ld.u64 %x, [%from]; @%p st.u64 [%to], %x;\n" \
    "    setp.eq.u32 %p, %bytes, 16;\n" \
    "    @%p ld.v4.u32 {%a, %b, %c, %d}, [%from]; @%p st.v4.u32 [%to], {%a, %b, %c, %d};\n" \
    "    bra next_unit;\n" \
    "}\n"

// sm_75 is the oldest GPU that CUDA 13 supports.
static const char STRIDED_PTX[] =
    ".version 8.0\n.target sm_75\n.address_size 64\n"
    RT_STRIDED_KERNEL("rtcore_copy_strided", "    ld.param.u64 %source, [arguments+8];\n")
    RT_STRIDED_KERNEL("rtcore_fill_strided", "    cvta.param.u64 %source, %base;\n    add.u64 %source, %source, 32;\n");

#undef RT_STRIDED_KERNEL
