#include <cuComplex.h>

namespace shapes {

enum class Turn : short { none = 0, half = -2 };
enum Axis { X, Y };

struct __align__(16) Placement {
    char tag;
    double scale;
    float2 shift;
    int ids[3];
};

namespace detail {
template <class T, int N>
__global__ void scale(T* x, T factor) {
    x[threadIdx.x] = x[threadIdx.x] * factor + N;
}
}  // namespace detail

__global__ void place(bool flag, Placement where, Turn turn, Axis axis, double* out) {
    where.scale += threadIdx.x;  // each thread has its own copy
    out += 4 * threadIdx.x;
    out[0] = where.tag + flag;
    out[1] = where.scale * static_cast<int>(turn);
    out[2] = axis == X ? where.shift.x : where.shift.y;
    out[3] = where.ids[threadIdx.x];
}

}  // namespace shapes

__global__ void vector_parameters(char tag, float4 a, uchar3 b, double2 c, short2 d, double* out) {
    out[0] = tag, out[1] = a.w, out[2] = b.z, out[3] = c.y, out[4] = d.y;
}

template <class... Types>
__device__ void write_layouts(int* out) {
    for (int number : {int(sizeof(Types) * 100 + alignof(Types))...}) *out++ = number;
}

__global__ void vector_layouts(int* out) {
    write_layouts<char1, char2, char3, uchar4, short2, ushort3, short4, int2, uint3, int4, float1, float2, float3,
                  float4, long2, longlong1, ulonglong2, longlong3, double2, double3, double4_16a, double4_32a,
                  dim3>(out);
}

// Stores through one type must be seen through another.
__global__ void punning(float* x, int* sign_bits) {
    float4* vectors = reinterpret_cast<float4*>(x);
    int i = threadIdx.x;
    sign_bits[i] = reinterpret_cast<int*>(x)[4 * i] < 0;
    float4 v = vectors[i];
    vectors[i] = make_float4(-v.w, v.z, v.y, v.x);
    sign_bits[i] += 2 * (reinterpret_cast<int*>(x)[4 * i] < 0);
}

__global__ void complex_fma(cuFloatComplex a, const cuDoubleComplex* x, cuDoubleComplex* y) {
    y[threadIdx.x] = cuCadd(cuCmul(cuComplexFloatToDouble(a), x[threadIdx.x]), cuConj(y[threadIdx.x]));
}

__constant__ float coefficients[3] = {1, 2, 3};
namespace stats {
__device__ int calls = 100;
}

__global__ void polynomial(float* x) {
    float v = x[threadIdx.x];
    x[threadIdx.x] = coefficients[0] + v * (coefficients[1] + v * coefficients[2]);
    atomicAdd(&stats::calls, 1);
}

__host__ __device__ int where_am_i() {
#ifdef __CUDA_ARCH__
    return __CUDA_ARCH__ >= 700;
#else
    return -1;
#endif
}

struct Shape {
    __device__ virtual int corners() const = 0;
    __device__ virtual ~Shape() {}
};
struct Triangle : Shape {
    __device__ int corners() const override { return 3; }
};
struct Square : Shape {
    __device__ int corners() const override { return 4; }
};

__global__ void objects(int* out) {
    Square square;
    Triangle triangle;
    Shape* shape = threadIdx.x % 2 ? static_cast<Shape*>(&square) : &triangle;
    auto twice = [&] { return 2 * shape->corners(); };
    out[threadIdx.x] = twice() + where_am_i();
}

__global__ void heap(int* out) {
    Shape* shape = threadIdx.x % 2 ? static_cast<Shape*>(new Square) : new Triangle;
    out[threadIdx.x] = shape->corners();
    delete shape;
}

// These names belong to the C library on the host, but are free in a kernel.
typedef unsigned long long uint64_t;
__device__ int index(int row) { return 2 * row; }
extern "C" __global__ void select(uint64_t* out) { out[threadIdx.x] = index(threadIdx.x); }
