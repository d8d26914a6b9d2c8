// Integer arithmetic. Opcodes that also have floating-point forms pass those on.
#include <algorithm>
#include <cstdlib>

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
//
// A subtraction is a + ~b + 1, so it sets the flag when it does not borrow. The PTX manual speaks of a
// borrow flag, but NVIDIA's own 128-bit division reads this one with addc.
void add_with_carry(Decoder& d, Type type, Slot a, Slot b, bool subtract, bool carry_in) {
    const Handler operation = subtract ? subtract_bits() : add_bits();
    const bool carry_out = d.take("cc");
    if (!carry_in && !carry_out) {
        const bool saturate = type.is(Type::signed_integer, 32) && d.take("sat");
        return d.finish(d.destination(), saturate ? saturating(d, operation, a, b) : d.compute(operation, {a, b}));
    }
    if (subtract) b = d.compute(xor_bits(), {b, d.literal(~u64{0})});
    const Slot carry = carry_in ? carry_slot : d.literal(subtract);
    const Slot result = d.compute(lanewise([](u64 a, u64 b, bool carry) { return a + b + carry; }), {a, b, carry});
    if (carry_out) {
        d.emit(for_word(type, [](auto tag) {
            using T = std::make_unsigned_t<decltype(tag)>;
            return lanewise([](T a, T sum, bool carry) { return carry ? sum <= a : sum < a; });
        }), carry_slot, {a, result, carry});
    }
    d.finish(d.destination(), result);
}

// Applies a 16-bit operation to both halves of the operands, for s16x2 and u16x2.
template <class Operation>
void for_both_halves(Decoder& d, Type type, Operation operation) {
    const Slot a = d.source(1), b = d.source(2);
    const Slot low = operation(a, b), high = operation(element(d, type, a, 1), element(d, type, b, 1));
    d.emit(join_fields(), d.destination(), {low, high, d.literal(16)});
}

template <bool subtract, bool carry_in>
void add(Decoder& d) {
    const Type type = d.take_type();
    if (type.is_float() && !carry_in) return subtract ? float_subtract(d, type) : float_add(d, type);
    if (!type.is_integer()) d.unsupported();
    if (type.packed && !subtract && !carry_in) {
        return for_both_halves(d, type, [&](Slot a, Slot b) { return d.compute(add_bits(), {a, b}); });
    }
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
    const bool to_positive = d.take("relu");
    auto operation = [&](Slot a, Slot b) {
        const Slot result = d.compute(extreme_of(type, greatest), {a, b});
        return to_positive ? d.compute(extreme_of(type, true), {result, d.literal(0)}) : result;
    };
    if (type.packed) return for_both_halves(d, type, operation);
    d.finish(d.destination(), operation(d.source(1), d.source(2)));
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

// The one kind of video instruction that the SIMD intrinsics still become.
template <int count>
void packed_absolute_difference(Decoder& d) {
    for (int i = 0; i < 3; ++i) d.require_one_of({"u32"});
    d.emit(lanewise([](u32 a, u32 b, u32 c, bool accumulate) {
        constexpr int bits = 32 / count;
        u32 result = accumulate ? c : 0;
        for (int i = 0; i < count; ++i) {
            result += u32(std::abs(field(a, i, bits, false) - field(b, i, bits, false))) << (accumulate ? 0 : i * bits);
        }
        return result;
    }), d.destination(), {d.source(1), d.source(2), d.source(3), d.literal(d.take("add"))});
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
    rules["vabsdiff2"] = packed_absolute_difference<2>;
    rules["vabsdiff4"] = packed_absolute_difference<4>;
    rules["dp4a"] = dot_product<4>;
    rules["dp2a"] = dot_product<2>;
}

}  // namespace simcuda::kernels
