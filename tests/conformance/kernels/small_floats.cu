#include <cuda_bf16.h>
#include <cuda_fp16.h>

template <class Small>
__global__ void widen(const Small* x, float* out) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    out[i] = x[i];
}

template <class Small>
__global__ void narrow(const float* x, Small* out, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = Small(x[i]);
}

template <class Small>
__global__ void arithmetic(const Small* xs, const Small* ys, Small scale, Small* out) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    Small x = xs[i], y = ys[i];
    out += 8 * i;
    out[0] = x + y;
    out[1] = __hsub(x, y);
    out[2] = x * scale;
    out[3] = __hfma(x, y, scale);
    out[4] = __hmax(x, y);
    out[5] = x < y ? -x : __habs(y);
    out[6] = __shfl_xor_sync(0xffffffff, x, 1);
    out[7] = hfloor(x);
}

template <class Pair, class Small>
__global__ void pairs(const Small* xs, const Small* ys, Small* products, float* dots, Small* count) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    Pair x = reinterpret_cast<const Pair*>(xs)[i], y = reinterpret_cast<const Pair*>(ys)[i];
    Pair product = __hmul2(x, __lowhigh2highlow(y));
    reinterpret_cast<Pair*>(products)[i] = product;
    dots[i] = __low2float(product) + __high2float(product);
    atomicAdd(count, Small(1));
}

__global__ void half_rounding(float x, double just_past_tie, half* out, int* whole) {
    out[0] = __float2half_rd(x);
    out[1] = __float2half_ru(x);
    out[2] = __float2half_rz(-x);
    out[3] = __float2half_rz(1e6f * x);
    out[4] = __double2half(just_past_tie);
    out[5] = __high2half(__floats2half2_rn(0, x));
    *whole = __half2int_rn(__float2half(2.5f * floorf(x)));
}
