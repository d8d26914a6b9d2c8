// Kernels as one writes them for a GPU. kernels.cl has the same ones in OpenCL C.

extern "C" __global__ void triad(const float* x, const float* y, float* out, int n) {
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) out[i] = x[i] + 3 * y[i];
}

extern "C" __global__ void gelu(const float* x, float* out, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) {
        float v = x[i];
        out[i] = 0.5f * v * (1 + tanhf(0.7978845608f * (v + 0.044715f * v * v * v)));
    }
}

extern "C" __global__ void naive_matmul(const float* a, const float* b, float* out, int n) {
    int row = blockIdx.y * blockDim.y + threadIdx.y, column = blockIdx.x * blockDim.x + threadIdx.x;
    if (row >= n || column >= n) return;
    float sum = 0;
    for (int k = 0; k < n; ++k) sum += a[row * n + k] * b[k * n + column];
    out[row * n + column] = sum;
}

extern "C" __global__ void tiled_matmul(const float* a, const float* b, float* out, int n) {
    __shared__ float left[16][16], right[16][16];
    int x = threadIdx.x, y = threadIdx.y, row = blockIdx.y * 16 + y, column = blockIdx.x * 16 + x;
    float sum = 0;
    for (int start = 0; start < n; start += 16) {
        left[y][x] = a[row * n + start + x];
        right[y][x] = b[(start + y) * n + column];
        __syncthreads();
        for (int k = 0; k < 16; ++k) sum += left[y][k] * right[k][x];
        __syncthreads();
    }
    out[row * n + column] = sum;
}

// A block for each row, with a tree reduction.
extern "C" __global__ void gemv(const float* a, const float* x, float* out, int n) {
    __shared__ float partial[256];
    int t = threadIdx.x, row = blockIdx.x;
    float sum = 0;
    for (int i = t; i < n; i += blockDim.x) sum += a[row * n + i] * x[i];
    partial[t] = sum;
    __syncthreads();
    for (int step = blockDim.x / 2; step > 0; step /= 2) {
        if (t < step) partial[t] += partial[t + step];
        __syncthreads();
    }
    if (t == 0) out[row] = partial[0];
}

extern "C" __global__ void softmax(const float* x, float* out, int n) {
    __shared__ float partial[256];
    int t = threadIdx.x;
    x += blockIdx.x * n;
    out += blockIdx.x * n;
    float largest = -INFINITY, sum = 0;
    for (int i = t; i < n; i += blockDim.x) largest = fmaxf(largest, x[i]);
    partial[t] = largest;
    __syncthreads();
    for (int step = blockDim.x / 2; step > 0; step /= 2) {
        if (t < step) partial[t] = fmaxf(partial[t], partial[t + step]);
        __syncthreads();
    }
    largest = partial[0];
    __syncthreads();
    for (int i = t; i < n; i += blockDim.x) sum += out[i] = expf(x[i] - largest);
    partial[t] = sum;
    __syncthreads();
    for (int step = blockDim.x / 2; step > 0; step /= 2) {
        if (t < step) partial[t] += partial[t + step];
        __syncthreads();
    }
    sum = partial[0];
    for (int i = t; i < n; i += blockDim.x) out[i] /= sum;
}

extern "C" __global__ void stencil(const float* x, float* out, int n) {
    int column = blockIdx.x * blockDim.x + threadIdx.x, row = blockIdx.y * blockDim.y + threadIdx.y;
    if (column < 1 || row < 1 || column >= n - 1 || row >= n - 1) return;
    int i = row * n + column;
    out[i] = 0.2f * (x[i] + x[i - 1] + x[i + 1] + x[i - n] + x[i + n]);
}

// A warp for each row.
extern "C" __global__ void warp_gemv(const float* a, const float* x, float* out, int n) {
    int lane = threadIdx.x % 32, row = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
    const float4 *weights = (const float4*)(a + row * n), *values = (const float4*)x;
    float sum = 0;
    for (int i = lane; i < n / 4; i += 32) {
        float4 w = weights[i], v = values[i];
        sum += w.x * v.x + w.y * v.y + w.z * v.z + w.w * v.w;
    }
    for (int offset = 16; offset > 0; offset /= 2) sum += __shfl_down_sync(~0u, sum, offset);
    if (lane == 0) out[row] = sum;
}
