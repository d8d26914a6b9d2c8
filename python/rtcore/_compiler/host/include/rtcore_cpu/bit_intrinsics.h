// Integer functions: min and max, bit counts, permutations and wide products.
#pragma once

#define RTCORE_MIN_MAX(Result, First, Second)        \
    RTCORE_OVERLOAD Result min(First a, Second b) {  \
        Result first = a, second = b;                \
        return first < second ? first : second;      \
    }                                                \
    RTCORE_OVERLOAD Result max(First a, Second b) {  \
        Result first = a, second = b;                \
        return first > second ? first : second;      \
    }
#define RTCORE_MIN_MAX_MIXES(Signed)                                  \
    RTCORE_MIN_MAX(Signed, Signed, Signed)                            \
    RTCORE_MIN_MAX(unsigned Signed, unsigned Signed, unsigned Signed) \
    RTCORE_MIN_MAX(unsigned Signed, Signed, unsigned Signed)          \
    RTCORE_MIN_MAX(unsigned Signed, unsigned Signed, Signed)
RTCORE_MIN_MAX_MIXES(int)
RTCORE_MIN_MAX_MIXES(long)
RTCORE_MIN_MAX_MIXES(long long)
#undef RTCORE_MIN_MAX_MIXES
#undef RTCORE_MIN_MAX

RTCORE_OVERLOAD unsigned umin(unsigned a, unsigned b) { return min(a, b); }
RTCORE_OVERLOAD unsigned umax(unsigned a, unsigned b) { return max(a, b); }
RTCORE_OVERLOAD long long llmin(long long a, long long b) { return min(a, b); }
RTCORE_OVERLOAD long long llmax(long long a, long long b) { return max(a, b); }
RTCORE_OVERLOAD unsigned long long ullmin(unsigned long long a, unsigned long long b) { return min(a, b); }
RTCORE_OVERLOAD unsigned long long ullmax(unsigned long long a, unsigned long long b) { return max(a, b); }

extern "C" {
int abs(int) noexcept;
long labs(long) noexcept;
long long llabs(long long) noexcept;
}
RTCORE_OVERLOAD long abs(long x) { return __builtin_labs(x); }
RTCORE_OVERLOAD long long abs(long long x) { return __builtin_llabs(x); }

RTCORE_OVERLOAD int __popc(unsigned x) { return __builtin_popcount(x); }
RTCORE_OVERLOAD int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
RTCORE_OVERLOAD int __clz(int x) { return x ? __builtin_clz(x) : 32; }
RTCORE_OVERLOAD int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
RTCORE_OVERLOAD int __ffs(int x) { return __builtin_ffs(x); }
RTCORE_OVERLOAD int __ffsll(long long x) { return __builtin_ffsll(x); }

RTCORE_OVERLOAD unsigned short __nv_bswap16(unsigned short x) { return __builtin_bswap16(x); }
RTCORE_OVERLOAD unsigned __nv_bswap32(unsigned x) { return __builtin_bswap32(x); }
RTCORE_OVERLOAD unsigned long long __nv_bswap64(unsigned long long x) { return __builtin_bswap64(x); }

RTCORE_OVERLOAD unsigned __brev(unsigned x) {
    x = (x >> 1 & 0x55555555u) | (x & 0x55555555u) << 1;
    x = (x >> 2 & 0x33333333u) | (x & 0x33333333u) << 2;
    x = (x >> 4 & 0x0f0f0f0fu) | (x & 0x0f0f0f0fu) << 4;
    return __builtin_bswap32(x);
}
RTCORE_OVERLOAD unsigned long long __brevll(unsigned long long x) {
    return rtcore_cpu::u64(__brev(x)) << 32 | __brev(x >> 32);
}

// The position of the offset-th set bit, counting from `base` upwards, or downwards if it is negative.
RTCORE_OVERLOAD unsigned __fns(unsigned mask, unsigned base, int offset) {
    if (offset == 0) return base < 32 && mask >> base & 1 ? base : ~0u;
    int direction = offset > 0 ? 1 : -1;
    for (unsigned position = base; position < 32; position += direction)
        if (mask >> position & 1 && (offset -= direction) == 0) return position;
    return ~0u;
}

namespace rtcore_cpu {
RTCORE_INLINE u64 join(u32 high, u32 low) { return u64(high) << 32 | low; }
}  // namespace rtcore_cpu

RTCORE_OVERLOAD unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
    unsigned result = 0;
    for (int i = 0; i < 4; ++i)
        result |= (rtcore_cpu::join(high, low) >> 8 * (selectors >> 4 * i & 7) & 0xff) << 8 * i;
    return result;
}

RTCORE_OVERLOAD unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned shift) {
    return rtcore_cpu::join(high, low) << min(shift, 32u) >> 32;
}
RTCORE_OVERLOAD unsigned __funnelshift_rc(unsigned low, unsigned high, unsigned shift) {
    return rtcore_cpu::join(high, low) >> min(shift, 32u);
}
RTCORE_OVERLOAD unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
    return __funnelshift_lc(low, high, shift % 32);
}
RTCORE_OVERLOAD unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
    return __funnelshift_rc(low, high, shift % 32);
}

RTCORE_OVERLOAD int __mulhi(int a, int b) { return static_cast<long long>(a) * b >> 32; }
RTCORE_OVERLOAD unsigned __umulhi(unsigned a, unsigned b) { return rtcore_cpu::u64(a) * b >> 32; }
RTCORE_OVERLOAD long long __mul64hi(long long a, long long b) { return static_cast<__int128>(a) * b >> 64; }
RTCORE_OVERLOAD unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
    return static_cast<unsigned __int128>(a) * b >> 64;
}
RTCORE_OVERLOAD int __mul24(int a, int b) {
    return unsigned(int(unsigned(a) << 8) >> 8) * unsigned(int(unsigned(b) << 8) >> 8);
}
RTCORE_OVERLOAD unsigned __umul24(unsigned a, unsigned b) { return (a & 0xffffff) * (b & 0xffffff); }

RTCORE_OVERLOAD int __hadd(int a, int b) { return (static_cast<long long>(a) + b) >> 1; }
RTCORE_OVERLOAD int __rhadd(int a, int b) { return (static_cast<long long>(a) + b + 1) >> 1; }
RTCORE_OVERLOAD unsigned __uhadd(unsigned a, unsigned b) { return (rtcore_cpu::u64(a) + b) >> 1; }
RTCORE_OVERLOAD unsigned __urhadd(unsigned a, unsigned b) { return (rtcore_cpu::u64(a) + b + 1) >> 1; }
RTCORE_OVERLOAD unsigned __sad(int a, int b, unsigned sum) { return sum + max(a, b) - min(a, b); }
RTCORE_OVERLOAD unsigned __usad(unsigned a, unsigned b, unsigned sum) { return sum + max(a, b) - min(a, b); }

#define RTCORE_DOT_PRODUCTS(Word, Pair, Bytes)                                                        \
    RTCORE_OVERLOAD Word __dp4a(Bytes a, Bytes b, Word sum) {                                         \
        return unsigned(sum) + (a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w);                       \
    }                                                                                                 \
    RTCORE_OVERLOAD Word __dp2a_lo(Pair a, Bytes b, Word sum) { return unsigned(sum) + (a.x * b.x + a.y * b.y); } \
    RTCORE_OVERLOAD Word __dp2a_hi(Pair a, Bytes b, Word sum) { return unsigned(sum) + (a.x * b.z + a.y * b.w); } \
    RTCORE_OVERLOAD Word __dp4a(Word a, Word b, Word sum) {                                           \
        return __dp4a(rtcore_cpu::bit_cast<Bytes>(a), rtcore_cpu::bit_cast<Bytes>(b), sum);           \
    }                                                                                                 \
    RTCORE_OVERLOAD Word __dp2a_lo(Word a, Word b, Word sum) {                                        \
        return __dp2a_lo(rtcore_cpu::bit_cast<Pair>(a), rtcore_cpu::bit_cast<Bytes>(b), sum);         \
    }                                                                                                 \
    RTCORE_OVERLOAD Word __dp2a_hi(Word a, Word b, Word sum) {                                        \
        return __dp2a_hi(rtcore_cpu::bit_cast<Pair>(a), rtcore_cpu::bit_cast<Bytes>(b), sum);         \
    }
RTCORE_DOT_PRODUCTS(int, short2, char4)
RTCORE_DOT_PRODUCTS(unsigned, ushort2, uchar4)
#undef RTCORE_DOT_PRODUCTS
