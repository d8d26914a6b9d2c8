// The kernels of kernels.cu, in OpenCL C.

kernel void triad(global const float* x, global const float* y, global float* out, int n) {
    for (int i = get_global_id(0); i < n; i += get_global_size(0)) out[i] = x[i] + 3 * y[i];
}

kernel void gelu(global const float* x, global float* out, int n) {
    int i = get_global_id(0);
    if (i < n) {
        float v = x[i];
        out[i] = 0.5f * v * (1 + tanh(0.7978845608f * (v + 0.044715f * v * v * v)));
    }
}

kernel void naive_matmul(global const float* a, global const float* b, global float* out, int n) {
    int row = get_global_id(1), column = get_global_id(0);
    if (row >= n || column >= n) return;
    float sum = 0;
    for (int k = 0; k < n; ++k) sum += a[row * n + k] * b[k * n + column];
    out[row * n + column] = sum;
}

kernel void tiled_matmul(global const float* a, global const float* b, global float* out, int n) {
    local float left[16][16], right[16][16];
    int x = get_local_id(0), y = get_local_id(1), row = get_group_id(1) * 16 + y, column = get_group_id(0) * 16 + x;
    float sum = 0;
    for (int start = 0; start < n; start += 16) {
        left[y][x] = a[row * n + start + x];
        right[y][x] = b[(start + y) * n + column];
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int k = 0; k < 16; ++k) sum += left[y][k] * right[k][x];
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    out[row * n + column] = sum;
}

// A block for each row, with a tree reduction.
kernel void gemv(global const float* a, global const float* x, global float* out, int n) {
    local float partial[256];
    int t = get_local_id(0), row = get_group_id(0);
    float sum = 0;
    for (int i = t; i < n; i += get_local_size(0)) sum += a[row * n + i] * x[i];
    partial[t] = sum;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int step = get_local_size(0) / 2; step > 0; step /= 2) {
        if (t < step) partial[t] += partial[t + step];
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    if (t == 0) out[row] = partial[0];
}

kernel void softmax(global const float* x, global float* out, int n) {
    local float partial[256];
    int t = get_local_id(0);
    x += get_group_id(0) * n;
    out += get_group_id(0) * n;
    float largest = -INFINITY, sum = 0;
    for (int i = t; i < n; i += get_local_size(0)) largest = fmax(largest, x[i]);
    partial[t] = largest;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int step = get_local_size(0) / 2; step > 0; step /= 2) {
        if (t < step) partial[t] = fmax(partial[t], partial[t + step]);
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    largest = partial[0];
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int i = t; i < n; i += get_local_size(0)) sum += out[i] = exp(x[i] - largest);
    partial[t] = sum;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int step = get_local_size(0) / 2; step > 0; step /= 2) {
        if (t < step) partial[t] += partial[t + step];
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    sum = partial[0];
    for (int i = t; i < n; i += get_local_size(0)) out[i] /= sum;
}

kernel void stencil(global const float* x, global float* out, int n) {
    int column = get_global_id(0), row = get_global_id(1);
    if (column < 1 || row < 1 || column >= n - 1 || row >= n - 1) return;
    int i = row * n + column;
    out[i] = 0.2f * (x[i] + x[i - 1] + x[i + 1] + x[i - n] + x[i + n]);
}

// PoCL has no shuffles, so the 32 work-items of a row add up their sums through local memory.
kernel void warp_gemv(global const float* a, global const float* x, global float* out, int n) {
    local float partial[256];
    int t = get_local_id(0), lane = t % 32, row = get_global_id(0) / 32;
    global const float4 *weights = (global const float4*)(a + row * n), *values = (global const float4*)x;
    float sum = 0;
    for (int i = lane; i < n / 4; i += 32) {
        float4 w = weights[i], v = values[i];
        sum += w.x * v.x + w.y * v.y + w.z * v.z + w.w * v.w;
    }
    partial[t] = sum;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int offset = 16; offset > 0; offset /= 2) {
        if (lane < offset) partial[t] += partial[t + offset];
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    if (lane == 0) out[row] = partial[t];
}
