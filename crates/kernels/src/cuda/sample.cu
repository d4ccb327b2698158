// Draws one token for each row of logits, without sorting. A block for each row.

// A temperature of 0 is greedy, and a top_k of 0 is none.
struct Draw { double temperature, top_k, top_p, uniform; };
struct Sampled { float token, log_prob, entropy; };

HELPER float kept_weight(const Row& row, int token, float floor) {
    const float weight = token < row.len ? expf(log_weight(row, token)) : 0.0f;
    return weight >= floor ? weight : 0.0f;
}

// The highest weight in [0, 1] such that those at or above it come to `wanted`, in number or in
// mass. Such floats order as their thirty low bits do, and each pass settles three of them.
HELPER float highest_floor(const Row& row, float wanted, bool by_mass) {
    unsigned floor = 0;
    for (int shift = 27; shift >= 0; shift -= 3) {
        float kept[7] = {};
        EACH_TOKEN(row.len) {
            const float weight = expf(log_weight(row, token));
            UNROLLED for (unsigned digit = 1; digit < 8; digit++)
                if (weight >= __uint_as_float(floor | digit << shift))
                    kept[digit - 1] += by_mass ? weight : 1.0f;
        }
        unsigned highest = 0;
        UNROLLED for (unsigned digit = 1; digit < 8; digit++)
            if (block_sum(kept[digit - 1]) >= wanted) highest = digit;
        floor |= highest << shift;
    }
    return __uint_as_float(floor);
}

HELPER float floor_of(const Row& row, const Draw& draw) {
    const float floor = draw.top_k > 0 ? highest_floor(row, draw.top_k, false) : 0.0f;
    if (draw.top_p >= 1) return floor;
    float mass = 0;
    EACH_TOKEN(row.len) mass += kept_weight(row, token, floor);
    return fmaxf(floor, highest_floor(row, block_sum(mass) * float(draw.top_p), true));
}

// The sum over this lane and those before it.
HELPER double running_sum(double x) {
    UNROLLED for (int lanes = 1; lanes < WARP; lanes *= 2) {
        const double before = __shfl_up_sync(ALL_LANES, x, lanes);
        if (threadIdx.x % WARP >= lanes) x += before;
    }
    return x;
}

// Lays the lanes' masses end to end, finds the one that holds `point`, and makes `point` relative to
// its start. That is the last that has mass and starts at or before the point, so that rounding
// cannot choose a token that has none.
HELPER int lane_at(double& point, float mass) {
    const double start = running_sum(mass) - mass;
    const int lane = int(warp_max(mass > 0 && start <= point ? float(threadIdx.x % WARP) : 0.0f));
    point -= __shfl_sync(ALL_LANES, start, lane);
    return lane;
}

// In lane i of every warp, the kept mass of warp i's part of `run`.
HELPER float masses_of_parts(const Row& row, Run run, float floor) {
    const Run own = part_of(run, threadIdx.x / WARP);
    float mass = 0;
    _Pragma("unroll 4") for (int token = own.first + threadIdx.x % WARP; token < own.end; token += WARP)
        mass += kept_weight(row, token, floor);
    return across_warps(warp_sum(mass), 0);
}

// The token whose share of the kept mass, in the vocabulary's order, holds `uniform`. The search
// narrows to one warp's part at a time, so a block has at least two warps.
HELPER int token_at(const Softmax& all, float floor, double uniform) {
    Run run = {0, all.row.len};
    const float masses =
        floor > 0 ? masses_of_parts(all.row, run, floor) : across_warps(warp_sum(all.own_mass), 0);
    double point = uniform * __shfl_sync(ALL_LANES, running_sum(masses), WARP - 1);
    run = part_of(run, lane_at(point, masses));
    while (run.end - run.first > WARP)
        run = part_of(run, lane_at(point, masses_of_parts(all.row, run, floor)));
    return run.first + lane_at(point, kept_weight(all.row, run.first + threadIdx.x % WARP, floor));
}

HELPER int first_likeliest(const Row& row) {
    int first = row.len - 1;
    EACH_TOKEN(row.len) if (row.logits[token] == row.top) first = min(first, token);
    return int(-block_max(-float(first)));
}

// A logit with no probability. It is finite, since an entropy multiplies it by that probability.
constexpr float NEVER = -1e20f;

// The softmax over the padding ids alone.
struct Padding { float top, log_total, entropy; };

// Reads the padding ids' logits, and then masks them for the whole block.
HELPER Padding mask_padding(float* logits, const Offset* ids, int count, float scale) {
    float top = MINUS_INFINITY, total = 0, weighted = 0;
    for (int i = threadIdx.x; i < count; i += blockDim.x) top = fmaxf(top, logits[ids[i]]);
    top = block_max(top);
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
        const float exponent = (logits[ids[i]] - top) * scale, weight = expf(exponent);
        total += weight;
        weighted += weight * exponent;
        logits[ids[i]] = NEVER;
    }
    // The barriers in these sums also show each thread what the others have masked.
    total = block_sum(total);
    return {top, logf(total), logf(total) - block_sum(weighted) / total};
}

HELPER float log_sigmoid(float x) {
    return -fmaxf(-x, 0.0f) - logf(1.0f + expf(-fmaxf(x, -x)));
}

// The whole distribution first chooses between real tokens and padding, and then one of those.
HELPER Sampled with_padding(Sampled sampled, const Softmax& real, const Padding& padding) {
    const float odds =
        (real.row.top - padding.top) * real.row.scale + real.log_total - padding.log_total;
    const float log_real = log_sigmoid(odds), log_padding = log_sigmoid(-odds);
    const float entropy = expf(log_real) * (real.entropy - log_real) +
                          expf(log_padding) * (padding.entropy - log_padding);
    return {sampled.token, sampled.log_prob + log_real, entropy};
}

// The padding ids differ from each other. They are never drawn, but count in log-prob and entropy.
KERNEL LARGE_BLOCK sample(Sampled* sampled, float* logits, const Draw* draws, int vocabulary,
                          const Offset* padding_ids, int padding_count) {
    const Draw draw = draws[blockIdx.x];
    const bool is_greedy = draw.temperature == 0;
    const float scale = is_greedy ? 1.0f : 1.0f / float(draw.temperature);
    float* own_logits = logits + Offset(blockIdx.x) * vocabulary;
    const Padding padding =
        padding_count > 0 ? mask_padding(own_logits, padding_ids, padding_count, scale) : Padding{};
    const Softmax all = softmax(logits, vocabulary, scale);
    const Row& row = all.row;
    const int token =
        is_greedy ? first_likeliest(row) : token_at(all, floor_of(row, draw), draw.uniform);
    if (threadIdx.x > 0) return;
    const Sampled real = {float(token), log_weight(row, token) - all.log_total, all.entropy};
    sampled[blockIdx.x] = padding_count > 0 ? with_padding(real, all, padding) : real;
}
