// A block may have 1024 threads, and two such fill a multiprocessor if they have few registers.
#define LARGE_BLOCK __launch_bounds__(1024, 2)
// Several loads must be under way at once to use the memory's bandwidth.
#define EACH_TOKEN(len) \
    _Pragma("unroll 4") for (int token = threadIdx.x; token < (len); token += blockDim.x)

// One row of f32 logits [T, V], which a block shares. V may be odd, so loads are single.
struct Row {
    const float* logits;
    int len;
    // 1 / temperature.
    float scale;
    float top;
};

// At most 0.
HELPER float log_weight(const Row& row, int token) {
    return (row.logits[token] - row.top) * row.scale;
}

// The tokens from `first` to `end`.
struct Run { int first, end; };

// Cuts a run into one for each warp, in multiples of a warp's size. The last ones may be empty.
HELPER Run part_of(Run run, int warp) {
    const int len = (run.end - run.first + blockDim.x - 1) / blockDim.x * WARP;
    return {run.first + warp * len, min(run.first + (warp + 1) * len, run.end)};
}

// Over some tokens, of w = exp(e), w e and w w, where e = (logit - top) * scale.
struct Sums {
    float top, total, weighted, squared;

    __device__ void raise_top(float new_top, float scale) {
        const float shift = (top - new_top) * scale, fade = expf(shift);
        *this = {new_top, total * fade, (weighted + shift * total) * fade, squared * fade * fade};
    }
};

struct Softmax {
    Row row;
    float log_total, entropy, sum_pi_squared;
    // The weight of the tokens that this thread read, which are in its warp's part of the row.
    float own_mass;
};

// Reads the block's row once.
HELPER Softmax softmax(const float* logits, int vocabulary, float scale) {
    logits += Offset(blockIdx.x) * vocabulary;
    const Run run = part_of({0, vocabulary}, threadIdx.x / WARP);
    Sums sums = {logits[0]};
    for (int first = run.first + threadIdx.x % WARP; first < run.end; first += 8 * WARP) {
        float loaded[8], top = sums.top;
        UNROLLED for (int i = 0; i < 8; i++) {
            loaded[i] = logits[min(first + i * WARP, run.end - 1)];
            top = fmaxf(top, loaded[i]);
        }
        sums.raise_top(top, scale);
        UNROLLED for (int i = 0; i < 8; i++) {
            const float exponent = (loaded[i] - top) * scale;
            const float weight = first + i * WARP < run.end ? expf(exponent) : 0.0f;
            sums.total += weight;
            sums.weighted += weight * exponent;
            sums.squared += weight * weight;
        }
    }
    sums.raise_top(block_max(sums.top), scale);
    const float total = block_sum(sums.total), weighted = block_sum(sums.weighted);
    const float sum_pi_squared = block_sum(sums.squared) / (total * total);
    const Row row = {logits, vocabulary, scale, sums.top};
    return {row, logf(total), logf(total) - weighted / total, sum_pi_squared, sums.total};
}
