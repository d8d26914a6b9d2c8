// The functions of CUDA's math library that the C library lacks.
#pragma once

namespace rtcore_cpu {

constexpr double pi = 3.141592653589793, sqrt_pi = 1.772453850905516;

// Both reduce the argument exactly, so whole and half turns give exact results.
inline double sin_pi(double x) {
    double turn = remainder(x, 2.0);
    if (fabs(turn) > 0.5) turn = copysign(1.0, turn) - turn;
    return turn == 0 ? copysign(0.0, x) : sin(pi * turn);
}
inline double cos_pi(double x) {
    double turn = fabs(remainder(x, 2.0));
    return turn < 0.25 ? cos(pi * turn) : sin(pi * (0.5 - turn));
}

inline double scaled_erfc(double x) {
    if (x < -27) return __builtin_inf();
    if (x < 25) return exp(x * x) * erfc(x) * (1 + fma(x, x, -(x * x)));
    double sum = 1;  // the asymptotic series
    for (int term = 9; term > 0; --term) sum = 1 - sum * (2 * term - 1) / (2 * x * x);
    return sum / (x * sqrt_pi);
}

// Newton's method, for |y| <= 1/2.
inline double inverse_erf_near_zero(double y) {
    double x = y * sqrt_pi / 2;
    for (int i = 0; i < 6; ++i) x -= (erf(x) - y) * sqrt_pi / 2 * exp(x * x);
    return x;
}

// Newton's method on log(erfc(x)), which is concave and does not underflow, for y <= 1/2.
inline double inverse_erfc_in_tail(double y) {
    if (y == 0) return __builtin_inf();
    double target = log(y), x = sqrt(-target);
    for (int i = 0; i < 7; ++i) {
        double scaled = scaled_erfc(x);
        x += (log(scaled) - x * x - target) * scaled * sqrt_pi / 2;
    }
    return x;
}

inline double inverse_erf(double y) {
    return fabs(y) <= 0.5 ? inverse_erf_near_zero(y) : copysign(inverse_erfc_in_tail(1 - fabs(y)), y);
}
inline double inverse_erfc(double y) { return y <= 0.5 ? inverse_erfc_in_tail(y) : inverse_erf(1 - y); }

// The power series has no cancellation, and overflows only where the function does.
inline double modified_bessel(int order, double x) {
    double term = order ? x / 2 : 1, sum = term;
    for (double k = 1; fabs(term) > 1e-17 * fabs(sum); ++k) {
        term *= x * x / (4 * k * (k + order));
        sum += term;
    }
    return x != x ? x : sum;
}

}  // namespace rtcore_cpu
