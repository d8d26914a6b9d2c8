// char1 to double4, with CUDA's sizes and alignments, and dim3.
#pragma once

#define RTCORE_VECTOR4(name, Lane, alignment)  \
    struct alignas(alignment) name {           \
        Lane x, y, z, w;                       \
    };                                         \
    RTCORE_OVERLOAD name make_##name(Lane x, Lane y, Lane z, Lane w) { return {x, y, z, w}; }

#define RTCORE_VECTORS(name, Lane)                                                      \
    struct name##1 {                                                                    \
        Lane x;                                                                         \
    };                                                                                  \
    struct alignas(2 * sizeof(Lane)) name##2 {                                          \
        Lane x, y;                                                                      \
    };                                                                                  \
    struct name##3 {                                                                    \
        Lane x, y, z;                                                                   \
    };                                                                                  \
    RTCORE_OVERLOAD name##1 make_##name##1(Lane x) { return {x}; }                      \
    RTCORE_OVERLOAD name##2 make_##name##2(Lane x, Lane y) { return {x, y}; }           \
    RTCORE_OVERLOAD name##3 make_##name##3(Lane x, Lane y, Lane z) { return {x, y, z}; } \
    RTCORE_VECTOR4(name##4, Lane, sizeof(Lane) < 4 ? 4 * sizeof(Lane) : 16)

#define RTCORE_WIDE_VECTORS(name, Lane)   \
    RTCORE_VECTORS(name, Lane)            \
    RTCORE_VECTOR4(name##4_16a, Lane, 16) \
    RTCORE_VECTOR4(name##4_32a, Lane, 32)

RTCORE_VECTORS(char, signed char)
RTCORE_VECTORS(uchar, unsigned char)
RTCORE_VECTORS(short, short)
RTCORE_VECTORS(ushort, unsigned short)
RTCORE_VECTORS(int, int)
RTCORE_VECTORS(uint, unsigned int)
RTCORE_VECTORS(float, float)
RTCORE_WIDE_VECTORS(long, long)
RTCORE_WIDE_VECTORS(ulong, unsigned long)
RTCORE_WIDE_VECTORS(longlong, long long)
RTCORE_WIDE_VECTORS(ulonglong, unsigned long long)
RTCORE_WIDE_VECTORS(double, double)

#undef RTCORE_WIDE_VECTORS
#undef RTCORE_VECTORS
#undef RTCORE_VECTOR4

struct dim3 {
    unsigned int x, y, z;
    constexpr dim3(unsigned int x = 1, unsigned int y = 1, unsigned int z = 1) : x(x), y(y), z(z) {}
    constexpr dim3(uint3 index) : x(index.x), y(index.y), z(index.z) {}
    constexpr operator uint3() const { return {x, y, z}; }
};
