// The two 16-bit floating-point formats, in software that any processor can vectorise.
#pragma once

namespace rtcore_cpu {

constexpr u16 canonical_nan = 0x7fff, sign_bit = 0x8000;

struct Binary16 {
    static RTCORE_INLINE float widen(u16 bits) {
        u32 magnitude = u32(bits & ~sign_bit) << 13;
        float subnormal = float(bits & 0x3ff) * 0x1p-24f;
        u32 rebiased = magnitude + (magnitude >= 0x7c00u << 13 ? 224u << 23 : 112u << 23);
        return bit_cast<float>((magnitude < 1u << 23 ? bit_cast<u32>(subnormal) : rebiased) | u32(bits >> 15) << 31);
    }

    static RTCORE_INLINE u16 narrow(float value) {
        u32 bits = bit_cast<u32>(value), magnitude = bits & 0x7fffffff;
        // In the sum with one half, the last place is worth exactly the smallest subnormal.
        u32 subnormal = bit_cast<u32>(bit_cast<float>(magnitude) + 0.5f) - bit_cast<u32>(0.5f);
        u32 normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
        u32 rounded = magnitude < 113u << 23 ? subnormal : min(normal, 0x7c00u);
        return magnitude > 0x7f800000 ? canonical_nan : rounded | (bits >> 16 & sign_bit);
    }
};

struct BrainFloat16 {
    static RTCORE_INLINE float widen(u16 bits) { return bit_cast<float>(u32(bits) << 16); }

    static RTCORE_INLINE u16 narrow(float value) {
        u32 bits = bit_cast<u32>(value);
        return value != value ? canonical_nan : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
};

// Rounding to odd: an inexact result gets its last bit set, so that rounding it again does no harm.
// `excess` has the sign of the exact value less `nearest`.
template <class Bits, class Real>
RTCORE_INLINE Real make_odd(Real nearest, double excess) {
    Bits bits = bit_cast<Bits>(nearest);
    if (!(excess < 0 || excess > 0)) return nearest;
    bool overshot = (excess < 0) != bool(bits >> (8 * sizeof bits - 1));
    return bit_cast<Real>(Bits((bits - overshot) | 1));
}

RTCORE_INLINE float to_odd_float(float value) { return value; }
RTCORE_INLINE float to_odd_float(double value) { return make_odd<u32>(float(value), value - double(float(value))); }

RTCORE_INLINE float odd_sum(double first, double second) {
    double sum = first + second, part = sum - first;
    return to_odd_float(make_odd<u64>(sum, (first - (sum - part)) + (second - part)));
}

template <class Integer>
RTCORE_INLINE float to_odd_float(Integer value) {
    if constexpr (sizeof value < 8)
        return to_odd_float(double(value));
    else
        return odd_sum(double(value >> 32) * 0x1p32, double(u32(value)));
}

template <class Format, Rounding rounding = Rounding::rn, class Number>
RTCORE_INLINE u16 narrow(Number number) {
    float value = to_odd_float(number);
    u16 bits = Format::narrow(value);
    if constexpr (rounding != Rounding::rn) {
        float nearest = fabsf(Format::widen(bits));
        bool outwards = rounding == (value < 0 ? Rounding::rd : Rounding::ru);
        if (outwards && nearest < fabsf(value)) ++bits;
        if (!outwards && nearest > fabsf(value)) --bits;
    }
    return bits;
}

}  // namespace rtcore_cpu
