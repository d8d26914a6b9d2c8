// A BERT encoder with mean pooling, in float32. HIDDEN and HEADS come from the compile's options.
//
// A graph's launch shapes are fixed, but texts differ in length. So a batch's tokens come packed end to end,
// text i has the tokens from starts[i] to starts[i + 1], and kernels stride over as many as there are.
// Padding costs nothing and needs no mask.

constexpr int WARP = 32;
constexpr int PER_LANE = HIDDEN / WARP;
constexpr int HEAD_SIZE = HIDDEN / HEADS;

__device__ float warp_sum(float value) {
    for (int distance = WARP / 2; distance; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
    return value;
}

// A warp normalises one token, of which each lane has every 32nd value.
__device__ void layer_norm(float (&values)[PER_LANE], const float* gain, const float* bias, float epsilon,
                           float* out) {
    float sum = 0, squares = 0;
    for (int i = 0; i < PER_LANE; ++i) sum += values[i];
    const float mean = warp_sum(sum) / HIDDEN;
    for (int i = 0; i < PER_LANE; ++i) squares += (values[i] - mean) * (values[i] - mean);
    const float scale = rsqrtf(warp_sum(squares) / HIDDEN + epsilon);
    for (int i = 0; i < PER_LANE; ++i) {
        const int at = i * WARP + threadIdx.x;
        out[at] = (values[i] - mean) * scale * gain[at] + bias[at];
    }
}

__device__ int text_of(int token, const int* starts) {
    int text = 0;
    while (starts[text + 1] <= token) ++text;
    return text;
}

// Blocks of one warp. `positions` includes the embedding of token type 0.
extern "C" __global__ void embed(const int* ids, const int* starts, int texts, const float* words,
                                 const float* positions, const float* gain, const float* bias, float epsilon,
                                 float* out) {
    for (int token = blockIdx.x; token < starts[texts]; token += gridDim.x) {
        const int text = text_of(token, starts), position = token - starts[text];
        const float* word = words + size_t(ids[token]) * HIDDEN;
        float values[PER_LANE];
        for (int i = 0; i < PER_LANE; ++i) {
            const int at = i * WARP + threadIdx.x;
            values[i] = word[at] + positions[position * HIDDEN + at];
        }
        layer_norm(values, gain, bias, epsilon, out + size_t(token) * HIDDEN);
    }
}

// state = layer_norm(state + update), in blocks of one warp.
extern "C" __global__ void add_and_norm(float* state, const float* update, const int* tokens, const float* gain,
                                        const float* bias, float epsilon) {
    for (int token = blockIdx.x; token < *tokens; token += gridDim.x) {
        const size_t first = size_t(token) * HIDDEN;
        float values[PER_LANE];
        for (int i = 0; i < PER_LANE; ++i) {
            const size_t at = first + i * WARP + threadIdx.x;
            values[i] = state[at] + update[at];
        }
        layer_norm(values, gain, bias, epsilon, state + first);
    }
}

constexpr int TILE_ROWS = 32, TILE_COLUMNS = 128, TILE_DEPTH = 32;
constexpr int THREAD_ROWS = 4, THREAD_COLUMNS = 8;
constexpr int TILE_THREADS = TILE_ROWS / THREAD_ROWS * (TILE_COLUMNS / THREAD_COLUMNS);

// out = x @ weight + bias, then GELU if asked. Block x has 128 columns, and strides over tiles of 32 tokens.
extern "C" __global__ void __launch_bounds__(TILE_THREADS)
    linear(const float* __restrict__ x, const float* __restrict__ weight, const float* __restrict__ bias,
           float* __restrict__ out, const int* tokens, int depth, int columns, bool gelu) {
    __shared__ __align__(32) float x_tile[TILE_ROWS][TILE_DEPTH];
    __shared__ __align__(32) float weight_tile[TILE_DEPTH][TILE_COLUMNS];
    const int rows = *tokens, left = blockIdx.x * TILE_COLUMNS;
    const int row = threadIdx.x / (TILE_COLUMNS / THREAD_COLUMNS) * THREAD_ROWS;
    const int column = threadIdx.x % (TILE_COLUMNS / THREAD_COLUMNS) * THREAD_COLUMNS;

    for (int top = blockIdx.y * TILE_ROWS; top < rows; top += gridDim.y * TILE_ROWS) {
        float sums[THREAD_ROWS][THREAD_COLUMNS] = {};
        for (int front = 0; front < depth; front += TILE_DEPTH) {
            for (int i = 4 * threadIdx.x; i < TILE_ROWS * TILE_DEPTH; i += 4 * TILE_THREADS) {
                const int r = i / TILE_DEPTH, k = i % TILE_DEPTH;
                *(float4*)&x_tile[r][k] = top + r < rows ? *(const float4*)&x[size_t(top + r) * depth + front + k]
                                                         : make_float4(0, 0, 0, 0);
            }
            for (int i = 4 * threadIdx.x; i < TILE_DEPTH * TILE_COLUMNS; i += 4 * TILE_THREADS) {
                const int k = i / TILE_COLUMNS, c = i % TILE_COLUMNS;
                *(float4*)&weight_tile[k][c] = *(const float4*)&weight[(front + k) * columns + left + c];
            }
            __syncthreads();
            if (top + row < rows)
                for (int k = 0; k < TILE_DEPTH; ++k)
                    for (int r = 0; r < THREAD_ROWS; ++r)
                        for (int c = 0; c < THREAD_COLUMNS; ++c)
                            sums[r][c] += x_tile[row + r][k] * weight_tile[k][column + c];
            __syncthreads();
        }
#pragma unroll
        for (int r = 0; r < THREAD_ROWS; ++r)
            if (top + row + r < rows)
#pragma unroll
                for (int c = 0; c < THREAD_COLUMNS; ++c) {
                    const float value = sums[r][c] + bias[left + column + c];
                    out[size_t(top + row + r) * columns + left + column + c] =
                        gelu ? 0.5f * value * (1 + erff(value * 0.70710678f)) : value;
                }
    }
}

// A thread per token and head (blockIdx.y), with the softmax kept as a running maximum and sum.
// Each token's row of `qkv` is its query, key and value.
extern "C" __global__ void attend(const float* __restrict__ qkv, const int* starts, int texts,
                                  float* __restrict__ out) {
    constexpr int PARTS = 8;  // separate sums, which need not wait for each other
    const int head = blockIdx.y * HEAD_SIZE, stride = gridDim.x * blockDim.x;
    for (int token = blockIdx.x * blockDim.x + threadIdx.x; token < starts[texts]; token += stride) {
        const int text = text_of(token, starts);
        float query[HEAD_SIZE], mixed[HEAD_SIZE] = {}, highest = -INFINITY, total = 0;
        for (int i = 0; i < HEAD_SIZE; ++i) query[i] = qkv[size_t(token) * 3 * HIDDEN + head + i] * rsqrtf(HEAD_SIZE);
        for (int other = starts[text]; other < starts[text + 1]; ++other) {
            const float* key = qkv + size_t(other) * 3 * HIDDEN + HIDDEN + head;
            float parts[PARTS] = {}, score = 0;
            for (int i = 0; i < HEAD_SIZE; i += PARTS)
                for (int j = 0; j < PARTS; ++j) parts[j] += query[i + j] * key[i + j];
            for (int j = 0; j < PARTS; ++j) score += parts[j];
            const float ratio = expf(-fabsf(score - highest));
            const float fade = score > highest ? ratio : 1, share = score > highest ? 1 : ratio;
            for (int i = 0; i < HEAD_SIZE; ++i) mixed[i] = mixed[i] * fade + share * key[HIDDEN + i];
            total = total * fade + share;
            highest = fmaxf(highest, score);
        }
        for (int i = 0; i < HEAD_SIZE; ++i) out[size_t(token) * HIDDEN + head + i] = mixed[i] / total;
    }
}

// A warp per text: the mean of its tokens, scaled to unit length.
extern "C" __global__ void pool(const float* state, const int* starts, float* out) {
    float sums[PER_LANE] = {}, squares = 0;
    for (int token = starts[blockIdx.x]; token < starts[blockIdx.x + 1]; ++token)
        for (int i = 0; i < PER_LANE; ++i) sums[i] += state[size_t(token) * HIDDEN + i * WARP + threadIdx.x];
    for (int i = 0; i < PER_LANE; ++i) squares += sums[i] * sums[i];
    const float scale = 1 / fmaxf(sqrtf(warp_sum(squares)), 1e-12f);
    for (int i = 0; i < PER_LANE; ++i) out[blockIdx.x * HIDDEN + i * WARP + threadIdx.x] = sums[i] * scale;
}
