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

constexpr int TILE_ROWS = 12, TILE_COLUMNS = 128, TILE_DEPTH = 128;

// out = x @ weight + bias, then GELU if asked. Block y has 128 columns, and strides over tiles of 12 tokens.
// A thread has one column. `weight` is stored as [column / 32][depth][column % 32], so a warp reads it in order.
extern "C" __global__ void __launch_bounds__(TILE_COLUMNS)
    linear(const float* __restrict__ x, const float* __restrict__ weight, const float* __restrict__ bias,
           float* __restrict__ out, const int* tokens, int depth, int columns, bool gelu) {
    __shared__ __align__(16) float tile[TILE_ROWS][TILE_DEPTH];
    const int rows = *tokens, column = blockIdx.y * TILE_COLUMNS + threadIdx.x;
    weight += size_t(column / WARP) * depth * WARP + column % WARP;

    for (int top = blockIdx.x * TILE_ROWS; top < rows; top += gridDim.x * TILE_ROWS) {
        float sums[TILE_ROWS] = {};
        for (int front = 0; front < depth; front += TILE_DEPTH) {
            for (int r = 0; r < TILE_ROWS; ++r) tile[r][threadIdx.x] = x[size_t(min(top + r, rows - 1)) * depth + front + threadIdx.x];
            __syncthreads();
#pragma unroll 4
            for (int k = 0; k < TILE_DEPTH; ++k) {
                const float factor = weight[(front + k) * WARP];
                for (int r = 0; r < TILE_ROWS; ++r) sums[r] += tile[r][k] * factor;
            }
            __syncthreads();
        }
#pragma unroll
        for (int r = 0; r < TILE_ROWS; ++r) {
            if (top + r >= rows) break;
            const float value = sums[r] + bias[column];
            out[size_t(top + r) * columns + column] = gelu ? 0.5f * value * (1 + erff(value * 0.70710678f)) : value;
        }
    }
}

// Blocks of one warp. Block (x, y, z) has head y of text z, and strides over that text's tokens. A thread has one
// token, and keeps its softmax as a running maximum and sum. Each token's row of `qkv` is its query, key and value.
extern "C" __global__ void attend(const float* __restrict__ qkv, const int* starts, float* __restrict__ out) {
    constexpr int KEYS = 4;  // are scored at once, so that their sums need not wait for each other
    const int head = blockIdx.y * HEAD_SIZE, first = starts[blockIdx.z], end = starts[blockIdx.z + 1];
    for (int top = first + blockIdx.x * WARP; top < end; top += gridDim.x * WARP) {
        const size_t token = min(top + int(threadIdx.x), end - 1);
        float query[HEAD_SIZE], mixed[HEAD_SIZE] = {}, highest = -INFINITY, total = 0;
        for (int i = 0; i < HEAD_SIZE; ++i) query[i] = qkv[token * 3 * HIDDEN + head + i] * rsqrtf(HEAD_SIZE);
        for (int other = first; other < end; other += KEYS) {
            const float* keys[KEYS];
            float shares[KEYS] = {}, raised = highest;
            for (int j = 0; j < KEYS; ++j) keys[j] = qkv + size_t(min(other + j, end - 1)) * 3 * HIDDEN + HIDDEN + head;
            for (int i = 0; i < HEAD_SIZE; ++i)
                for (int j = 0; j < KEYS; ++j) shares[j] += query[i] * keys[j][i];
            for (int j = 0; j < KEYS; ++j) raised = fmaxf(raised, shares[j]);
            const float fade = __expf(highest - raised);
            highest = raised, total *= fade;
            for (int j = 0; j < KEYS; ++j) total += shares[j] = other + j < end ? __expf(shares[j] - raised) : 0;
            for (int i = 0; i < HEAD_SIZE; ++i) {
                mixed[i] *= fade;
                for (int j = 0; j < KEYS; ++j) mixed[i] += shares[j] * keys[j][HIDDEN + i];
            }
        }
        if (top + threadIdx.x < end)
            for (int i = 0; i < HEAD_SIZE; ++i) out[token * HIDDEN + head + i] = mixed[i] / total;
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
