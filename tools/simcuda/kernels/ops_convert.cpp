// Conversions between types.
#include <algorithm>
#include <cmath>

#include "floats.h"

namespace simcuda::kernels {
namespace {

struct Format {
    int exponent_bits;
    int fraction_bits;
    bool has_infinity;

    int bias() const { return (1 << (exponent_bits - 1)) - 1; }
    u64 sign() const { return u64{1} << (exponent_bits + fraction_bits); }
    u64 nan() const { return sign() - 1; }
    u64 largest() const { return (has_infinity ? sign() - (u64{1} << fraction_bits) : nan()) - 1; }
};

Format small_format(Type::Kind kind) {
    switch (kind) {
    case Type::bfloat: return {8, 7, true};
    case Type::tf32: return {8, 10, true};
    case Type::e4m3: return {4, 3, false};
    case Type::e5m2: return {5, 2, true};
    default: return {5, 10, true};
    }
}

bool is_small(Type type) { return type.kind != Type::ieee || type.bits == 16; }

// Rounds magnitude * 2^exponent.
u64 encode(bool negative, u64 magnitude, int exponent, Format format, Rounding rounding, bool saturate) {
    const u64 sign = negative ? format.sign() : 0;
    if (magnitude == 0) return sign;
    const int leading = exponent + 63 - __builtin_clzll(magnitude);
    const int scale = std::max(leading, 1 - format.bias());
    const int dropped = std::min(scale - format.fraction_bits - exponent, 100);
    const bool outward = rounding == (negative ? Rounding::down : Rounding::up);
    const bool to_nearest = rounding == Rounding::nearest || rounding == Rounding::nearest_away;
    u64 kept;
    if (dropped <= 0) {
        kept = magnitude << -dropped;
    } else {
        const unsigned __int128 whole = magnitude, half = static_cast<unsigned __int128>(1) << (dropped - 1);
        const auto rest = whole & (2 * half - 1);
        kept = whole >> dropped;
        const bool tie_goes_up = rounding == Rounding::nearest_away || (kept & 1);
        kept += to_nearest ? rest > half || (rest == half && tie_goes_up) : outward && rest != 0;
    }
    // The leading one, and any carry out of the fraction, add to the exponent field.
    const u64 bits = (u64(scale + format.bias() - 1) << format.fraction_bits) + kept;
    if (bits <= format.largest()) return sign | bits;
    return sign | (format.largest() + (!saturate && (to_nearest || outward)));
}

Slot round_to_integral(Decoder& d, Slot value, int mode) {
    const Handler handlers[] = {
        lanewise([](double a) { return std::rint(a); }),
        lanewise([](double a) { return std::trunc(a); }),
        lanewise([](double a) { return std::floor(a); }),
        lanewise([](double a) { return std::ceil(a); }),
    };
    return d.compute(handlers[mode], {value});
}

u64 greatest(Type type) { return ~u64{0} >> (64 - type.bits + type.is_signed()); }
s64 least(Type type) { return type.is_signed() ? ~greatest(type) : 0; }

Slot integer_to_integer(Decoder& d, Type to, Type from) {
    Slot value = d.source(1);
    const bool saturate = d.take("sat");
    if (saturate || to.bits > from.bits) value = d.compute(extend(from), {value});
    if (saturate) {
        value = d.compute(lanewise([](u64 a, bool is_signed, s64 least, u64 greatest) {
            return is_signed && s64(a) < 0 ? u64(std::max(s64(a), least)) : std::min(a, greatest);
        }), {value, d.literal(from.is_signed()), d.literal(least(to)), d.literal(greatest(to))});
    }
    // The register may be wider than the type.
    return to.bits == 64 ? value : d.compute(extend(to), {value});
}

Slot integer_to_float(Decoder& d, Type to, Type from) {
    const Rounding rounding = take_rounding(d);
    const Slot value = d.compute(extend(from), {d.source(1)});
    if (is_small(to)) {
        if (to.bits != 16 || to.packed) d.unsupported();
        return d.compute(lanewise([](u64 a, bool is_signed, Type::Kind kind, Rounding rounding) {
            const bool negative = is_signed && s64(a) < 0;
            return encode(negative, negative ? -a : a, 0, small_format(kind), rounding, false);
        }), {value, d.literal(from.is_signed()), d.literal(to.kind), d.literal(u32(rounding))});
    }
    d.take("ftz");  // no integer is subnormal
    const Slot result = compute_rounded(d, rounding, for_float(to, [&](auto tag) {
        using T = decltype(tag);
        // Zero is set apart because some compilers' unsigned conversion gives -0 when rounding down.
        return from.is_signed() || from.bits < 64 ? lanewise([](s64 a) { return T(a); })
                                                  : lanewise([](u64 a) { return a ? T(a) : T(0); });
    }), {value});
    return clamp_result(d, to, result, d.take("sat"), false);
}

Slot float_to_integer(Decoder& d, Type to, Type from) {
    if (from.packed) d.unsupported();
    Slot value = d.source(1, from);
    if (d.take("ftz") && from.bits == 32) value = flush_subnormal(d, from, value);
    d.take("sat");  // it always saturates
    value = round_to_integral(d, widen(d, from, value), d.require_one_of({"rni", "rzi", "rmi", "rpi"}));
    const u64 top_bit = to.is_signed() ? least(to) : u64{1} << (to.bits - 1);
    const u64 for_nan = from.bits == 64 || to.bits == 64 ? top_bit : 0;
    return d.compute(lanewise([](double a, s64 least, u64 greatest, u64 for_nan) -> u64 {
        if (a != a) return for_nan;
        if (a <= double(least)) return least;
        if (a >= double(greatest)) return greatest;
        return a < 0 ? u64(s64(a)) : u64(a);
    }), {value, d.literal(least(to)), d.literal(greatest(to)), d.literal(for_nan)});
}

Slot float_to_float(Decoder& d, Type to, Type from) {
    if ((from.packed && !to.packed) || from.kind == Type::tf32) d.unsupported();
    const Rounding rounding = is_small(to) && d.take("rna") ? Rounding::nearest_away : take_rounding(d);
    const int to_integral = d.take_one_of({"rni", "rzi", "rmi", "rpi"});
    const bool flush = d.take("ftz"), to_unit = d.take("sat"), to_positive = d.take("relu");
    const bool saturate = is_small(to) && d.take("satfinite");
    Slot results[2] = {};
    for (int index = 0; index <= to.packed; ++index) {
        // Of two separate operands, the first goes in the upper half.
        Slot value = from.packed ? element(d, from, d.source(1, from), index)
                                 : d.source(to.packed ? 2 - index : 1, from);
        if (flush && from.bits == 32) value = flush_subnormal(d, from, value);
        value = widen(d, from, value);
        if (to_integral >= 0) value = round_to_integral(d, value, to_integral);
        value = narrow(d, to, clamp_result(d, f64, value, to_unit, to_positive), rounding, saturate);
        results[index] = flush && to.bits == 32 ? flush_subnormal(d, to, value) : value;
    }
    return to.packed ? d.compute(join_fields(), {results[0], results[1], d.literal(to.bits)}) : results[0];
}

void convert(Decoder& d) {
    const Type to = d.take_type(), from = d.take_type();
    if (to.kind == Type::predicate || from.kind == Type::predicate) d.unsupported();
    const auto conversion = from.is_float() ? (to.is_float() ? float_to_float : float_to_integer)
                                            : (to.is_float() ? integer_to_float : integer_to_integer);
    d.finish(d.destination(), conversion(d, to, from));
}

}  // namespace

double widen_small(u64 value, Type::Kind kind) {
    const Format format = small_format(kind);
    const u64 magnitude = value & format.nan(), one = u64{1} << format.fraction_bits;
    double result = format.has_infinity && magnitude == format.largest() + 1 ? INFINITY : NAN;
    if (magnitude <= format.largest()) {
        const int field = magnitude >> format.fraction_bits;
        const int exponent = std::max(field, 1) - format.bias() - format.fraction_bits;
        result = double(s64(magnitude % one + (field ? one : 0))) * bit_cast<double>(u64(exponent + 1023) << 52);
    }
    return value & format.sign() ? -result : result;
}

u64 round_to_small(double value, Type::Kind kind, Rounding rounding, bool saturate) {
    const Format format = small_format(kind);
    if (value != value) return format.nan();
    const bool negative = std::signbit(value);
    if (std::isinf(value)) return (negative ? format.sign() : 0) | (format.largest() + !saturate);
    const u64 bits = bit_cast<u64>(value), one = u64{1} << 52;
    const int field = bits >> 52 & 0x7ff;
    return encode(negative, bits % one + (field ? one : 0), std::max(field, 1) - 1075, format, rounding, saturate);
}

Slot widen(Decoder& d, Type type, Slot value) {
    if (is_small(type)) {
        return d.compute(lanewise([](u64 a, Type::Kind kind) { return widen_small(a, kind); }),
                         {value, d.literal(type.kind)});
    }
    return type.bits == 64 ? value : d.compute(lanewise([](float a) { return double(a); }), {value});
}

Slot narrow(Decoder& d, Type type, Slot value, Rounding rounding, bool saturate) {
    if (is_small(type)) {
        return d.compute(lanewise([](double a, Type::Kind kind, Rounding rounding, bool saturate) {
            return round_to_small(a, kind, rounding, saturate) << (kind == Type::tf32 ? 13 : 0);
        }), {value, d.literal(type.kind), d.literal(u32(rounding)), d.literal(saturate)});
    }
    if (type.bits == 64) return value;
    return compute_rounded(d, rounding, lanewise([](double a) { return float(a); }), {value});
}

void add_convert_rules(Rules& rules) { rules["cvt"] = convert; }

}  // namespace simcuda::kernels
