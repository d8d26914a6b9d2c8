// CUDA's math library: the C library's functions, their float overloads, and CUDA's additions.
#pragma once

namespace rtcore_cpu {

// Converts as a GPU does: it clamps, and NaN gives zero, or the top bit alone if either type has 64 bits.
template <class Integer, class Real>
constexpr RTCORE_INLINE Integer saturate(Real x) {
    constexpr bool is_signed = Integer(-1) < 0;
    constexpr u64 half_range = 1ull << (8 * sizeof(Integer) - 1);
    constexpr Integer lowest = is_signed ? Integer(half_range) : 0, highest = Integer(~lowest);
    constexpr Real past_highest = Real(half_range) * (is_signed ? 1 : 2);
    if (x != x) return sizeof(Integer) == 8 || sizeof(Real) == 8 ? Integer(half_range) : 0;
    return x <= Real(lowest) ? lowest : x >= past_highest ? highest : Integer(x);
}

template <class Integer, bool IsSigned = (Integer(-1) < 0)>
struct SignOf {
    using type = int;
};
template <class Integer>
struct SignOf<Integer, false> {
    using type = unsigned;
};

// What casts.py puts inside a cast. A GPU clamps to 32 bits or more, then drops the bits that do not fit.
template <class Integer>
struct Saturating {
    using Wide = decltype(Integer() + typename SignOf<Integer>::type());
    Integer value;

    constexpr RTCORE_INLINE explicit Saturating(float x) : value(saturate<Wide>(x)) {}
    constexpr RTCORE_INLINE explicit Saturating(double x) : value(saturate<Wide>(x)) {}
    template <class Other, typename EnableIf<!__is_class(Other), int>::type = 0>
    constexpr RTCORE_INLINE explicit Saturating(Other x) : value((Integer)x) {}
    template <class Object, typename EnableIf<__is_class(Object), int>::type = 0>
    constexpr RTCORE_INLINE explicit Saturating(const Object& x) : value((Integer)const_cast<Object&>(x)) {}
    constexpr RTCORE_INLINE operator Integer() const { return value; }
};

// The C library's are calls, which keep a loop from being vectorised. A NaN loses, and -0 is below +0.
template <class Bits, class Real>
RTCORE_INLINE Real larger(Real a, Real b) {
    Real if_equal = bit_cast<Real>(Bits(bit_cast<Bits>(a) & bit_cast<Bits>(b)));
    return a == b ? if_equal : (a > b) | (b != b) ? a : b;
}
template <class Bits, class Real>
RTCORE_INLINE Real smaller(Real a, Real b) {
    Real if_equal = bit_cast<Real>(Bits(bit_cast<Bits>(a) | bit_cast<Bits>(b)));
    return a == b ? if_equal : (a < b) | (b != b) ? a : b;
}

}  // namespace rtcore_cpu

#define RTCORE_FLOAT_OVERLOAD_2(name)                                                  \
    RTCORE_OVERLOAD float name(float a, float b) { return name##f(a, b); }             \
    RTCORE_OVERLOAD double name(float a, double b) { return name(double(a), b); }      \
    RTCORE_OVERLOAD double name(double a, float b) { return name(a, double(b)); }

// From the C library: the double form, the f form, and a float overload.
#define RTCORE_LIBRARY(name, Result, FloatResult, parameters, float_parameters, arguments) \
    extern "C" Result name parameters noexcept;                                            \
    extern "C" FloatResult name##f float_parameters noexcept;                              \
    RTCORE_OVERLOAD FloatResult name float_parameters { return name##f arguments; }
#define RTCORE_UNARY(name) RTCORE_LIBRARY(name, double, float, (double), (float x), (x))
#define RTCORE_WITH(name, Extra) RTCORE_LIBRARY(name, double, float, (double, Extra), (float x, Extra y), (x, y))
#define RTCORE_BINARY(name)                             \
    extern "C" double name(double, double) noexcept;    \
    extern "C" float name##f(float, float) noexcept;    \
    RTCORE_FLOAT_OVERLOAD_2(name)

RTCORE_UNARY(sqrt) RTCORE_UNARY(cbrt) RTCORE_UNARY(fabs) RTCORE_UNARY(logb)
RTCORE_UNARY(exp) RTCORE_UNARY(exp2) RTCORE_UNARY(exp10) RTCORE_UNARY(expm1)
RTCORE_UNARY(log) RTCORE_UNARY(log2) RTCORE_UNARY(log10) RTCORE_UNARY(log1p)
RTCORE_UNARY(sin) RTCORE_UNARY(cos) RTCORE_UNARY(tan) RTCORE_UNARY(asin) RTCORE_UNARY(acos) RTCORE_UNARY(atan)
RTCORE_UNARY(sinh) RTCORE_UNARY(cosh) RTCORE_UNARY(tanh)
RTCORE_UNARY(asinh) RTCORE_UNARY(acosh) RTCORE_UNARY(atanh)
RTCORE_UNARY(erf) RTCORE_UNARY(erfc) RTCORE_UNARY(tgamma) RTCORE_UNARY(lgamma)
RTCORE_UNARY(j0) RTCORE_UNARY(j1) RTCORE_UNARY(y0) RTCORE_UNARY(y1)
RTCORE_UNARY(floor) RTCORE_UNARY(ceil) RTCORE_UNARY(trunc) RTCORE_UNARY(round)
RTCORE_UNARY(rint) RTCORE_UNARY(nearbyint)
RTCORE_BINARY(pow) RTCORE_BINARY(atan2) RTCORE_BINARY(hypot) RTCORE_BINARY(fmod) RTCORE_BINARY(remainder)
RTCORE_BINARY(fdim) RTCORE_BINARY(copysign) RTCORE_BINARY(nextafter)
RTCORE_WITH(ldexp, int) RTCORE_WITH(scalbn, int) RTCORE_WITH(scalbln, long) RTCORE_WITH(frexp, int*)
RTCORE_LIBRARY(ilogb, int, int, (double), (float x), (x))
RTCORE_LIBRARY(jn, double, float, (int, double), (int order, float x), (order, x))
RTCORE_LIBRARY(yn, double, float, (int, double), (int order, float x), (order, x))
RTCORE_LIBRARY(modf, double, float, (double, double*), (float x, float* whole), (x, whole))
RTCORE_LIBRARY(fma, double, float, (double, double, double), (float a, float b, float c), (a, b, c))
RTCORE_LIBRARY(remquo, double, float, (double, double, int*), (float a, float b, int* quotient), (a, b, quotient))
RTCORE_LIBRARY(sincos, void, void, (double, double*, double*), (float x, float* sine, float* cosine),
               (x, sine, cosine))
extern "C" double nan(const char*) noexcept;
extern "C" float nanf(const char*) noexcept;

// Defined here, with C linkage in case the C library's headers declare the same name later.
#define RTCORE_DEFINE extern "C" RTCORE_INLINE

RTCORE_DEFINE float fmaxf(float a, float b) noexcept { return rtcore_cpu::larger<unsigned>(a, b); }
RTCORE_DEFINE float fminf(float a, float b) noexcept { return rtcore_cpu::smaller<unsigned>(a, b); }
RTCORE_DEFINE double fmax(double a, double b) noexcept { return rtcore_cpu::larger<rtcore_cpu::u64>(a, b); }
RTCORE_DEFINE double fmin(double a, double b) noexcept { return rtcore_cpu::smaller<rtcore_cpu::u64>(a, b); }
RTCORE_FLOAT_OVERLOAD_2(fmax)
RTCORE_FLOAT_OVERLOAD_2(fmin)

#define RTCORE_MIN_MAX(Result, First, Second)                               \
    RTCORE_OVERLOAD Result min(First a, Second b) { return fmin(a, b); }    \
    RTCORE_OVERLOAD Result max(First a, Second b) { return fmax(a, b); }
RTCORE_MIN_MAX(float, float, float)
RTCORE_MIN_MAX(double, double, double)
RTCORE_MIN_MAX(double, float, double)
RTCORE_MIN_MAX(double, double, float)

RTCORE_OVERLOAD float pow(float x, int power) { return powf(x, float(power)); }
RTCORE_OVERLOAD double pow(double x, int power) { return pow(x, double(power)); }

#define RTCORE_CLASSIFY(Real)                                                 \
    RTCORE_OVERLOAD Real abs(Real x) { return fabs(x); }                      \
    RTCORE_OVERLOAD bool isnan(Real x) { return __builtin_isnan(x); }         \
    RTCORE_OVERLOAD bool isinf(Real x) { return __builtin_isinf(x); }         \
    RTCORE_OVERLOAD bool isfinite(Real x) { return __builtin_isfinite(x); }   \
    RTCORE_OVERLOAD bool signbit(Real x) { return __builtin_signbit(x); }
RTCORE_CLASSIFY(float)
RTCORE_CLASSIFY(double)

#define RTCORE_OLD_CLASSIFY(f, Real)                                \
    RTCORE_OVERLOAD int __isnan##f(Real x) { return isnan(x); }     \
    RTCORE_OVERLOAD int __isinf##f(Real x) { return isinf(x); }     \
    RTCORE_OVERLOAD int __finite##f(Real x) { return isfinite(x); } \
    RTCORE_OVERLOAD int __signbit##f(Real x) { return signbit(x); }
RTCORE_OLD_CLASSIFY(f, float)
RTCORE_OLD_CLASSIFY(, double)

#define RTCORE_TO_INTEGER(name, Integer, rounding)                                                          \
    RTCORE_DEFINE Integer name(double x) noexcept { return rtcore_cpu::saturate<Integer>(rounding(x)); }    \
    RTCORE_DEFINE Integer name##f(float x) noexcept { return rtcore_cpu::saturate<Integer>(rounding(x)); }  \
    RTCORE_OVERLOAD Integer name(float x) { return name##f(x); }
RTCORE_TO_INTEGER(lrint, long, rint)
RTCORE_TO_INTEGER(llrint, long long, rint)
RTCORE_TO_INTEGER(lround, long, round)
RTCORE_TO_INTEGER(llround, long long, round)

#include "special_functions.h"

// The float forms of these are computed in double.
#define RTCORE_ADDITION(name, result)                                          \
    RTCORE_DEFINE double name(double x) noexcept { return result; }            \
    RTCORE_DEFINE float name##f(float x) noexcept { return name(double(x)); }  \
    RTCORE_OVERLOAD float name(float x) { return name##f(x); }
RTCORE_ADDITION(rcbrt, 1 / cbrt(x))
RTCORE_ADDITION(sinpi, rtcore_cpu::sin_pi(x))
RTCORE_ADDITION(cospi, rtcore_cpu::cos_pi(x))
RTCORE_ADDITION(erfcx, rtcore_cpu::scaled_erfc(x))
RTCORE_ADDITION(erfinv, rtcore_cpu::inverse_erf(x))
RTCORE_ADDITION(erfcinv, rtcore_cpu::inverse_erfc(x))
RTCORE_ADDITION(normcdf, erfc(-x / sqrt(2.0)) / 2)
RTCORE_ADDITION(normcdfinv, -sqrt(2.0) * rtcore_cpu::inverse_erfc(2 * x))
RTCORE_ADDITION(cyl_bessel_i0, rtcore_cpu::modified_bessel(0, x))
RTCORE_ADDITION(cyl_bessel_i1, rtcore_cpu::modified_bessel(1, x))

RTCORE_DEFINE double rsqrt(double x) noexcept { return 1 / sqrt(x); }
RTCORE_DEFINE float rsqrtf(float x) noexcept { return 1 / sqrtf(x); }
RTCORE_OVERLOAD float rsqrt(float x) { return rsqrtf(x); }
RTCORE_OVERLOAD float fdividef(float a, float b) { return a / b; }
RTCORE_OVERLOAD double fdivide(double a, double b) { return a / b; }

#define RTCORE_NORMS(f, Real)                                                                              \
    RTCORE_OVERLOAD Real norm3d##f(Real a, Real b, Real c) { return hypot(hypot(double(a), b), c); }       \
    RTCORE_OVERLOAD Real norm4d##f(Real a, Real b, Real c, Real d) {                                       \
        return hypot(hypot(double(a), b), hypot(double(c), d));                                            \
    }                                                                                                      \
    RTCORE_OVERLOAD Real norm##f(int count, const Real* values) {                                          \
        double length = 0;                                                                                 \
        for (int i = 0; i < count; ++i) length = hypot(length, values[i]);                                 \
        return length;                                                                                     \
    }                                                                                                      \
    RTCORE_OVERLOAD Real rhypot##f(Real a, Real b) { return 1 / hypot(double(a), b); }                     \
    RTCORE_OVERLOAD Real rnorm3d##f(Real a, Real b, Real c) { return 1 / norm3d##f(a, b, c); }             \
    RTCORE_OVERLOAD Real rnorm4d##f(Real a, Real b, Real c, Real d) { return 1 / norm4d##f(a, b, c, d); }  \
    RTCORE_OVERLOAD Real rnorm##f(int count, const Real* values) { return 1 / norm##f(count, values); }    \
    RTCORE_OVERLOAD void sincospi##f(Real x, Real* sine, Real* cosine) { *sine = sinpi(x), *cosine = cospi(x); }
RTCORE_NORMS(, double)
RTCORE_NORMS(f, float)
RTCORE_OVERLOAD void sincospi(float x, float* sine, float* cosine) { sincospif(x, sine, cosine); }

#undef RTCORE_NORMS
#undef RTCORE_ADDITION
#undef RTCORE_TO_INTEGER
#undef RTCORE_OLD_CLASSIFY
#undef RTCORE_CLASSIFY
#undef RTCORE_MIN_MAX
#undef RTCORE_BINARY
#undef RTCORE_WITH
#undef RTCORE_UNARY
#undef RTCORE_LIBRARY
#undef RTCORE_FLOAT_OVERLOAD_2
