// Where C++ leaves a result open and GPU code counts on the GPU's: what casts.py, shifts.py and
// argument_order.py put into the source, and the faults for the conversions and shifts that they miss.
#pragma once

namespace rtcore_cpu {

template <class Type>
struct IntegerIn {};
template <class Type>
struct IntegerIn<Type&> : IntegerIn<Type> {};
template <class Type>
struct IntegerIn<const Type> : IntegerIn<Type> {};
template <class Type>
struct IntegerIn<volatile Type> : IntegerIn<Type> {};
template <class Type>
struct IntegerIn<const volatile Type> : IntegerIn<Type> {};
#define RTCORE_INTEGER(Integer) \
    template <>                 \
    struct IntegerIn<Integer> { \
        using type = Integer;   \
    };
#define RTCORE_INTEGERS(Width) RTCORE_INTEGER(signed Width) RTCORE_INTEGER(unsigned Width)
RTCORE_INTEGER(char) RTCORE_INTEGERS(char) RTCORE_INTEGERS(short) RTCORE_INTEGERS(int)
RTCORE_INTEGERS(long) RTCORE_INTEGERS(long long)
#undef RTCORE_INTEGERS
#undef RTCORE_INTEGER

template <class Type>
struct RealIn {};
template <>
struct RealIn<float> {
    using type = float;
};
template <>
struct RealIn<double> {
    using type = double;
};

// `(To<Target>(), x)` saturates if Target is an integer and x is real. Otherwise it is x itself.
template <class Target>
struct To {};
template <class Target, class Real, class Integer = typename IntegerIn<Target>::type, class = typename RealIn<Real>::type>
constexpr RTCORE_INLINE Integer operator,(To<Target>, Real x) {
    return Saturating<Integer>(x).value;
}

template <bool Leftwards, class Integer>
struct Shifted {
    Integer value;

    template <class Amount>
    constexpr RTCORE_INLINE Integer operator<<(Amount amount) const {
        constexpr u32 width = 8 * sizeof(Integer);
        const u32 bits = amount;
        if constexpr (Leftwards)
            return bits < width ? value << bits : 0;
        else if constexpr (Integer(-1) < 0)
            return value >> (bits < width ? bits : width - 1);
        else
            return bits < width ? value >> bits : 0;
    }
};

// `a << Direction() << b` shifts, and `a <<= Direction() = b` shifts in place.
template <bool Leftwards>
struct Direction {
    u32 bits = 0;

    template <class Amount>
    constexpr RTCORE_INLINE Direction operator=(Amount amount) const {
        return {u32(amount)};
    }
};
using Left = Direction<true>;
using Right = Direction<false>;

template <class Integer, bool Leftwards>
constexpr RTCORE_INLINE auto operator<<(Integer value, Direction<Leftwards>) {
    return Shifted<Leftwards, decltype(+value)>{+value};
}
template <class Integer, bool Leftwards>
constexpr RTCORE_INLINE Integer& operator<<=(Integer& value, Direction<Leftwards> by) {
    value = value << by << by.bits;
    return value;
}

// `InOrder{function, a, b}()` is function(a, b). It refers to the arguments, which outlive the call.
template <class Function, class... Arguments>
struct InOrder {
    Function function;
    const volatile void* arguments[sizeof...(Arguments)];

    RTCORE_INLINE InOrder(Function function, Arguments&&... values)
        : function(function), arguments{__builtin_addressof(values)...} {}

    template <size_t... Index>
    RTCORE_INLINE decltype(auto) call(Indices<Index...>) {
        return function(std::forward<Arguments>(*(typename std::remove_reference<Arguments>::type*)arguments[Index])...);
    }
    RTCORE_INLINE decltype(auto) operator()() { return call(IndicesBelow<sizeof...(Arguments)>()); }
};
template <class Function, class... Arguments>
InOrder(Function, Arguments&&...) -> InOrder<Function, Arguments...>;

// What -fsanitize passes to its handlers.
struct CheckedType {
    u16 kind;
    u16 info;  // a real's bits, or twice the logarithm of an integer's, plus one if it is signed
    char name[1];
};
struct CheckedOperation {
    const char* file;
    u32 line, column;
    const CheckedType *first, *second;
};

}  // namespace rtcore_cpu

#define RTCORE_HANDLER extern "C" RTCORE_INTERNAL __attribute__((used, cold)) inline void

RTCORE_HANDLER __ubsan_handle_float_cast_overflow(void* operation, void* bits) {
    using namespace rtcore_cpu;
    auto& cast = *static_cast<CheckedOperation*>(operation);
    const u64 word = reinterpret_cast<size_t>(bits);
    const double value = cast.first->info == 32 ? bit_cast<float>(u32(word)) : bit_cast<double>(word);
    // Both processors convert to 32 bits, then drop the bits that a narrower type has no room for.
    const bool is_narrow = cast.second->info / 2 < 5, is_signed = cast.second->info % 2;
    if (is_narrow && value < 0x1p31 && value > (is_signed ? -0x1p31 : -1)) return;
    fail(launch_failed, "%s:%u: %g does not fit %s. A GPU would clamp it; the CPU does so in a cast such as (int)x",
         cast.file, cast.line, value, cast.second->name);
}

RTCORE_HANDLER __ubsan_handle_shift_out_of_bounds(void* operation, void*, void* amount) {
    using namespace rtcore_cpu;
    auto& shift = *static_cast<CheckedOperation*>(operation);
    fail(launch_failed, "%s:%u: %s cannot be shifted by %d bits. A GPU would shift every bit out; test the amount first",
         shift.file, shift.line, shift.first->name, int(reinterpret_cast<size_t>(amount)));
}

#undef RTCORE_HANDLER
