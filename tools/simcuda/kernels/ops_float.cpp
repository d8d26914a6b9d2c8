// Floating-point arithmetic. The approximate instructions give the host's more accurate results.
#include <cfenv>
#include <cmath>

#include "floats.h"

namespace simcuda::kernels {
namespace {

u64 sign_bit(Type type) { return u64{1} << (type.bits - 1); }

void run_with_rounding(Warp& warp, const Instruction& instruction) {
    constexpr int modes[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
    std::fesetround(modes[instruction.detail]);
    instruction.inner(warp, instruction);
    std::fesetround(FE_TONEAREST);
}

// The type in which `type` is computed.
Type working(Type type) { return type.bits == 16 ? f64 : type; }

// Applies `handler` to `arity` operands, with the modifiers that all arithmetic has in common.
void arithmetic(Decoder& d, Type type, int arity, Handler handler) {
    if (!type.is_float() || type.bits < 16) d.unsupported();
    const bool small = type.bits == 16;
    const Rounding rounding = take_rounding(d);
    if (small && rounding != Rounding::nearest) d.unsupported();
    const bool flush = d.take("ftz"), to_unit = d.take("sat"), to_positive = d.take("relu");
    Slot results[2] = {};
    for (int index = 0; index <= type.packed; ++index) {
        Slot in[3] = {};
        for (int i = 0; i < arity; ++i) {
            in[i] = element(d, type, d.source(i + 1, type), index);
            if (flush) in[i] = flush_subnormal(d, type, in[i]);
            if (small) in[i] = widen(d, type, in[i]);
        }
        Slot result = compute_rounded(d, rounding, handler, {in[0], in[1], in[2]});
        result = clamp_result(d, working(type), result, to_unit, to_positive);
        if (small) result = narrow(d, type, result);
        results[index] = flush ? flush_subnormal(d, type, result) : result;
    }
    if (type.packed) results[0] = d.compute(join_fields(), {results[0], results[1], d.literal(16)});
    d.finish(d.destination(), results[0]);
}

template <class Operation>
void unary(Decoder& d, Operation operation) {
    [[maybe_unused]] static const Operation kept = operation;
    const Type type = d.take_type();
    d.take("approx");
    arithmetic(d, type, 1, for_float(working(type), [](auto tag) {
        using T = decltype(tag);
        return lanewise([](T a) -> T { return kept(a); });
    }));
}

template <class Operation>
void binary(Decoder& d, Type type, Operation operation) {
    [[maybe_unused]] static const Operation kept = operation;
    arithmetic(d, type, 2, for_float(working(type), [](auto tag) {
        using T = decltype(tag);
        return lanewise([](T a, T b) -> T { return kept(a, b); });
    }));
}

// For 16-bit operands, whose product is exact. An inexact sum is made odd, so that rounding it again
// gives the same as rounding once.
double fma_to_odd(double a, double b, double c) {
    const double product = a * b, sum = product + c;
    const double from_c = sum - product;
    const double error = (product - (sum - from_c)) + (c - from_c);
    if (!std::isfinite(sum) || error == 0 || (bit_cast<u64>(sum) & 1)) return sum;
    return std::nextafter(sum, error > 0 ? INFINITY : -INFINITY);
}

// Changes sign bits only.
void change_sign(Decoder& d, Type type, Handler handler, u64 mask) {
    const bool flush = d.take("ftz");
    Slot results[2] = {};
    for (int index = 0; index <= type.packed; ++index) {
        Slot value = element(d, type, d.source(1, type), index);
        if (flush) value = flush_subnormal(d, type, value);
        results[index] = d.compute(handler, {value, d.literal(mask)});
    }
    if (type.packed) results[0] = d.compute(join_fields(), {results[0], results[1], d.literal(16)});
    d.finish(d.destination(), results[0]);
}

template <bool greatest, bool keep_nan, class T>
T extreme(T a, T b) {
    if (a != a) return keep_nan ? a : b;
    if (b != b) return keep_nan ? b : a;
    if (a == b) return std::signbit(a) == greatest ? b : a;
    return (a > b) == greatest ? a : b;
}

template <bool greatest>
void extreme_rule(Decoder& d, Type type) {
    if (d.take("NaN")) return binary(d, type, [](auto a, auto b) { return extreme<greatest, true>(a, b); });
    binary(d, type, [](auto a, auto b) { return extreme<greatest, false>(a, b); });
}

// On doubles, .approx.ftz reads and writes only the upper word; the math library refines the result.
template <class Operation>
void reciprocal(Decoder& d, Operation operation) {
    [[maybe_unused]] static const Operation kept = operation;
    if (!d.has("f64") || !d.has("approx") || !d.has("ftz")) return unary(d, operation);
    d.take("approx");
    arithmetic(d, d.take_type(), 1, lanewise([](u64 a) {
        constexpr u64 upper_word = ~u64{0} << 32;
        const double value = bit_cast<double>(a);
        return bit_cast<u64>(kept(value == value ? bit_cast<double>(a & upper_word) : value)) & upper_word;
    }));
}

// With .2pi the angle is in turns.
template <bool cosine>
void sine(Decoder& d) {
    if (!d.take("2pi")) return unary(d, [](auto a) { return cosine ? std::cos(a) : std::sin(a); });
    unary(d, [](double turns) {
        const double angle = 2 * M_PI * std::remainder(turns, 1.0);
        return cosine ? std::cos(angle) : std::sin(angle);
    });
}

void copy_sign(Decoder& d) {
    const Type type = d.take_type();
    d.emit(lanewise([](u64 sign, u64 magnitude, u64 mask) { return (sign & mask) | (magnitude & ~mask); }),
           d.destination(), {d.source(1, type), d.source(2, type), d.literal(sign_bit(type))});
}

void test_property(Decoder& d) {
    const Type type = d.take_type();
    const int property = d.require_one_of({"finite", "infinite", "number", "notanumber", "normal", "subnormal"});
    d.emit(for_float(type, [](auto tag) {
        return lanewise([](decltype(tag) a, u32 property) {
            const int kind = std::fpclassify(a);
            const bool answers[] = {kind != FP_INFINITE && kind != FP_NAN, kind == FP_INFINITE,
                                    kind != FP_NAN,                        kind == FP_NAN,
                                    kind == FP_NORMAL || kind == FP_ZERO,  kind == FP_SUBNORMAL};
            return answers[property];
        });
    }), d.destination(), {d.source(1, type), d.literal(property)});
}

}  // namespace

Rounding take_rounding(Decoder& d) {
    const int position = d.take_one_of({"rn", "rz", "rm", "rp"});
    return position < 0 ? Rounding::nearest : static_cast<Rounding>(position);
}

Slot compute_rounded(Decoder& d, Rounding rounding, Handler handler, std::initializer_list<Slot> in) {
    Instruction& instruction = d.emit(handler, d.temporary(), in);
    if (rounding != Rounding::nearest) {
        instruction.inner = handler;
        instruction.run = run_with_rounding;
        instruction.detail = static_cast<u32>(rounding);
    }
    return instruction.out[0];
}

Slot flush_subnormal(Decoder& d, Type type, Slot value) {
    const int exponent_bits = type.bits == 64 ? 11 : type.is(Type::ieee, 16) ? 5 : 8;
    const u64 exponent = sign_bit(type) - (sign_bit(type) >> exponent_bits);
    return d.compute(lanewise([](u64 a, u64 exponent, u64 sign) { return a & exponent ? a : a & sign; }),
                     {value, d.literal(exponent), d.literal(sign_bit(type))});
}

Slot element(Decoder& d, Type type, Slot value, int index) {
    return index == 0 ? value : d.compute(field_of(), {value, d.literal(type.bits)});
}

Slot clamp_result(Decoder& d, Type type, Slot value, bool to_unit, bool to_positive) {
    if (!to_unit && !to_positive) return value;
    return d.compute(for_float(type, [&](auto tag) {
        using T = decltype(tag);
        return to_unit ? lanewise([](T a) -> T { return a > 1 ? 1 : a > 0 ? a : 0; })
                       : lanewise([](T a) -> T { return a <= 0 ? 0 : a; });
    }), {value});
}

void float_add(Decoder& d, Type type) { binary(d, type, [](auto a, auto b) { return a + b; }); }
void float_subtract(Decoder& d, Type type) { binary(d, type, [](auto a, auto b) { return a - b; }); }
void float_multiply(Decoder& d, Type type) { binary(d, type, [](auto a, auto b) { return a * b; }); }

void float_multiply_add(Decoder& d, Type type) {
    Handler handler = for_float(type, [](auto tag) {
        using T = decltype(tag);
        return lanewise([](T a, T b, T c) { return std::fma(a, b, c); });
    });
    if (type.bits == 16) handler = lanewise([](double a, double b, double c) { return fma_to_odd(a, b, c); });
    arithmetic(d, type, 3, handler);
}

void float_divide(Decoder& d, Type type) {
    if (d.take("approx")) {
        // It multiplies by a reciprocal, which is zero for the largest divisors.
        return binary(d, type, [](auto a, auto b) { return std::abs(b) > 0x1p126f ? a * (0 / b) : a / b; });
    }
    d.take("full");
    binary(d, type, [](auto a, auto b) { return a / b; });
}

void float_absolute(Decoder& d, Type type) { change_sign(d, type, and_bits(), ~sign_bit(type)); }
void float_negate(Decoder& d, Type type) { change_sign(d, type, xor_bits(), sign_bit(type)); }

void float_extreme(Decoder& d, Type type, bool greatest) {
    greatest ? extreme_rule<true>(d, type) : extreme_rule<false>(d, type);
}

void add_float_rules(Rules& rules) {
    rules["fma"] = [](Decoder& d) { float_multiply_add(d, d.take_type()); };
    rules["rcp"] = [](Decoder& d) { reciprocal(d, [](auto a) { return 1 / a; }); };
    rules["sqrt"] = [](Decoder& d) { unary(d, [](auto a) { return std::sqrt(a); }); };
    rules["rsqrt"] = [](Decoder& d) { reciprocal(d, [](double a) { return 1 / std::sqrt(a); }); };
    rules["sin"] = sine<false>;
    rules["cos"] = sine<true>;
    rules["lg2"] = [](Decoder& d) { unary(d, [](auto a) { return std::log2(a); }); };
    rules["ex2"] = [](Decoder& d) { unary(d, [](auto a) { return std::exp2(a); }); };
    rules["tanh"] = [](Decoder& d) { unary(d, [](auto a) { return std::tanh(a); }); };
    rules["copysign"] = copy_sign;
    rules["testp"] = test_property;
}

}  // namespace simcuda::kernels
