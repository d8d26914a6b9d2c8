// What C++ leaves open, and code that has only ever run on a GPU counts on.
template <class T, class... Values>
__device__ void write_row(T* out, Values... values) {
    out += threadIdx.x * sizeof...(values);
    ((*out++ = values), ...);
}

template <class T>
struct Box {
    T value;
};

// The fence keeps the CPU from vector instructions, which happen to shift as a GPU does.
__global__ void shifts(const int* xs, const unsigned* amounts, long long* out) {
    __threadfence();
    int x = xs[threadIdx.x];
    unsigned n = amounts[threadIdx.x], up = x;
    Box<Box<unsigned>> down{{up}};
    up <<= n;
    down.value.value >>= n;
    write_row(out, (1u << n) - 1, 0xffffffffu >> n, x >> n, up, down.value.value, 1ull << 2 * n);
}

typedef unsigned short word;

template <class T>
__device__ void convert_generically(float x, long long* out) {
    out[0] = static_cast<T>(x), out[1] = (T)x, out[2] = T(x + 0.0f);
}

__global__ void conversions(const float* xs, int* ints, long long* out) {
    float x = xs[threadIdx.x];
    int initialised = x, assigned;
    const unsigned positive = x;
    Box<word> box, *pointer = &box;
    if (threadIdx.x < 99) assigned = double(x);
    pointer->value = x < 9 ? x : 9;
    ints[threadIdx.x] = x;
    write_row(out, (int)x, initialised, assigned, static_cast<unsigned>(x), positive, box.value, 0, 0, 0, 0, 0, 0);
    convert_generically<int>(x, out + 12 * threadIdx.x + 6);
    convert_generically<unsigned>(x, out + 12 * threadIdx.x + 9);
}

__device__ unsigned returned(float x) {
    if (x == x) {
        return x;
    }
    return 0;
}

__global__ void passed_conversions(const float* xs, long long* out) {
    float x = xs[threadIdx.x];
    write_row(out, returned(x), make_int2(0, x).y, make_uchar4(fminf(x, 255), 0, 0, 0).x);
}

namespace rng {
__device__ int next(int& state) { return ++state; }
__device__ int digits(int a, int b, int c) { return 100 * a + 10 * b + c; }
}
struct Point {
    int x, y;
    __device__ Point(int x, int y) : x(x), y(y) {}
};
struct Counter {
    int count;
    __device__ int draw() { return ++count; }
};

__global__ void argument_order(int seed, int* out) {
    using rng::next;
    int state = seed;
    Counter counter{seed};
    int2 pair = make_int2(next(state), 2 * next(state));
    Point named(next(state), next(state));
    Point drawn = Point(counter.draw(), counter.draw());
    int number = rng::digits(next(state), 0, next(state));
    write_row(out, pair.x, pair.y, named.x, named.y, drawn.x, drawn.y, number);
}

// Called with one buffer for both, each thread must see its own earlier store.
__global__ void butterfly(const float* x, float* y) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    y[2 * i] = x[2 * i] + x[2 * i + 1];
    y[2 * i + 1] = x[2 * i] - x[2 * i + 1];
}

// The last steps of a reduction, from before __syncwarp.
__global__ void lockstep_sum(const int* x, int* out) {
    __shared__ int partial[64];
    int t = threadIdx.x;
    partial[t] = x[t];
    __syncthreads();
    if (t < 32) {
        volatile int* v = partial;
        v[t] += v[t + 32], v[t] += v[t + 16], v[t] += v[t + 8], v[t] += v[t + 4], v[t] += v[t + 2], v[t] += v[t + 1];
    }
    if (t == 0) *out = partial[0];
}

template <class T>
struct SharedMemory {
    __device__ operator T*() {
        extern __shared__ __align__(8) int words[];
        return (T*)words;
    }
};

__global__ void shared_through_a_template(double* x) {
    extern __shared__ double rows[][8];
    double* flat = SharedMemory<double>();
    flat[threadIdx.x] = x[threadIdx.x];
    __syncthreads();
    x[threadIdx.x] = rows[threadIdx.x % 8][threadIdx.x / 8];
}

__global__ void divide(const int* divisors, int* out) {
    int divisor = divisors[threadIdx.x], quotient = out[threadIdx.x] / divisor;
    out[threadIdx.x] = divisor > 0 ? quotient : -7;
}
