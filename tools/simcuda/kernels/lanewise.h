// Makes a Handler out of a function of one lane's operands.
#pragma once

#include <type_traits>
#include <utility>

#include "machine.h"

namespace simcuda::kernels {

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using s32 = int32_t;
using s64 = int64_t;

template <class To, class From>
inline To bit_cast(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
}

template <class T>
inline T from_register(u64 bits) {
    if constexpr (std::is_same_v<T, bool>) return bits & 1;
    else if constexpr (std::is_same_v<T, float>) return bit_cast<float>(static_cast<u32>(bits));
    else if constexpr (std::is_same_v<T, double>) return bit_cast<double>(bits);
    else return static_cast<T>(bits);
}

// Signed values are sign-extended. Single-precision arithmetic on a GPU has only one NaN.
template <class T>
inline u64 to_register(T value) {
    if constexpr (std::is_same_v<T, float>) return value == value ? bit_cast<u32>(value) : 0x7fffffff;
    else if constexpr (std::is_same_v<T, double>) return bit_cast<u64>(value);
    else return static_cast<u64>(value);
}

// Like for_each_lane, in a form that the compiler can vectorise. Lanes must not depend on each other.
template <class Visit>
inline __attribute__((always_inline)) void for_independent_lanes(Mask mask, Visit visit) {
    if (mask == all_lanes) {
#if !defined(__clang__)
#pragma GCC ivdep
#endif
        for (int lane = 0; lane < warp_size; ++lane) visit(lane);
    } else {
        for (; mask; mask &= mask - 1) visit(first_lane(mask));
    }
}

namespace detail {

template <class Operation, class Result, class... Operands, size_t... positions>
Handler lanewise(Operation operation, Result (Operation::*)(Operands...) const, std::index_sequence<positions...>) {
    static_assert(std::is_empty_v<Operation>, "a handler cannot capture");
    static const Operation kept = operation;
    return [](Warp& warp, const Instruction& instruction) {
        u64* const out = warp[instruction.out[0]];
        const u64* const in[] = {warp[instruction.in[positions]]...};
        for_independent_lanes(warp.active, [&](int lane) {
            out[lane] = to_register<Result>(kept(from_register<Operands>(in[positions][lane])...));
        });
    };
}

template <class Operation, class Result, class... Operands>
constexpr auto positions_of(Result (Operation::*)(Operands...) const) {
    return std::index_sequence_for<Operands...>();
}

}  // namespace detail

// The parameter types of `operation` say how its operands are read.
template <class Operation>
Handler lanewise(Operation operation) {
    return detail::lanewise(operation, &Operation::operator(), detail::positions_of(&Operation::operator()));
}

// These call `make` with a value of the C++ type that matches `type`, or return null if there is none.
template <class Make>
Handler for_word(Type type, Make make) {
    if (!type.is_integer()) return nullptr;
    if (type.bits == 32) return type.is_signed() ? make(s32{}) : make(u32{});
    if (type.bits == 64) return type.is_signed() ? make(s64{}) : make(u64{});
    return nullptr;
}

template <class Make>
Handler for_integer(Type type, Make make) {
    if (type.is_integer() && type.bits == 16) return type.is_signed() ? make(int16_t{}) : make(u16{});
    return for_word(type, make);
}

template <class Make>
Handler for_float(Type type, Make make) {
    if (type.kind != Type::ieee || type.bits < 32) return nullptr;
    return type.bits == 32 ? make(float{}) : make(double{});
}

// Steps that many rules share; they serve every width. In ops_bits.cpp.
Handler copy_bits();
Handler add_bits();
Handler and_bits();
Handler or_bits();
Handler xor_bits();
Handler select_bits();      // (a, b, p) gives p ? a : b
Handler field_of();         // (a, shift) gives a >> shift
Handler join_fields();      // (low, high, bits) puts high above that many bits of low
Handler extend(Type type);  // to 64 bits, by the type's signedness

}  // namespace simcuda::kernels
