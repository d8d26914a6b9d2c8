// Column i of the result holds the i-th expression.
template <class T, class... Values>
__device__ void write_row(T* out, Values... values) {
    out += threadIdx.x * sizeof...(values);
    ((*out++ = values), ...);
}

template <class Real>
__global__ void overloads(const Real* xs, const Real* ys, Real* out) {
    Real x = xs[threadIdx.x], y = ys[threadIdx.x], sine, cosine;
    static_assert(sizeof(sqrt(x)) == sizeof x && sizeof(pow(x, y)) == sizeof x && sizeof(max(x, y)) == sizeof x);
    static_assert(sizeof(abs(x)) == sizeof x && sizeof(max(x, 1.0)) == sizeof(double));
    sincos(y, &sine, &cosine);
    write_row(out, sqrt(x), rsqrt(x), cbrt(y), exp(y), exp2(y), expm1(y), log(x), log2(x), log1p(x), pow(x, y),
              pow(y, 3), sine, cosine, tanh(y), atan2(y, x), asin(x), erf(y), lgamma(x), hypot(x, y), fmod(y, x),
              abs(y), floor(y), rint(y), fma(x, y, x), copysign(x, y), sinpi(y), cospi(y), erf(erfinv(2 * x - 1)),
              normcdf(normcdfinv(x)), erfcx(y), cyl_bessel_i0(y));
}

__global__ void fast_forms(const float* xs, float* out) {
    float x = xs[threadIdx.x];
    write_row(out, __expf(x), __logf(x), __log2f(x), __sinf(x), __cosf(x), __powf(x, 1.5f), __fdividef(1, x),
              __saturatef(3 * x - 1), rsqrtf(x), __frcp_rn(x), __fsqrt_rn(x), norm3df(x, 1, 2));
}

__global__ void min_max(const float* xs, const float* ys, float* out) {
    float x = xs[threadIdx.x], y = ys[threadIdx.x];
    write_row(out, fminf(x, y), fmaxf(x, y), min(x, y), max(x, double(y)));
}

__global__ void mixed_min_max(int negative, unsigned small, long long wide, long long* out) {
    write_row(out, min(negative, 2), min(negative, small), max(negative, small), min(wide, -1ll), abs(wide));
}

__global__ void directed(float one, float tiny, int odd, float* out) {
    float above = one + 0x1p-12f;
    write_row(out, __fadd_rn(one, tiny), __fadd_ru(one, tiny), __fadd_rd(-one, -tiny), __fadd_rz(one, -tiny),
              __int2float_rd(odd), __int2float_ru(odd), __fadd_rn(__fmul_rn(above, above), -one),
              __fmaf_rn(above, above, -one), one + tiny);
}

__global__ void to_integers(const float* xs, long long* out) {
    float x = xs[threadIdx.x];
    write_row(out, __float2int_rn(x), __float2int_rz(x), __float2int_ru(x), __float2int_rd(x), __float2uint_rz(x));
}

__global__ void bits(const unsigned* xs, const unsigned* ys, unsigned* out) {
    unsigned x = xs[threadIdx.x], y = ys[threadIdx.x];
    unsigned long long wide = (unsigned long long)x << 32 | y;
    write_row(out, __popc(x), __popcll(wide), __clz(x), __clzll(wide), __ffs(x), __ffsll(wide), __brev(x),
              __brevll(wide) >> 32, __umulhi(x, y), __mulhi(x, y), __umul64hi(wide, wide), __umul24(x, y),
              __byte_perm(x, y, 0x7250), __funnelshift_l(x, y, 37), __funnelshift_r(x, y, 5), __usad(x, y, 1),
              __dp4a(x, y, 1u), __float_as_uint(fabsf(__uint_as_float(x & 0xbfffffff))));
}

__global__ void classify(const float* xs, int* out) {
    float x = xs[threadIdx.x];
    write_row(out, !!__isnanf(x), !!__isinf(x), !!__finitef(x), !!__signbit(x), __nv_bswap32(__float_as_uint(x)));
}
