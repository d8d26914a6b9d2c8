// A 16-bit float, its pair type and their functions. It is included once for half and once for bfloat16.
//
// Arithmetic is done in float, which has enough spare digits for the second rounding to be harmless.

#define RTCORE_JOIN_NOW(first, second) first##second
#define RTCORE_JOIN(first, second) RTCORE_JOIN_NOW(first, second)
#define RTCORE_RAW RTCORE_JOIN(RTCORE_SCALAR, _raw)
#define RTCORE_PAIR_RAW RTCORE_JOIN(RTCORE_PAIR, _raw)

struct RTCORE_RAW {
    unsigned short x;
};
struct alignas(4) RTCORE_PAIR_RAW {
    unsigned short x, y;
};

struct RTCORE_SCALAR {
    unsigned short __x;

    RTCORE_SCALAR() = default;
    constexpr RTCORE_SCALAR(const RTCORE_RAW& raw) : __x(raw.x) {}
    explicit RTCORE_SCALAR(const RTCORE_OTHER& other);
    constexpr operator RTCORE_RAW() const { return {__x}; }
    operator RTCORE_RAW() const volatile { return {__x}; }
    RTCORE_SCALAR& operator=(const RTCORE_RAW& raw) { return __x = raw.x, *this; }
    volatile RTCORE_SCALAR& operator=(const RTCORE_RAW& raw) volatile { return __x = raw.x, *this; }

#define RTCORE_FROM(Number) \
    RTCORE_SCALAR(Number number) : __x(rtcore_cpu::narrow<RTCORE_FORMAT>(number)) {}
#define RTCORE_TO(Integer) \
    operator Integer() const { return rtcore_cpu::saturate<Integer>(RTCORE_FORMAT::widen(__x)); }

    RTCORE_FROM(float) RTCORE_FROM(double)
    RTCORE_FROM(short) RTCORE_FROM(int) RTCORE_FROM(long) RTCORE_FROM(long long)
    RTCORE_FROM(unsigned short) RTCORE_FROM(unsigned) RTCORE_FROM(unsigned long) RTCORE_FROM(unsigned long long)

    operator float() const { return RTCORE_FORMAT::widen(__x); }
    constexpr operator bool() const { return __x & 0x7fff; }
    RTCORE_TO(char) RTCORE_TO(signed char) RTCORE_TO(unsigned char)
    RTCORE_TO(short) RTCORE_TO(int) RTCORE_TO(long) RTCORE_TO(long long)
    RTCORE_TO(unsigned short) RTCORE_TO(unsigned) RTCORE_TO(unsigned long) RTCORE_TO(unsigned long long)
};

struct alignas(4) RTCORE_PAIR {
    RTCORE_SCALAR x, y;

    RTCORE_PAIR() = default;
    constexpr RTCORE_PAIR(const RTCORE_SCALAR& low, const RTCORE_SCALAR& high) : x(low), y(high) {}
    constexpr RTCORE_PAIR(const RTCORE_PAIR_RAW& raw) : x(RTCORE_RAW{raw.x}), y(RTCORE_RAW{raw.y}) {}
    constexpr operator RTCORE_PAIR_RAW() const { return {x.__x, y.__x}; }
};

// Conversions.

#define RTCORE_TO_FLOAT(value) RTCORE_FORMAT::widen((value).__x)
#define RTCORE_ROUND(mode, number) RTCORE_RAW{rtcore_cpu::narrow<RTCORE_FORMAT, rtcore_cpu::Rounding::mode>(number)}

#define RTCORE_INTEGER_CONVERSIONS(mode, to_whole, name, Integer)                                    \
    RTCORE_OVERLOAD RTCORE_SCALAR RTCORE_NAME(__##name##2, _##mode)(Integer value) {           \
        return RTCORE_ROUND(mode, value);                                                            \
    }                                                                                                \
    RTCORE_OVERLOAD Integer RTCORE_NAME(__, 2##name##_##mode)(RTCORE_SCALAR value) {           \
        return rtcore_cpu::saturate<Integer>(to_whole(RTCORE_TO_FLOAT(value)));                      \
    }
#define RTCORE_CONVERSIONS(mode, to_whole)                                                           \
    RTCORE_OVERLOAD RTCORE_SCALAR RTCORE_NAME(__float2, _##mode)(float value) {                \
        return RTCORE_ROUND(mode, value);                                                            \
    }                                                                                                \
    RTCORE_INTEGER_CONVERSIONS(mode, to_whole, short, short)                                         \
    RTCORE_INTEGER_CONVERSIONS(mode, to_whole, ushort, unsigned short)                               \
    RTCORE_INTEGER_CONVERSIONS(mode, to_whole, int, int)                                             \
    RTCORE_INTEGER_CONVERSIONS(mode, to_whole, uint, unsigned)                                       \
    RTCORE_INTEGER_CONVERSIONS(mode, to_whole, ll, long long)                                        \
    RTCORE_INTEGER_CONVERSIONS(mode, to_whole, ull, unsigned long long)

RTCORE_CONVERSIONS(rn, rintf)
RTCORE_CONVERSIONS(rz, truncf)
RTCORE_CONVERSIONS(ru, ceilf)
RTCORE_CONVERSIONS(rd, floorf)

#define RTCORE_FUNCTION(Result, name, parameters, ...) \
    RTCORE_OVERLOAD Result name parameters { return __VA_ARGS__; }
#define RTCORE_OF_SCALAR(Result, name, ...) RTCORE_FUNCTION(Result, name, (RTCORE_SCALAR value), __VA_ARGS__)
#define RTCORE_OF_PAIR(Result, name, ...) RTCORE_FUNCTION(Result, name, (RTCORE_PAIR pair), __VA_ARGS__)
#define RTCORE_OF_SCALARS(Result, name, ...) \
    RTCORE_FUNCTION(Result, name, (RTCORE_SCALAR first, RTCORE_SCALAR second), __VA_ARGS__)
#define RTCORE_OF_PAIRS(Result, name, ...) \
    RTCORE_FUNCTION(Result, name, (RTCORE_PAIR first, RTCORE_PAIR second), __VA_ARGS__)

RTCORE_FUNCTION(RTCORE_SCALAR, RTCORE_NAME(__float2, ), (float value), value)
RTCORE_FUNCTION(RTCORE_SCALAR, RTCORE_NAME(__double2, ), (double value), value)
RTCORE_FUNCTION(RTCORE_SCALAR, RTCORE_NAME(__ushort_as_, ), (unsigned short bits), RTCORE_RAW{bits})
RTCORE_FUNCTION(RTCORE_SCALAR, RTCORE_NAME(__short_as_, ), (short bits), RTCORE_RAW{rtcore_cpu::u16(bits)})
RTCORE_OF_SCALAR(unsigned short, RTCORE_NAME(__, _as_ushort), value.__x)
RTCORE_OF_SCALAR(short, RTCORE_NAME(__, _as_short), value.__x)
RTCORE_OF_SCALAR(float, RTCORE_NAME(__, 2float), value)
RTCORE_OF_SCALAR(signed char, RTCORE_NAME(__, 2char_rz), value)
RTCORE_OF_SCALAR(unsigned char, RTCORE_NAME(__, 2uchar_rz), value)

RTCORE_FUNCTION(RTCORE_PAIR, RTCORE_NAME(__float2, 2_rn), (float value), {value, value})
RTCORE_FUNCTION(RTCORE_PAIR, RTCORE_NAME(__floats2, 2_rn), (float low, float high), {low, high})
RTCORE_FUNCTION(RTCORE_PAIR, RTCORE_NAME(__float22, 2_rn), (float2 pair), {pair.x, pair.y})
RTCORE_OF_SCALAR(RTCORE_PAIR, RTCORE_JOIN(RTCORE_NAME(__, 2), RTCORE_NAME(, 2)), {value, value})
RTCORE_OF_SCALARS(RTCORE_PAIR, RTCORE_NAME(make_, 2), {first, second})
RTCORE_OF_SCALARS(RTCORE_PAIR, RTCORE_NAME(__halves2, 2), {first, second})
RTCORE_OF_PAIR(float2, RTCORE_NAME(__, 22float2), {RTCORE_TO_FLOAT(pair.x), RTCORE_TO_FLOAT(pair.y)})
RTCORE_OF_PAIR(float, __low2float, pair.x)
RTCORE_OF_PAIR(float, __high2float, pair.y)
RTCORE_OF_PAIR(RTCORE_SCALAR, RTCORE_NAME(__low2, ), pair.x)
RTCORE_OF_PAIR(RTCORE_SCALAR, RTCORE_NAME(__high2, ), pair.y)
RTCORE_OF_PAIR(RTCORE_PAIR, RTCORE_NAME(__low2, 2), {pair.x, pair.x})
RTCORE_OF_PAIR(RTCORE_PAIR, RTCORE_NAME(__high2, 2), {pair.y, pair.y})
RTCORE_OF_PAIR(RTCORE_PAIR, __lowhigh2highlow, {pair.y, pair.x})
RTCORE_OF_PAIRS(RTCORE_PAIR, RTCORE_NAME(__lows2, 2), {first.x, second.x})
RTCORE_OF_PAIRS(RTCORE_PAIR, RTCORE_NAME(__highs2, 2), {first.y, second.y})

// Arithmetic. In `result`, the operands are the floats __a and __b.

#define RTCORE_UNARY(name, pair_name, result)                        \
    RTCORE_OVERLOAD RTCORE_SCALAR name(RTCORE_SCALAR value) {        \
        float __a = value;                                           \
        return result;                                               \
    }                                                                \
    RTCORE_OF_PAIR(RTCORE_PAIR, pair_name, {name(pair.x), name(pair.y)})
#define RTCORE_OF_FLOATS(Result, name, result)                                  \
    RTCORE_OVERLOAD Result name(RTCORE_SCALAR first, RTCORE_SCALAR second) {    \
        float __a = first, __b = second;                                        \
        return result;                                                          \
    }
#define RTCORE_BINARY(name, pair_name, result)    \
    RTCORE_OF_FLOATS(RTCORE_SCALAR, name, result) \
    RTCORE_OF_PAIRS(RTCORE_PAIR, pair_name, {name(first.x, second.x), name(first.y, second.y)})
#define RTCORE_BINARY_FORMS(name, result)             \
    RTCORE_BINARY(name, name##2, result)              \
    RTCORE_BINARY(name##_rn, name##2_rn, result)      \
    RTCORE_BINARY(name##_sat, name##2_sat, __saturatef(result))
// The product is exact in double, and the sum is rounded only once.
#define RTCORE_FUSED(suffix, result)                                                                         \
    RTCORE_OVERLOAD RTCORE_SCALAR __hfma##suffix(RTCORE_SCALAR first, RTCORE_SCALAR second, RTCORE_SCALAR third) { \
        float __a = rtcore_cpu::odd_sum(double(RTCORE_TO_FLOAT(first)) * RTCORE_TO_FLOAT(second), RTCORE_TO_FLOAT(third)); \
        return result;                                                                                       \
    }                                                                                                        \
    RTCORE_FUNCTION(RTCORE_PAIR, __hfma2##suffix, (RTCORE_PAIR first, RTCORE_PAIR second, RTCORE_PAIR third), \
                    {__hfma##suffix(first.x, second.x, third.x), __hfma##suffix(first.y, second.y, third.y)})
#define RTCORE_MATH(name) RTCORE_UNARY(h##name, h2##name, name##f(__a))

RTCORE_UNARY(__hneg, __hneg2, -__a)
RTCORE_UNARY(__habs, __habs2, fabsf(__a))
RTCORE_UNARY(hrcp, h2rcp, 1 / __a)
RTCORE_UNARY(htanh_approx, h2tanh_approx, tanhf(__a))
RTCORE_MATH(trunc) RTCORE_MATH(ceil) RTCORE_MATH(floor) RTCORE_MATH(rint) RTCORE_MATH(sqrt) RTCORE_MATH(rsqrt)
RTCORE_MATH(log) RTCORE_MATH(log2) RTCORE_MATH(log10) RTCORE_MATH(exp) RTCORE_MATH(exp2) RTCORE_MATH(exp10)
RTCORE_MATH(sin) RTCORE_MATH(cos) RTCORE_MATH(tanh)
RTCORE_BINARY_FORMS(__hadd, __a + __b)
RTCORE_BINARY_FORMS(__hsub, __a - __b)
RTCORE_BINARY_FORMS(__hmul, __a * __b)
RTCORE_BINARY(__hdiv, __h2div, __a / __b)
RTCORE_BINARY(__hmax, __hmax2, fmaxf(__a, __b))
RTCORE_BINARY(__hmin, __hmin2, fminf(__a, __b))
RTCORE_BINARY(__hmax_nan, __hmax2_nan, __builtin_isunordered(__a, __b) ? __a + __b : fmaxf(__a, __b))
RTCORE_BINARY(__hmin_nan, __hmin2_nan, __builtin_isunordered(__a, __b) ? __a + __b : fminf(__a, __b))
RTCORE_FUSED(, __a)
RTCORE_FUSED(_sat, __saturatef(__a))
RTCORE_FUSED(_relu, __a <= 0 ? 0.0f : __a)

RTCORE_FUNCTION(RTCORE_PAIR, __hcmadd, (RTCORE_PAIR first, RTCORE_PAIR second, RTCORE_PAIR third),
                {__hfma(__hneg(first.y), second.y, __hfma(first.x, second.x, third.x)),
                 __hfma(first.y, second.x, __hfma(first.x, second.y, third.y))})

// Comparisons.

#define RTCORE_COMPARISON(name, result)                                                                     \
    RTCORE_OF_FLOATS(bool, __h##name, result)                                                               \
    RTCORE_OF_PAIRS(bool, __hb##name##2, __h##name(first.x, second.x) && __h##name(first.y, second.y))      \
    RTCORE_OF_PAIRS(RTCORE_PAIR, __h##name##2,                                                              \
                    {float(__h##name(first.x, second.x)), float(__h##name(first.y, second.y))})             \
    RTCORE_OF_PAIRS(unsigned, __h##name##2_mask,                                                            \
                    0xffffu * __h##name(first.x, second.x) | 0xffff0000u * __h##name(first.y, second.y))
#define RTCORE_COMPARISONS(name, result) \
    RTCORE_COMPARISON(name, result)      \
    RTCORE_COMPARISON(name##u, __builtin_isunordered(__a, __b) || (result))

RTCORE_COMPARISONS(eq, __a == __b)
RTCORE_COMPARISONS(ne, __a < __b || __a > __b)
RTCORE_COMPARISONS(lt, __a < __b)
RTCORE_COMPARISONS(le, __a <= __b)
RTCORE_COMPARISONS(gt, __a > __b)
RTCORE_COMPARISONS(ge, __a >= __b)
RTCORE_OF_SCALAR(bool, __hisnan, __hneu(value, value))
RTCORE_OF_PAIR(RTCORE_PAIR, __hisnan2, __hneu2(pair, pair))
RTCORE_OF_SCALAR(int, __hisinf, __builtin_isinf(RTCORE_TO_FLOAT(value)) ? (value.__x >> 15 ? -1 : 1) : 0)

// Operators. As templates they give way to the user's own, which older code defines.

#define RTCORE_ARITHMETIC_OPERATOR(Type, symbol, function)                                            \
    RTCORE_FUNCTION(Type, operator symbol, (const Type& first, const Type& second), function(first, second)) \
    RTCORE_FUNCTION(Type&, operator symbol##=, (Type& first, const Type& second), first = function(first, second))
#define RTCORE_STEP_OPERATOR(Type, symbol, function, one)                          \
    RTCORE_FUNCTION(Type&, operator symbol, (Type& value), value = function(value, one)) \
    RTCORE_OVERLOAD Type operator symbol(Type& value, int) {                       \
        Type before = value;                                                       \
        value = function(value, one);                                              \
        return before;                                                             \
    }
#define RTCORE_COMPARISON_OPERATOR(symbol, name)                                                           \
    RTCORE_FUNCTION(bool, operator symbol, (const RTCORE_SCALAR& first, const RTCORE_SCALAR& second),      \
                    __h##name(first, second))                                                              \
    RTCORE_FUNCTION(bool, operator symbol, (const RTCORE_PAIR& first, const RTCORE_PAIR& second),          \
                    __hb##name##2(first, second))
#define RTCORE_OPERATORS(Type, lanes, one)                                \
    RTCORE_ARITHMETIC_OPERATOR(Type, +, __hadd##lanes)                    \
    RTCORE_ARITHMETIC_OPERATOR(Type, -, __hsub##lanes)                    \
    RTCORE_ARITHMETIC_OPERATOR(Type, *, __hmul##lanes)                    \
    RTCORE_ARITHMETIC_OPERATOR(Type, /, __h##lanes##div)                  \
    RTCORE_STEP_OPERATOR(Type, ++, __hadd##lanes, one)                    \
    RTCORE_STEP_OPERATOR(Type, --, __hsub##lanes, one)                    \
    RTCORE_FUNCTION(Type, operator+, (const Type& value), value)          \
    RTCORE_FUNCTION(Type, operator-, (const Type& value), __hneg##lanes(value))

RTCORE_OPERATORS(RTCORE_SCALAR, , RTCORE_SCALAR(1.0f))
RTCORE_OPERATORS(RTCORE_PAIR, 2, RTCORE_PAIR(1.0f, 1.0f))
RTCORE_COMPARISON_OPERATOR(==, eq)
RTCORE_COMPARISON_OPERATOR(!=, neu)
RTCORE_COMPARISON_OPERATOR(<, lt)
RTCORE_COMPARISON_OPERATOR(<=, le)
RTCORE_COMPARISON_OPERATOR(>, gt)
RTCORE_COMPARISON_OPERATOR(>=, ge)

RTCORE_SHUFFLES(RTCORE_SCALAR)
RTCORE_SHUFFLES(RTCORE_PAIR)

#define RTCORE_ATOMIC_ADD(Type, add)                                                       \
    RTCORE_FUNCTION(Type, atomicAdd, (Type* address, Type value),                          \
                    rtcore_cpu::atomic_update(address, [=](Type old) { return add(old, value); }))
RTCORE_ATOMIC_ADD(RTCORE_SCALAR, __hadd)
RTCORE_ATOMIC_ADD(RTCORE_PAIR, __hadd2)

// The other macros are the same for both types, so they may be defined again.
#undef RTCORE_FORMAT
#undef RTCORE_SCALAR
#undef RTCORE_PAIR
#undef RTCORE_OTHER
#undef RTCORE_NAME
