// A Llama decoder with a paged KV cache. It computes in float32, whatever the weights are stored as.
// HIDDEN, HEADS, KV_HEADS, HEAD_SIZE, LAYERS, TABLE_WIDTH and BFLOAT16 come from the compile's options.
//
// Each row of a batch is one token of one sequence, so prompts and decoding share a batch. The rows in use
// come first, and the kernels skip the padding. No sum depends on what else is in the batch.

constexpr int WARP = 32;
constexpr int BLOCK_TOKENS = WARP;
constexpr int QKV = (HEADS + 2 * KV_HEADS) * HEAD_SIZE;
constexpr unsigned ALL = ~0u;

struct Token {
    int id;        // -1: the one that was last sampled for its slot
    int position;  // -1: padding
    int slot;
};

struct Sample {
    int row;  // the token that it follows; -1: padding
    float temperature, top_p;
    float presence_penalty, frequency_penalty;
    float uniform;  // a random number from 0 to 1
    int index;      // its place in the answer
};

__device__ float warp_sum(float value) {
    for (int distance = WARP / 2; distance; distance /= 2) value += __shfl_xor_sync(ALL, value, distance);
    return value;
}

__device__ float warp_max(float value) {
    for (int distance = WARP / 2; distance; distance /= 2) value = fmaxf(value, __shfl_xor_sync(ALL, value, distance));
    return value;
}

// threadIdx.y, in a block that is one warp wide. After a shuffle, a compiler knows that all lanes agree on it.
__device__ int warp_index() { return __shfl_sync(ALL, threadIdx.y, 0); }

// One thread. counts[0] is the number of tokens, and counts[1] that of samples.
extern "C" __global__ void count_rows(const Token* tokens, const Sample* samples, int rows, int* counts) {
    int used = 0, sampled = 0;
    for (int row = 0; row < rows; ++row) used += tokens[row].position >= 0, sampled += samples[row].row >= 0;
    counts[0] = used, counts[1] = sampled;
}

// A matrix is stored as [output / 32][input / 2][output % 32] pairs, so a warp reads consecutive words.
#if BFLOAT16
using Pair = unsigned;
__device__ float2 unpack(Pair pair) { return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)}; }
#else
using Pair = float2;
__device__ float2 unpack(Pair pair) { return pair; }
#endif

// A warp for each token.
extern "C" __global__ void embed(const Token* tokens, const int* latest, const Pair* words, float* state) {
    const Token token = tokens[blockIdx.x];
    if (token.position < 0) return;
    const int id = token.id < 0 ? latest[token.slot] : token.id;
    for (int i = threadIdx.x; i < HIDDEN / 2; i += WARP) {
        const float2 pair = unpack(words[(size_t(id / WARP) * (HIDDEN / 2) + i) * WARP + id % WARP]);
        state[blockIdx.x * HIDDEN + 2 * i] = pair.x;
        state[blockIdx.x * HIDDEN + 2 * i + 1] = pair.y;
    }
}

// A warp for each row. With `samples`, it takes the rows that they follow.
extern "C" __global__ void rms_norm(const float* state, const Sample* samples, const int* rows, const float* gain,
                                    float epsilon, float* out) {
    if (blockIdx.x >= *rows) return;
    state += (samples ? samples[blockIdx.x].row : blockIdx.x) * HIDDEN;
    float squares = 0;
    for (int i = threadIdx.x; i < HIDDEN; i += WARP) squares += state[i] * state[i];
    const float scale = rsqrtf(warp_sum(squares) / HIDDEN + epsilon);
    for (int i = threadIdx.x; i < HIDDEN; i += WARP) out[blockIdx.x * HIDDEN + i] = state[i] * scale * gain[i];
}

constexpr int SPLITS = 4;

// out = x @ weight.T, or out += that. A block has ROWS rows and 32 outputs, and its warps split the inputs.
template <int ROWS>
__device__ void linear(const float* __restrict__ x, const Pair* __restrict__ weight, const int* rows, int inputs,
                       int outputs, bool add, float* __restrict__ out) {
    __shared__ float parts[SPLITS][ROWS][WARP];
    const int top = blockIdx.x * ROWS, used = min(*rows - top, ROWS), pairs = inputs / 2;
    if (used <= 0) return;
    const int warp = warp_index(), first = pairs * warp / SPLITS, end = pairs * (warp + 1) / SPLITS;
    weight += size_t(blockIdx.y) * pairs * WARP + threadIdx.x;
    const float* row[ROWS];
    for (int r = 0; r < ROWS; ++r) row[r] = x + size_t(top + min(r, used - 1)) * inputs;
    float sums[ROWS] = {};
#pragma unroll(ROWS < 4 ? 8 : 2)
    for (int i = first; i < end; ++i) {
        const float2 pair = unpack(weight[i * WARP]);
        for (int r = 0; r < ROWS; ++r) sums[r] = fmaf(row[r][2 * i + 1], pair.y, fmaf(row[r][2 * i], pair.x, sums[r]));
    }
    for (int r = 0; r < ROWS; ++r) parts[warp][r][threadIdx.x] = sums[r];
    __syncthreads();
    const int column = blockIdx.y * WARP + threadIdx.x;
    if (column >= outputs) return;
    for (int r = warp; r < used; r += SPLITS) {
        float* target = out + size_t(top + r) * outputs + column;
        float sum = 0;
        for (int part = 0; part < SPLITS; ++part) sum += parts[part][r][threadIdx.x];
        *target = add ? *target + sum : sum;
    }
}

#define LINEAR(ROWS)                                                                                           \
    extern "C" __global__ void __launch_bounds__(SPLITS* WARP) linear_##ROWS(                                  \
        const float* x, const Pair* weight, const int* rows, int inputs, int outputs, bool add, float* out) { \
        linear<ROWS>(x, weight, rows, inputs, outputs, add, out);                                              \
    }
LINEAR(1)
LINEAR(4)
LINEAR(8)

// A block of the cache is [layer][kv head][keys, values]. Keys are [element][token], and values the reverse.
constexpr int PAGE = BLOCK_TOKENS * HEAD_SIZE;

__device__ size_t page_of(int block, int layer, int kv_head) {
    return ((size_t(block) * LAYERS + layer) * KV_HEADS + kv_head) * 2 * PAGE;
}

// A warp for each token and head of `qkv`. It rotates the queries in place, and stores keys and values.
// `rotations` is [position][cosines, sines].
extern "C" __global__ void rotate_and_store(float* qkv, const Token* tokens, const int* tables,
                                            const float* rotations, int layer, float* cache) {
    constexpr int HALF = HEAD_SIZE / 2;
    const int position = tokens[blockIdx.x].position, head = blockIdx.y;
    if (position < 0) return;
    const int block = tables[blockIdx.x * TABLE_WIDTH + position / BLOCK_TOKENS], place = position % BLOCK_TOKENS;
    float* own = qkv + blockIdx.x * QKV + head * HEAD_SIZE;
    if (head >= HEADS + KV_HEADS) {
        float* value = cache + page_of(block, layer, head - HEADS - KV_HEADS) + PAGE + place * HEAD_SIZE;
        for (int i = threadIdx.x; i < HEAD_SIZE; i += WARP) value[i] = own[i];
        return;
    }
    for (int i = threadIdx.x; i < HALF; i += WARP) {
        const float cosine = rotations[position * HEAD_SIZE + i], sine = rotations[position * HEAD_SIZE + HALF + i];
        const float low = own[i] * cosine - own[HALF + i] * sine, high = own[HALF + i] * cosine + own[i] * sine;
        if (head < HEADS) {
            own[i] = low, own[HALF + i] = high;
        } else {
            float* key = cache + page_of(block, layer, head - HEADS) + place;
            key[i * BLOCK_TOKENS] = low, key[(HALF + i) * BLOCK_TOKENS] = high;
        }
    }
}

// A block for each token and head. Its warps share out the cache's blocks, each with a running softmax.
// A lane has one token while it scores, and every 32nd element while it mixes the values.
extern "C" __global__ void __launch_bounds__(SPLITS* WARP)
    attend(const float* __restrict__ qkv, const Token* tokens, const int* tables, const float* __restrict__ cache,
           int layer, float* __restrict__ out) {
    constexpr int PER_LANE = (HEAD_SIZE + WARP - 1) / WARP;
    __shared__ float shares[SPLITS][WARP], parts[SPLITS][PER_LANE * WARP], highests[SPLITS], totals[SPLITS];
    const int length = tokens[blockIdx.x].position + 1, head = blockIdx.y, lane = threadIdx.x, warp = warp_index();
    if (length <= 0) return;
    const float* query = qkv + blockIdx.x * QKV + head * HEAD_SIZE;
    float mixed[PER_LANE] = {}, highest = -INFINITY, total = 0;
    for (int index = warp; index * BLOCK_TOKENS < length; index += SPLITS) {
        const float* keys = cache + page_of(tables[blockIdx.x * TABLE_WIDTH + index], layer, head / (HEADS / KV_HEADS));
        const int used = min(length - index * BLOCK_TOKENS, BLOCK_TOKENS);
        float score = 0;
#pragma unroll 8
        for (int i = 0; i < HEAD_SIZE; ++i) score += query[i] * keys[i * BLOCK_TOKENS + lane];
        score = lane < used ? score * rsqrtf(HEAD_SIZE) : -INFINITY;
        const float raised = fmaxf(highest, warp_max(score)), fade = expf(highest - raised);
        shares[warp][lane] = expf(score - raised);
        total = total * fade + warp_sum(shares[warp][lane]);
        highest = raised;
        __syncwarp();
        for (int i = 0; i < PER_LANE; ++i) mixed[i] *= fade;
        for (int token = 0; token < used; ++token)
            for (int i = 0; i < PER_LANE; ++i)
                if (HEAD_SIZE % WARP == 0 || i * WARP + lane < HEAD_SIZE)
                    mixed[i] += shares[warp][token] * keys[PAGE + token * HEAD_SIZE + i * WARP + lane];
        __syncwarp();
    }
    for (int i = 0; i < PER_LANE; ++i) parts[warp][i * WARP + lane] = mixed[i];
    if (lane == 0) highests[warp] = highest, totals[warp] = total;
    __syncthreads();
    for (int i = warp * WARP + lane; i < HEAD_SIZE; i += SPLITS * WARP) {
        float sum = 0;
        highest = highests[0], total = 0;
        for (int part = 1; part < SPLITS; ++part) highest = fmaxf(highest, highests[part]);
        for (int part = 0; part < SPLITS; ++part) {
            const float fade = expf(highests[part] - highest);
            sum += fade * parts[part][i], total += fade * totals[part];
        }
        out[(blockIdx.x * HEADS + head) * HEAD_SIZE + i] = sum / total;
    }
}

// Each row of `both` is the gate's outputs and then the other projection's.
extern "C" __global__ void swiglu(const float* both, const int* rows, int width, float* out) {
    const int i = blockIdx.y * blockDim.x + threadIdx.x;
    if (blockIdx.x >= *rows || i >= width) return;
    const float* row = both + size_t(blockIdx.x) * 2 * width;
    out[size_t(blockIdx.x) * width + i] = row[i] / (1 + expf(-row[i])) * row[width + i];
}

constexpr int SAMPLE_THREADS = 256;

// Every thread gets the block's maximum or sum.
template <bool MAXIMUM>
__device__ float block_reduce(float value) {
    __shared__ float parts[SAMPLE_THREADS / WARP];
    value = MAXIMUM ? warp_max(value) : warp_sum(value);
    if (threadIdx.x % WARP == 0) parts[threadIdx.x / WARP] = value;
    __syncthreads();
    value = parts[0];
    for (int i = 1; i < SAMPLE_THREADS / WARP; ++i) value = MAXIMUM ? fmaxf(value, parts[i]) : value + parts[i];
    __syncthreads();
    return value;
}

__device__ float mass_from(const float* odds, int words, float least) {
    float mass = 0;
#pragma unroll 1
    for (int i = threadIdx.x; i < words; i += SAMPLE_THREADS) mass += odds[i] >= least ? odds[i] : 0;
    return mass;
}

// A block for each sample. It overwrites the logits. Even with NaNs among them, it chooses a valid id.
// `seen` is [slot][word]: how often an answer with penalties has had each word.
extern "C" __global__ void __launch_bounds__(SAMPLE_THREADS)
    sample(float* logits, int words, const Sample* samples, const Token* tokens, int* seen, int* latest, int* chosen) {
    __shared__ float masses[SAMPLE_THREADS];
    const Sample own = samples[blockIdx.x];
    if (own.row < 0) return;
    float* odds = logits + size_t(blockIdx.x) * words;
    const int slot = tokens[own.row].slot;
    const bool penalized = own.presence_penalty != 0 || own.frequency_penalty != 0;
    seen += size_t(slot) * words;
    if (penalized) {
#pragma unroll 1
        for (int i = threadIdx.x; i < words; i += SAMPLE_THREADS) {
            if (own.index == 0) seen[i] = 0;
            if (seen[i]) odds[i] -= own.presence_penalty + seen[i] * own.frequency_penalty;
        }
    }
    float best = -INFINITY;
    int id = 0;
#pragma unroll 1
    for (int i = threadIdx.x; i < words; i += SAMPLE_THREADS)
        if (odds[i] > best) best = odds[i], id = i;
    const float highest = block_reduce<true>(best);
    id = -block_reduce<true>(best == highest ? -id : -words);  // the first of equals

    if (own.temperature > 0) {
#pragma unroll 1
        for (int i = threadIdx.x; i < words; i += SAMPLE_THREADS) odds[i] = expf((odds[i] - highest) / own.temperature);
        // The highest cut that leaves top_p of the mass, bit by bit: positive floats sort as their bits do.
        unsigned cut = 0;
        if (own.top_p < 1) {
            const float wanted = own.top_p * block_reduce<false>(mass_from(odds, words, 0));
            for (unsigned bit = 1 << 29; bit; bit /= 2) {
                const float mass = block_reduce<false>(mass_from(odds, words, __uint_as_float(cut | bit)));
                if (mass >= wanted && mass > 0) cut |= bit;
            }
        }
        const float least = __uint_as_float(cut);
        masses[threadIdx.x] = mass_from(odds, words, least);
        float left = own.uniform * block_reduce<false>(masses[threadIdx.x]);
        if (threadIdx.x == 0) {
            int owner = 0;
            while (owner < SAMPLE_THREADS && left >= masses[owner]) left -= masses[owner++];
            for (int i = owner; owner < SAMPLE_THREADS && i < words && left >= 0; i += SAMPLE_THREADS)
                if (odds[i] >= least && odds[i] > 0) id = i, left -= odds[i];
        }
    }
    if (threadIdx.x == 0) {
        chosen[blockIdx.x] = latest[slot] = id;
        if (penalized) ++seen[id];
    }
}
