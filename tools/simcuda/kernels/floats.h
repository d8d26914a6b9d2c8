// What the floating-point rules share. Types narrower than float are computed as doubles and rounded once.
#pragma once

#include "decoder.h"
#include "lanewise.h"

namespace simcuda::kernels {

enum class Rounding : u32 { nearest, toward_zero, down, up, nearest_away };

constexpr Type f32{Type::ieee, 32};
constexpr Type f64{Type::ieee, 64};

// In ops_convert.cpp. The small types are those below 32 bits, and tf32.
double widen_small(u64 value, Type::Kind kind);
u64 round_to_small(double value, Type::Kind kind, Rounding rounding, bool saturate);
Slot widen(Decoder& d, Type type, Slot value);  // exactly, to a double
Slot narrow(Decoder& d, Type type, Slot value, Rounding rounding = Rounding::nearest, bool saturate = false);

// In ops_float.cpp.
Rounding take_rounding(Decoder& d);
Slot compute_rounded(Decoder& d, Rounding rounding, Handler handler, std::initializer_list<Slot> in);
Slot flush_subnormal(Decoder& d, Type type, Slot value);
Slot element(Decoder& d, Type type, Slot value, int index);  // of a packed value; any other is its own
Slot clamp_result(Decoder& d, Type type, Slot value, bool to_unit, bool to_positive);

void float_add(Decoder& d, Type type);
void float_subtract(Decoder& d, Type type);
void float_multiply(Decoder& d, Type type);
void float_multiply_add(Decoder& d, Type type);
void float_divide(Decoder& d, Type type);
void float_absolute(Decoder& d, Type type);
void float_negate(Decoder& d, Type type);
void float_extreme(Decoder& d, Type type, bool greatest);

}  // namespace simcuda::kernels
