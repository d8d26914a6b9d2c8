// Moves, logic, shifts and bit fields.
#include <algorithm>

#include "decoder.h"
#include "lanewise.h"

namespace simcuda::kernels {

Handler copy_bits() { return lanewise([](u64 a) { return a; }); }
Handler add_bits() { return lanewise([](u64 a, u64 b) { return a + b; }); }
Handler and_bits() { return lanewise([](u64 a, u64 b) { return a & b; }); }
Handler or_bits() { return lanewise([](u64 a, u64 b) { return a | b; }); }
Handler xor_bits() { return lanewise([](u64 a, u64 b) { return a ^ b; }); }
Handler select_bits() { return lanewise([](u64 a, u64 b, u64 p) { return b ^ ((a ^ b) & -(p & 1)); }); }
Handler field_of() { return lanewise([](u64 a, u32 shift) { return a >> shift; }); }

Handler join_fields() {
    return lanewise([](u64 low, u64 high, u32 bits) { return (low & ((u64{1} << bits) - 1)) | high << bits; });
}

Handler extend(Type type) {
    if (type.is_integer() && type.bits == 8) {
        return type.is_signed() ? lanewise([](int8_t a) { return a; }) : lanewise([](u8 a) { return a; });
    }
    return for_integer(type, [](auto tag) { return lanewise([](decltype(tag) a) { return a; }); });
}

namespace {

constexpr u64 low_bits(u32 count) { return count >= 64 ? ~u64{0} : (u64{1} << count) - 1; }

Slot zero_extended(Decoder& d, Type type, Slot value) {
    return d.compute(extend({Type::unsigned_integer, type.bits}), {value});
}

void move(Decoder& d) {
    const Type type = d.take_type();
    const Operand &to = d.operand(0), &from = d.operand(1);
    const size_t count = std::max(to.items.size(), from.items.size());
    if (count == 0) return d.finish(d.destination(), d.source(from, type));
    if (count != 2 && count != 4) d.unsupported();
    const u32 bits = type.bits / count;
    if (from.kind == Operand::list) {
        Slot joined = d.source(from.items[0]);
        for (size_t i = 1; i < count; ++i) {
            joined = d.compute(join_fields(), {joined, d.source(from.items[i]), d.literal(i * bits)});
        }
        return d.finish(d.destination(), joined);
    }
    const Slot whole = d.source(from);
    for (size_t i = 0; i < count; ++i) d.emit(field_of(), d.destination(to.items[i]), {whole, d.literal(i * bits)});
}

template <Handler (*operation)()>
void logic(Decoder& d) {
    d.take_type();
    d.emit(operation(), d.destination(), {d.source(1), d.source(2)});
}

void invert(Decoder& d) {
    d.take_type();
    d.emit(xor_bits(), d.destination(), {d.source(1), d.literal(~u64{0})});
}

void is_zero(Decoder& d) {
    d.emit(lanewise([](u64 a) { return a == 0; }), d.destination(), {zero_extended(d, d.take_type(), d.source(1))});
}

void lookup_table(Decoder& d) {
    d.take_type();
    d.emit(lanewise([](u32 a, u32 b, u32 c, u32 table) {
        u32 result = 0;
        for (int row = 0; row < 8; ++row) {
            if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
        }
        return result;
    }), d.destination(), {d.source(1), d.source(2), d.source(3), d.source(4)});
}

void shift_left(Decoder& d) {
    d.take_integer_type();
    d.emit(lanewise([](u64 a, u32 count) { return count < 64 ? a << count : 0; }), d.destination(),
           {d.source(1), d.source(2)});
}

void shift_right(Decoder& d) {
    d.emit(for_integer(d.take_type(), [](auto tag) {
        using T = decltype(tag);
        return lanewise([](T a, u32 count) -> u64 {
            if constexpr (std::is_signed_v<T>) return s64(a) >> std::min(count, 63u);
            return count < 64 ? u64(a) >> count : 0;
        });
    }), d.destination(), {d.source(1), d.source(2)});
}

// The bit count of instructions that take .wrap or .clamp.
Slot limited_count(Decoder& d, Slot count, bool clamp) {
    return clamp ? d.compute(lanewise([](u32 a) { return std::min(a, 32u); }), {count})
                 : d.compute(and_bits(), {count, d.literal(31)});
}

void funnel_shift(Decoder& d) {
    d.take_type();
    const Slot count = limited_count(d, d.source(3), d.require_one_of({"wrap", "clamp"}));
    const Slot both = d.compute(join_fields(), {d.source(1), d.source(2), d.literal(32)});
    const bool left = d.require_one_of({"r", "l"});
    d.emit(left ? lanewise([](u64 a, u32 count) { return a << count >> 32; }) : field_of(), d.destination(),
           {both, count});
}

void count_ones(Decoder& d) {
    const Slot value = zero_extended(d, d.take_type(), d.source(1));
    d.emit(lanewise([](u64 a) { return __builtin_popcountll(a); }), d.destination(), {value});
}

void count_leading_zeros(Decoder& d) {
    const Type type = d.take_type();
    d.emit(lanewise([](u64 a, u32 bits) { return a ? __builtin_clzll(a) - (64 - bits) : bits; }), d.destination(),
           {zero_extended(d, type, d.source(1)), d.literal(type.bits)});
}

void find_highest_bit(Decoder& d) {
    const Type type = d.take_type();
    d.emit(lanewise([](u64 a, bool is_signed, u32 bits, bool as_shift) -> u32 {
        if (is_signed && s64(a) < 0) a = ~a;
        if (a == 0) return ~0u;
        const u32 position = 63 - __builtin_clzll(a);
        return as_shift ? bits - 1 - position : position;
    }), d.destination(), {d.compute(extend(type), {d.source(1)}), d.literal(type.is_signed()), d.literal(type.bits),
                          d.literal(d.take("shiftamt"))});
}

void find_nth_set_bit(Decoder& d) {
    d.take_type();
    d.emit(lanewise([](u32 mask, u32 base, s32 offset) -> u32 {
        if (offset == 0) return base < 32 && (mask >> base & 1) ? base : ~0u;
        const s32 step = offset > 0 ? 1 : -1;
        for (u32 position = base; position < 32; position += step) {
            if ((mask >> position & 1) && (offset -= step) == 0) return position;
        }
        return ~0u;
    }), d.destination(), {d.source(1), d.source(2), d.source(3)});
}

void reverse_bits(Decoder& d) {
    d.emit(lanewise([](u64 a, u32 bits) {
        u64 result = 0;
        for (u32 i = 0; i < bits; ++i) result = result << 1 | (a >> i & 1);
        return result;
    }), d.destination(), {d.source(1), d.literal(d.take_type().bits)});
}

void extract_field(Decoder& d) {
    d.emit(for_word(d.take_type(), [](auto tag) {
        using T = decltype(tag);
        return lanewise([](T a, u8 position, u8 length) -> u64 {
            if (length == 0) return 0;
            const u64 wide = a;
            const bool negative = std::is_signed_v<T> && (wide >> std::min(position + length - 1, 63) & 1);
            const u64 kept = position < 64 ? low_bits(std::min<u32>(length, 64 - position)) : 0;
            return (wide >> (position & 63) & kept) | (negative ? ~kept : 0);
        });
    }), d.destination(), {d.source(1), d.source(2), d.source(3)});
}

void insert_field(Decoder& d) {
    d.take_type();
    d.emit(lanewise([](u64 field, u64 into, u8 position, u8 length) {
        if (position >= 64) return into;
        const u64 mask = low_bits(length) << position;
        return (into & ~mask) | (field << position & mask);
    }), d.destination(), {d.source(1), d.source(2), d.source(3), d.source(4)});
}

void extend_field(Decoder& d) {
    const Slot count = limited_count(d, d.source(2), d.require_one_of({"wrap", "clamp"}));
    d.emit(lanewise([](u64 a, u32 count, bool is_signed) {
        const bool negative = is_signed && count > 0 && (a >> (count - 1) & 1);
        return negative ? a | ~low_bits(count) : a & low_bits(count);
    }), d.destination(), {d.source(1), count, d.literal(d.take_type().is_signed())});
}

void bit_mask(Decoder& d) {
    d.take_type();
    const bool clamp = d.require_one_of({"wrap", "clamp"});
    d.emit(lanewise([](u32 position, u32 length) { return low_bits(length) << position; }), d.destination(),
           {limited_count(d, d.source(1), clamp), limited_count(d, d.source(2), clamp)});
}

void permute_bytes(Decoder& d) {
    d.take_type();
    d.emit(lanewise([](u32 a, u32 b, u32 selectors) {
        const u64 bytes = u64{b} << 32 | a;
        u32 result = 0;
        for (int i = 0; i < 4; ++i) {
            const u32 selector = selectors >> 4 * i;
            const int8_t byte = bytes >> 8 * (selector & 7);
            result |= u32{u8(selector & 8 ? byte >> 7 : byte)} << 8 * i;
        }
        return result;
    }), d.destination(), {d.source(1), d.source(2), d.source(3)});
}

}  // namespace

void add_bit_rules(Rules& rules) {
    rules["mov"] = move;
    rules["and"] = logic<and_bits>;
    rules["or"] = logic<or_bits>;
    rules["xor"] = logic<xor_bits>;
    rules["not"] = invert;
    rules["cnot"] = is_zero;
    rules["lop3"] = lookup_table;
    rules["shl"] = shift_left;
    rules["shr"] = shift_right;
    rules["shf"] = funnel_shift;
    rules["popc"] = count_ones;
    rules["clz"] = count_leading_zeros;
    rules["bfind"] = find_highest_bit;
    rules["fns"] = find_nth_set_bit;
    rules["brev"] = reverse_bits;
    rules["bfe"] = extract_field;
    rules["bfi"] = insert_field;
    rules["szext"] = extend_field;
    rules["bmsk"] = bit_mask;
    rules["prmt"] = permute_bytes;
}

}  // namespace simcuda::kernels
