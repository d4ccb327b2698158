// `attend_to_split` in f32, for which tensor cores would round too much.
#if !IS_BF16

// The lanes that read one token's value together.
constexpr int VALUE_LANES = SLICE > 128 ? 32 : SLICE > 64 ? 16 : SLICE > 32 ? 8 : 4;

// Lanes 4 apart hold parts of the same eight scores. Each exchange halves those that a lane keeps,
// until it has the whole of number lane / 4.
HELPER float own_score(Eight parts) {
    UNROLLED for (int half = 4; half > 0; half /= 2) {
        const bool is_upper = threadIdx.x & 4 * half;
        UNROLLED for (int i = 0; i < 4; i++) {
            if (i >= half) continue;
            const float low = parts.at[i], high = parts.at[i + half];
            parts.at[i] = (is_upper ? high : low)
                          + __shfl_xor_sync(ALL_LANES, is_upper ? low : high, 4 * half);
        }
    }
    return parts.at[0];
}

KERNEL attend_to_split(float* parts, float* log_totals, const Element* keys, const Element* values,
                       Offset block_stride, const Element* qkv, const Query* queries, float scale,
                       float soft_cap, int window) {
    const Query query = queries[blockIdx.x];
    const int lane = threadIdx.x, split = blockIdx.z;
    const int first_head = blockIdx.y / SLICES * HEADS, slice = blockIdx.y % SLICES * SLICE;
    const int first_start = window_start(query, window) + split * WARP;
    if (first_start >= query.length) return;

    __shared__ float q[HEADS * WIDTH], weights[HEADS][WARP];
    for (int i = lane; i < HEADS * WIDTH; i += WARP)
        q[i] = widen(qkv[Offset(query.row) * QKV_WIDTH + first_head * WIDTH + i]) * scale;
    __syncwarp();

    const int key_value_head = first_head / (QUERY_HEADS / KEY_VALUE_HEADS);
    const int scored = lane % 4 * 8 + lane / 4, column = slice + lane % VALUE_LANES * 8;
    float top[HEADS], total[HEADS] = {};
    Eight output[HEADS] = {};
    UNROLLED for (int h = 0; h < HEADS; h++) top[h] = MINUS_INFINITY;

    for (int start = first_start; start < query.length; start += gridDim.z * WARP) {
        const Offset tile = query.table[start / WARP] * block_stride + key_value_head * WARP;
        // The places that the query sees. Later ones were never written, and may hold NaN.
        const int first = query.length - window - start, last = query.length - 1 - start;

        // A lane has eight tokens, and every eighth feature of them.
        Eight scores[HEADS] = {};
        _Pragma("unroll 8") for (int step = 0; step < WIDTH / 8; step++) {
            const Eight key = load(keys + tile * WIDTH + 8 * (step * WARP + lane));
            UNROLLED for (int h = 0; h < HEADS; h++) {
                const float feature = q[h * WIDTH + 8 * step + lane / 4];
                UNROLLED for (int i = 0; i < 8; i++) scores[h].at[i] += feature * key.at[i];
            }
        }
        UNROLLED for (int h = 0; h < HEADS; h++) {
            const float unmasked = soft_capped(own_score(scores[h]), soft_cap);
            const float score = first <= scored && scored <= last ? unmasked : MINUS_INFINITY;
            const float new_top = fmaxf(top[h], warp_max(score));
            const float fade = expf(top[h] - new_top), weight = expf(score - new_top);
            top[h] = new_top;
            total[h] = total[h] * fade + weight;
            UNROLLED for (int i = 0; i < 8; i++) output[h].at[i] *= fade;
            weights[h][scored] = weight;
        }
        __syncwarp();

        // A lane has eight features, of every (B / VALUE_LANES)-th token.
        _Pragma("unroll 8") for (int step = 0; step < VALUE_LANES; step++) {
            const int token = (step * WARP + lane) / VALUE_LANES;
            const Offset slot = tile + min(token, last);
            const Eight value = load(values + slot * VALUE_WIDTH + min(column, VALUE_WIDTH - 8));
            UNROLLED for (int h = 0; h < HEADS; h++) {
                const float weight = weights[h][token];
                UNROLLED for (int i = 0; i < 8; i++) output[h].at[i] += weight * value.at[i];
            }
        }
        __syncwarp();
    }

    UNROLLED for (int h = 0; h < HEADS; h++) {
        const float sum = warp_sum(total[h]);
        UNROLLED for (int i = 0; i < 8; i++) {
            UNROLLED for (int lanes = WARP / 2; lanes >= VALUE_LANES; lanes /= 2)
                output[h].at[i] += __shfl_xor_sync(ALL_LANES, output[h].at[i], lanes);
            output[h].at[i] *= 1.0f / sum;
        }
        const Offset part = (Offset(blockIdx.x) * QUERY_HEADS + first_head + h) * gridDim.z + split;
        if (slice + 8 * lane < VALUE_WIDTH) store(parts + part * VALUE_WIDTH + column, output[h]);
        if (lane == 0) log_totals[part] = top[h] + logf(sum);
    }
}

#endif
