// `attend_to_split` in bf16, on tensor cores.
//
// In a product of a [8, 16] and b [16, 8], the lane 4 * line + quarter gives four values of a's row
// `line` and of b's column `line`, and gets columns 2 * quarter and the next of the sum's row `line`.
// The rows are query heads. Tokens and features may come in any order, so they come as loads suit.
#if IS_BF16

constexpr int STEPS = (WIDTH + 15) / 16, STRIPS = (SLICE + 63) / 64;

struct alignas(8) FourBf16 { unsigned pairs[2]; };

HELPER void add_product(float& even, float& odd, FourBf16 a, FourBf16 b) {
#ifdef __CUDA_ARCH__
    // The instruction has sixteen rows. The lower eight are zero.
    float unused[2];
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %8, %5, %8}, {%6, %7}, {%0, %1, %9, %9};"
        : "+f"(even), "+f"(odd), "=f"(unused[0]), "=f"(unused[1])
        : "r"(a.pairs[0]), "r"(a.pairs[1]), "r"(b.pairs[0]), "r"(b.pairs[1]), "r"(0), "f"(0.0f));
#else
    emulate_product(even, odd, a.pairs, b.pairs);
#endif
}

// Value `i` of each of four rows.
template <class Packed> HELPER FourBf16 column_of(const Packed* rows, int i) {
    const unsigned halves = i % 2 ? 0x7632 : 0x5410;
    return {{__byte_perm(rows[0].pairs[i / 2], rows[1].pairs[i / 2], halves),
             __byte_perm(rows[2].pairs[i / 2], rows[3].pairs[i / 2], halves)}};
}

HELPER FourBf16 narrow(const float* x) {
    return {{bf16_bits(x[0]) | bf16_bits(x[1]) << 16, bf16_bits(x[2]) | bf16_bits(x[3]) << 16}};
}

KERNEL attend_to_split(float* parts, float* log_totals, const Bf16* keys, const Bf16* values,
                       Offset block_stride, const Bf16* qkv, const Query* queries, float scale,
                       float soft_cap, int window) {
    const Query query = queries[blockIdx.x];
    const int line = threadIdx.x / 4, quarter = threadIdx.x % 4, split = blockIdx.z;
    const int first_start = window_start(query, window) + split * WARP;
    if (first_start >= query.length) return;
    const int first_head = blockIdx.y / SLICES * HEADS, slice = blockIdx.y % SLICES * SLICE;
    const int head = first_head + min(line, HEADS - 1);
    const int key_value_head = first_head / (QUERY_HEADS / KEY_VALUE_HEADS);

    FourBf16 q[STEPS] = {};
    UNROLLED for (int step = 0; step < STEPS; step++) {
        const int feature = 16 * step + 4 * quarter;
        const Bf16* from = qkv + Offset(query.row) * QKV_WIDTH + head * WIDTH + feature;
        if (feature < WIDTH) q[step] = *reinterpret_cast<const FourBf16*>(from);
    }

    float top = MINUS_INFINITY, total = 0;
    // Features slice + 64 * strip + 16 * quarter on.
    Eight output[STRIPS][2] = {};
    for (int start = first_start; start < query.length; start += gridDim.z * WARP) {
        const Offset tile = query.table[start / WARP] * block_stride + key_value_head * WARP;
        // The places that the query sees. Later ones were never written, and may hold NaN.
        const int first = query.length - window - start, last = query.length - 1 - start;

        // Tokens 8 * quarter on.
        float scores[8] = {};
        UNROLLED for (int step = 0; step < STEPS; step++) {
            const int feature = min(16 * step + 4 * quarter, WIDTH - 4);
            const Bf16* from = keys + tile * WIDTH + feature * WARP + 4 * line;
            FourBf16 key[4];
            UNROLLED for (int i = 0; i < 4; i++)
                key[i] = *reinterpret_cast<const FourBf16*>(from + i * WARP);
            UNROLLED for (int i = 0; i < 4; i++)
                add_product(scores[i], scores[4 + i], q[step], column_of(key, i));
        }
        EightBf16 value[STRIPS][8];
        UNROLLED for (int strip = 0; strip < STRIPS; strip++) {
            const int feature = min(slice + 64 * strip + 8 * line, VALUE_WIDTH - 8);
            const Bf16* from = values + tile * VALUE_WIDTH + feature;
            UNROLLED for (int i = 0; i < 8; i++)
                value[strip][i] = *reinterpret_cast<const EightBf16*>(
                    from + min(8 * quarter + i, last) * VALUE_WIDTH);
        }

        float new_top = top;
        UNROLLED for (int i = 0; i < 8; i++) {
            const bool is_seen = first <= 8 * quarter + i && 8 * quarter + i <= last;
            scores[i] = is_seen ? soft_capped(scores[i] * scale, soft_cap) : MINUS_INFINITY;
            new_top = fmaxf(new_top, scores[i]);
        }
        UNROLLED for (int lanes = 1; lanes < 4; lanes *= 2)
            new_top = fmaxf(new_top, __shfl_xor_sync(ALL_LANES, new_top, lanes));
        const float fade = expf(top - new_top);
        top = new_top;
        total *= fade;
        UNROLLED for (int i = 0; i < 8; i++) total += scores[i] = expf(scores[i] - top);

        UNROLLED for (int strip = 0; strip < STRIPS; strip++) {
            UNROLLED for (int i = 0; i < 8; i++) {
                float &even = output[strip][0].at[i] *= fade, &odd = output[strip][1].at[i] *= fade;
                UNROLLED for (int token = 0; token < 8; token += 4)
                    add_product(even, odd, narrow(scores + token), column_of(value[strip] + token, i));
            }
        }
    }

    UNROLLED for (int lanes = 1; lanes < 4; lanes *= 2)
        total += __shfl_xor_sync(ALL_LANES, total, lanes);
    if (line >= HEADS) return;
    const Offset part = (Offset(blockIdx.x) * QUERY_HEADS + head) * gridDim.z + split;
    if (quarter == 0) log_totals[part] = top + logf(total);
    UNROLLED for (int eight = 0; eight < 2 * STRIPS; eight++) {
        Eight& own = output[eight / 2][eight % 2];
        UNROLLED for (int i = 0; i < 8; i++) own.at[i] *= 1.0f / total;
        const int feature = slice + eight / 2 * 64 + 16 * quarter + eight % 2 * 8;
        if (feature < VALUE_WIDTH) store(parts + part * VALUE_WIDTH + feature, own);
    }
}

#endif
