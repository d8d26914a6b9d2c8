// Floating-point intrinsics: the fast functions, arithmetic with a chosen rounding, and conversions.
#pragma once

// The fast forms are as exact as the ordinary ones.
RTCORE_DEFINE float __expf(float x) noexcept { return expf(x); }
RTCORE_DEFINE float __exp10f(float x) noexcept { return exp10f(x); }
RTCORE_DEFINE float __logf(float x) noexcept { return logf(x); }
RTCORE_DEFINE float __log2f(float x) noexcept { return log2f(x); }
RTCORE_DEFINE float __log10f(float x) noexcept { return log10f(x); }
RTCORE_DEFINE float __sinf(float x) noexcept { return sinf(x); }
RTCORE_DEFINE float __cosf(float x) noexcept { return cosf(x); }
RTCORE_DEFINE float __tanf(float x) noexcept { return tanf(x); }
RTCORE_DEFINE float __tanhf(float x) noexcept { return tanhf(x); }
RTCORE_DEFINE float __powf(float x, float y) noexcept { return powf(x, y); }
RTCORE_DEFINE void __sincosf(float x, float* sine, float* cosine) noexcept { sincosf(x, sine, cosine); }
RTCORE_OVERLOAD float __fdividef(float a, float b) { return a / b; }
RTCORE_OVERLOAD float __saturatef(float x) { return x > 0 ? (x < 1 ? x : 1) : 0; }
RTCORE_OVERLOAD float __frsqrt_rn(float x) { return rsqrt(double(x)); }

namespace rtcore_cpu {

// Hides where a value came from, so that it is neither fused with the next operation nor computed earlier.
template <class Value>
RTCORE_INLINE Value opaque(Value value) {
    asm volatile("" : "+m"(value));
    return value;
}

enum class Rounding { rn, rz, ru, rd };

namespace libc {
int set_rounding(int) noexcept asm("fesetround");
}

template <Rounding rounding, class Operation, class... Operands>
RTCORE_INLINE auto rounded(Operation operation, Operands... operands) {
#if defined(__x86_64__)
    constexpr int modes[] = {0, 0xc00, 0x800, 0x400};
#else
    constexpr int modes[] = {0, 0xc00000, 0x400000, 0x800000};
#endif
    if (rounding != Rounding::rn) libc::set_rounding(modes[int(rounding)]);
    auto result = opaque(operation(opaque(operands)...));
    if (rounding != Rounding::rn) libc::set_rounding(modes[0]);
    return result;
}

struct Add {
    template <class Real> Real operator()(Real a, Real b) const { return a + b; }
};
struct Subtract {
    template <class Real> Real operator()(Real a, Real b) const { return a - b; }
};
struct Multiply {
    template <class Real> Real operator()(Real a, Real b) const { return a * b; }
};
struct Divide {
    template <class Real> Real operator()(Real a, Real b) const { return a / b; }
};
struct SquareRoot {
    template <class Real> Real operator()(Real x) const { return sqrt(x); }
};
struct MultiplyAdd {
    template <class Real> Real operator()(Real a, Real b, Real c) const { return fma(a, b, c); }
};
template <class To>
struct Convert {
    template <class From> To operator()(From x) const { return To(x); }
};

// Makes an expression depend on a template's parameter, so that it is compiled only where it is used.
template <class Unused, Rounding rounding>
constexpr Rounding lazily = rounding;

}  // namespace rtcore_cpu

#define RTCORE_ROUNDED(Result, name, mode, parameters, ...)                       \
    template <class Unused = void>                                                \
    RTCORE_INLINE Result name##_##mode parameters {                               \
        using namespace rtcore_cpu;                                               \
        return rounded<lazily<Unused, Rounding::mode>>(__VA_ARGS__);              \
    }

#define RTCORE_ARITHMETIC(mode, prefix, Real)                                              \
    RTCORE_ROUNDED(Real, prefix##add, mode, (Real a, Real b), Add(), a, b)                 \
    RTCORE_ROUNDED(Real, prefix##sub, mode, (Real a, Real b), Subtract(), a, b)            \
    RTCORE_ROUNDED(Real, prefix##mul, mode, (Real a, Real b), Multiply(), a, b)            \
    RTCORE_ROUNDED(Real, prefix##div, mode, (Real a, Real b), Divide(), a, b)              \
    RTCORE_ROUNDED(Real, prefix##rcp, mode, (Real x), Divide(), Real(1), x)                \
    RTCORE_ROUNDED(Real, prefix##sqrt, mode, (Real x), SquareRoot(), x)

#define RTCORE_CONVERSIONS(mode, to_whole, Real, name, Integer)                            \
    RTCORE_ROUNDED(Real, __##name##2##Real, mode, (Integer x), Convert<Real>(), x)         \
    RTCORE_OVERLOAD Integer __##Real##2##name##_##mode(Real x) {                           \
        return rtcore_cpu::saturate<Integer>(to_whole(x));                                 \
    }

#define RTCORE_FOR_REAL(mode, to_whole, prefix, Real)            \
    RTCORE_ARITHMETIC(mode, prefix, Real)                        \
    RTCORE_CONVERSIONS(mode, to_whole, Real, int, int)           \
    RTCORE_CONVERSIONS(mode, to_whole, Real, uint, unsigned)     \
    RTCORE_CONVERSIONS(mode, to_whole, Real, ll, long long)      \
    RTCORE_CONVERSIONS(mode, to_whole, Real, ull, unsigned long long)

#define RTCORE_FOR_MODE(mode, to_whole)                                                            \
    RTCORE_FOR_REAL(mode, to_whole, __f, float)                                                    \
    RTCORE_FOR_REAL(mode, to_whole, __d, double)                                                   \
    RTCORE_ROUNDED(float, __fmaf, mode, (float a, float b, float c), MultiplyAdd(), a, b, c)       \
    RTCORE_ROUNDED(float, __fmaf_ieee, mode, (float a, float b, float c), MultiplyAdd(), a, b, c)  \
    RTCORE_ROUNDED(double, __fma, mode, (double a, double b, double c), MultiplyAdd(), a, b, c)    \
    RTCORE_ROUNDED(float, __double2float, mode, (double x), Convert<float>(), x)

RTCORE_FOR_MODE(rn, rint)
RTCORE_FOR_MODE(rz, trunc)
RTCORE_FOR_MODE(ru, ceil)
RTCORE_FOR_MODE(rd, floor)

#undef RTCORE_FOR_MODE
#undef RTCORE_FOR_REAL
#undef RTCORE_CONVERSIONS
#undef RTCORE_ARITHMETIC
#undef RTCORE_ROUNDED

RTCORE_OVERLOAD int __float_as_int(float x) { return rtcore_cpu::bit_cast<int>(x); }
RTCORE_OVERLOAD unsigned __float_as_uint(float x) { return rtcore_cpu::bit_cast<unsigned>(x); }
RTCORE_OVERLOAD float __int_as_float(int x) { return rtcore_cpu::bit_cast<float>(x); }
RTCORE_OVERLOAD float __uint_as_float(unsigned x) { return rtcore_cpu::bit_cast<float>(x); }
RTCORE_OVERLOAD long long __double_as_longlong(double x) { return rtcore_cpu::bit_cast<long long>(x); }
RTCORE_OVERLOAD double __longlong_as_double(long long x) { return rtcore_cpu::bit_cast<double>(x); }
RTCORE_OVERLOAD int __double2hiint(double x) { return __double_as_longlong(x) >> 32; }
RTCORE_OVERLOAD int __double2loint(double x) { return __double_as_longlong(x); }
RTCORE_OVERLOAD double __hiloint2double(int high, int low) {
    return __longlong_as_double(rtcore_cpu::join(high, low));
}
