// Comparison and selection.
#include "floats.h"

namespace simcuda::kernels {
namespace {

// Every comparison is one of these, perhaps with its operands swapped or its result inverted.
enum Relation { equal, unequal, less, less_or_equal, ordered };

struct Comparison {
    Relation relation;
    bool swap;
    bool invert;
};

Comparison take_comparison(Decoder& d, Type& type) {
    constexpr Comparison plain[] = {{equal, false, false}, {unequal, false, false},
                                    {less, false, false},  {less_or_equal, false, false},
                                    {less, true, false},   {less_or_equal, true, false}};
    if (int which = d.take_one_of({"eq", "ne", "lt", "le", "gt", "ge"}); which >= 0) return plain[which];
    if (type.is_integer()) {
        type.kind = Type::unsigned_integer;
        return plain[2 + d.require_one_of({"lo", "ls", "hi", "hs"})];
    }
    if (int which = d.take_one_of({"num", "nan"}); which >= 0) return {ordered, false, which == 1};
    // What also holds for NaN is the inverse of the opposite comparison.
    Comparison opposite = plain[d.require_one_of({"neu", "equ", "geu", "gtu", "leu", "ltu"})];
    opposite.invert = true;
    return opposite;
}

Handler relation_handler(Type type, Relation relation) {
    auto make = [&](auto tag) -> Handler {
        using T = decltype(tag);
        switch (relation) {
        case equal: return lanewise([](T a, T b) { return a == b; });
        case unequal: return lanewise([](T a, T b) { return (a < b) | (a > b); });
        case less: return lanewise([](T a, T b) { return a < b; });
        case less_or_equal: return lanewise([](T a, T b) { return a <= b; });
        default: return lanewise([](T a, T b) { return (a <= b) | (a > b); });
        }
    };
    return type.is_float() ? for_float(type.bits == 16 ? f64 : type, make) : for_integer(type, make);
}

// What setp and set have in common.
class Test {
public:
    Test(Decoder& d, Type type) : d_(d), type_(type), comparison_(take_comparison(d, type_)), flush_(d.take("ftz")) {
        const Handler combiners[] = {nullptr, and_bits(), or_bits(), xor_bits()};
        combine_ = combiners[d.take_one_of({"and", "or", "xor"}) + 1];
    }

    Slot compare(int index) {
        Slot in[2];
        for (int i = 0; i < 2; ++i) {
            Slot value = element(d_, type_, d_.source(i + 1, type_), index);
            if (flush_) value = flush_subnormal(d_, type_, value);
            in[i ^ comparison_.swap] = type_.is_float() && type_.bits == 16 ? widen(d_, type_, value) : value;
        }
        const Slot result = d_.compute(relation_handler(type_, comparison_.relation), {in[0], in[1]});
        return comparison_.invert ? inverse(result) : result;
    }
    Slot inverse(Slot result) { return d_.compute(xor_bits(), {result, d_.literal(1)}); }
    Slot combined(Slot result) { return combine_ ? d_.compute(combine_, {result, d_.source(3)}) : result; }

private:
    Decoder& d_;
    Type type_;
    Comparison comparison_;
    bool flush_;
    Handler combine_;
};

void set_predicate(Decoder& d) {
    const Type type = d.take_type();
    Test test(d, type);
    const auto [first, second] = d.destination_pair();
    const Slot result = test.compare(0);
    if (d.operand(0).kind != Operand::pair) return d.finish(first, test.combined(result));
    const Slot other = test.combined(type.packed ? test.compare(1) : test.inverse(result));
    d.emit(copy_bits(), first, {test.combined(result)});
    d.emit(copy_bits(), second, {other});
}

void set_value(Decoder& d) {
    const Type to = d.take_type(), from = d.take_type();
    Test test(d, from);
    u64 truth = ~u64{0};
    if (to.is_float())
        truth = to.bits == 32 ? bit_cast<u32>(1.0f) : round_to_small(1, to.kind, Rounding::nearest, false);
    Slot results[2] = {};
    for (int index = 0; index <= from.packed; ++index) {
        results[index] = d.compute(select_bits(), {d.literal(truth), d.literal(0), test.combined(test.compare(index))});
    }
    if (from.packed) results[0] = d.compute(join_fields(), {results[0], results[1], d.literal(16)});
    d.finish(d.destination(), results[0]);
}

void select_by_predicate(Decoder& d) {
    const Type type = d.take_type();
    d.emit(select_bits(), d.destination(), {d.source(1, type), d.source(2, type), d.source(3)});
}

void select_by_sign(Decoder& d) {
    const Type type = d.take_type(), selector_type = d.take_type();
    Slot selector = d.source(3, selector_type);
    if (d.take("ftz")) selector = flush_subnormal(d, selector_type, selector);
    const Slot first = d.compute(relation_handler(selector_type, less_or_equal), {d.literal(0), selector});
    d.emit(select_bits(), d.destination(), {d.source(1, type), d.source(2, type), first});
}

}  // namespace

void add_compare_rules(Rules& rules) {
    rules["setp"] = set_predicate;
    rules["set"] = set_value;
    rules["selp"] = select_by_predicate;
    rules["slct"] = select_by_sign;
}

}  // namespace simcuda::kernels
