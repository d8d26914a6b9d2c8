// Integer arithmetic. Opcodes that also have floating-point forms pass those on.
#include <algorithm>
#include <limits>

#include "floats.h"

namespace simcuda::kernels {
namespace {

Handler subtract_bits() { return lanewise([](u64 a, u64 b) { return a - b; }); }

Handler clamp_to_s32() {
    return lanewise([](s64 a) { return std::clamp<s64>(a, INT32_MIN, INT32_MAX); });
}

Slot saturating(Decoder& d, Handler operation, Slot a, Slot b) {
    const Handler widen = extend({Type::signed_integer, 32});
    return d.compute(clamp_to_s32(), {d.compute(operation, {d.compute(widen, {a}), d.compute(widen, {b})})});
}

// Adds or subtracts with the carry flag as an input, an output, both or neither.
void add_with_carry(Decoder& d, Type type, Slot a, Slot b, bool subtract, bool carry_in) {
    const Handler operation = subtract ? subtract_bits() : add_bits();
    if (type.is(Type::signed_integer, 32) && !carry_in && d.take("sat")) {
        return d.finish(d.destination(), saturating(d, operation, a, b));
    }
    Slot result = d.compute(operation, {a, b});
    if (carry_in) result = d.compute(operation, {result, carry_slot});
    if (d.take("cc")) {
        const Handler carry_out = for_word({Type::unsigned_integer, type.bits}, [&](auto tag) {
            using T = std::make_unsigned_t<decltype(tag)>;
            return subtract ? lanewise([](T a, T b, bool borrow) { return a < b || (a == b && borrow); })
                            : lanewise([](T a, T b, bool carry) { return T(a + b) < a || (carry && T(a + b + 1) == 0); });
        });
        d.emit(carry_out, carry_slot, {a, b, carry_in ? carry_slot : d.literal(0)});
    }
    d.finish(d.destination(), result);
}

template <bool subtract, bool carry_in>
void add(Decoder& d) {
    const Type type = d.take_type();
    if (type.is_float() && !carry_in) return subtract ? float_subtract(d, type) : float_add(d, type);
    if (!type.is_integer()) d.unsupported();
    add_with_carry(d, type, d.source(1), d.source(2), subtract, carry_in);
}

Slot product(Decoder& d, Type type) {
    enum { low, high, wide };
    const int part = d.require_one_of({"lo", "hi", "wide"});
    const Handler handler = for_integer(type, [&](auto tag) {
        using T = decltype(tag);
        using Wide = std::conditional_t<std::is_signed_v<T>, s64, u64>;
        if constexpr (sizeof(T) == 8) {
            using Huge = std::conditional_t<std::is_signed_v<T>, __int128, unsigned __int128>;
            return part == wide ? nullptr : lanewise([](T a, T b) { return T(Huge(a) * b >> 64); });
        } else {
            return part == wide ? lanewise([](T a, T b) { return Wide(a) * b; })
                                : lanewise([](T a, T b) { return Wide(a) * b >> 8 * sizeof(T); });
        }
    });
    if (!handler) d.unsupported();
    return d.compute(part == low ? lanewise([](u64 a, u64 b) { return a * b; }) : handler, {d.source(1), d.source(2)});
}

void multiply(Decoder& d) {
    const Type type = d.take_type();
    if (type.is_float()) return float_multiply(d, type);
    d.finish(d.destination(), product(d, type));
}

template <bool carry_in>
void multiply_add(Decoder& d) {
    const Type type = d.take_type();
    if (type.is_float() && !carry_in) return float_multiply_add(d, type);
    add_with_carry(d, type, product(d, type), d.source(3), false, carry_in);
}

Slot product24(Decoder& d, Type type) {
    const Handler handler = type.is_signed()
        ? lanewise([](u32 a, u32 b, u32 shift) { return s64(s32(a << 8) >> 8) * (s32(b << 8) >> 8) >> shift; })
        : lanewise([](u64 a, u64 b, u32 shift) { return (a & 0xffffff) * (b & 0xffffff) >> shift; });
    return d.compute(handler, {d.source(1), d.source(2), d.literal(16 * d.require_one_of({"lo", "hi"}))});
}

void multiply_add24(Decoder& d) {
    const Type type = d.take_integer_type();
    add_with_carry(d, type, product24(d, type), d.source(3), false, false);
}

// Division by zero is unspecified, and does not trap.
void divide(Decoder& d) {
    const Type type = d.take_type();
    if (type.is_float()) return float_divide(d, type);
    d.emit(for_integer(type, [](auto tag) {
        using T = decltype(tag);
        return lanewise([](T a, T b) -> T {
            if (b == 0) return T(-1);
            return std::is_signed_v<T> && b == T(-1) ? T(-u64(a)) : T(a / b);
        });
    }), d.destination(), {d.source(1), d.source(2)});
}

void remainder(Decoder& d) {
    d.emit(for_integer(d.take_type(), [](auto tag) {
        using T = decltype(tag);
        return lanewise([](T a, T b) -> T {
            if (b == 0) return T(-1);
            return std::is_signed_v<T> && b == T(-1) ? T(0) : T(a % b);
        });
    }), d.destination(), {d.source(1), d.source(2)});
}

void absolute(Decoder& d) {
    const Type type = d.take_type();
    if (type.is_float()) return float_absolute(d, type);
    const Slot value = d.compute(extend(type), {d.source(1)});
    d.emit(lanewise([](s64 a) { return a < 0 ? -u64(a) : u64(a); }), d.destination(), {value});
}

void negate(Decoder& d) {
    const Type type = d.take_type();
    if (type.is_float()) return float_negate(d, type);
    d.emit(subtract_bits(), d.destination(), {d.literal(0), d.source(1)});
}

Handler extreme_of(Type type, bool greatest) {
    return for_integer(type, [&](auto tag) {
        using T = decltype(tag);
        return greatest ? lanewise([](T a, T b) { return a > b ? a : b; })
                        : lanewise([](T a, T b) { return a < b ? a : b; });
    });
}

template <bool greatest>
void extreme(Decoder& d) {
    const Type type = d.take_type();
    if (type.is_float()) return float_extreme(d, type, greatest);
    Slot result = d.compute(extreme_of(type, greatest), {d.source(1), d.source(2)});
    if (d.take("relu")) result = d.compute(extreme_of(type, true), {result, d.literal(0)});
    d.finish(d.destination(), result);
}

void sum_of_absolute_difference(Decoder& d) {
    d.emit(for_integer(d.take_type(), [](auto tag) {
        using T = decltype(tag);
        return lanewise([](T a, T b, u64 c) { return c + (a < b ? u64(b) - u64(a) : u64(a) - u64(b)); });
    }), d.destination(), {d.source(1), d.source(2), d.source(3)});
}

s32 field(u32 word, int index, int bits, bool is_signed) {
    const u32 at_top = word >> index * bits << (32 - bits);
    return is_signed ? s32(at_top) >> (32 - bits) : s32(at_top >> (32 - bits));
}

template <int count>
void dot_product(Decoder& d) {
    const bool a_is_signed = d.take_integer_type().is_signed();
    const bool b_is_signed = d.take_integer_type().is_signed();
    Slot b = d.source(2);
    if (count == 2) b = d.compute(field_of(), {b, d.literal(16 * d.require_one_of({"lo", "hi"}))});
    d.emit(lanewise([](u32 a, u32 b, u32 sum, bool a_is_signed, bool b_is_signed) {
        for (int i = 0; i < count; ++i) sum += field(a, i, 32 / count, a_is_signed) * field(b, i, 8, b_is_signed);
        return sum;
    }), d.destination(), {d.source(1), b, d.source(3), d.literal(a_is_signed), d.literal(b_is_signed)});
}

}  // namespace

void add_integer_rules(Rules& rules) {
    rules["add"] = add<false, false>;
    rules["addc"] = add<false, true>;
    rules["sub"] = add<true, false>;
    rules["subc"] = add<true, true>;
    rules["mul"] = multiply;
    rules["mad"] = multiply_add<false>;
    rules["madc"] = multiply_add<true>;
    rules["mul24"] = [](Decoder& d) { d.finish(d.destination(), product24(d, d.take_integer_type())); };
    rules["mad24"] = multiply_add24;
    rules["div"] = divide;
    rules["rem"] = remainder;
    rules["abs"] = absolute;
    rules["neg"] = negate;
    rules["min"] = extreme<false>;
    rules["max"] = extreme<true>;
    rules["sad"] = sum_of_absolute_difference;
    rules["dp4a"] = dot_product<4>;
    rules["dp2a"] = dot_product<2>;
}

}  // namespace simcuda::kernels
