// Attention of single tokens over one layer of the block cache.
//
// Given: QUERY_HEADS H, KEY_VALUE_HEADS G, WIDTH d and VALUE_WIDTH e, which 8 divides, and HEADS,
// which divides H / G. A block of the cache has keys [G, d, B] and values [G, B, e], and B is the
// size of a warp. The next block is `block_stride` keys, and as many values, further on.
//
// Between the two kernels here comes `attend_to_split`, of which each dtype has its own. Its grid is
// [N queries, H / HEADS * SLICES, S splits], of one warp each. A warp reads every S-th block of the
// window once for all its heads, and writes `parts` [N, H, S, e] and `log_totals` [N, H, S].

// A warp has registers for one slice of a value. The slices' warps compute the same `log_totals`.
constexpr int SLICE = VALUE_WIDTH < 256 ? VALUE_WIDTH : 256, SLICES = (VALUE_WIDTH + 255) / 256;

// One row of qkv, in four 64-bit words of which the first three are read by their low halves.
struct Query {
    alignas(8) int row;
    // B * block + place, or -1 for padding.
    alignas(8) int slot;
    // The tokens of its sequence, itself included, and 0 for padding.
    alignas(8) int length;
    // Its sequence's blocks, or null if it is only stored.
    Offset* table;
};
static_assert(sizeof(Query) == 32, "the host writes four words");

// The position at which the first block that a query sees begins. No earlier block is read.
HELPER int window_start(const Query& query, int window) {
    return max(query.length - window, 0) / WARP * WARP;
}

// A `cap` of 0 is none.
HELPER float soft_capped(float logit, float cap) {
    return cap > 0 ? cap * tanhf(logit / cap) : logit;
}

// A block for each query. Unless `cosines` is null, the row is normalised and rotated first. The
// cache's block is entered in the query's table, so the host need not upload a table that grows.
KERNEL store_in_cache(Element* keys, Element* values, Offset block_stride, Element* qkv,
                      const Query* queries, const float* cosines, const float* sines, int angles,
                      const Element* query_weight, const Element* key_weight, float eps, float offset) {
    const Query query = queries[blockIdx.x];
    const int slot = query.slot, place = slot % WARP;
    if (slot < 0) return;
    if (query.table && threadIdx.x == 0) query.table[(query.length - 1) / WARP] = slot / WARP;
    if (cosines) {
        rotate_row(qkv, nullptr, nullptr, query.row, cosines, sines, angles, query_weight,
                   key_weight, eps, offset);
        __syncthreads();
    }
    const Offset block = slot / WARP * block_stride;
    const Element* key = qkv + Offset(query.row) * QKV_WIDTH + QUERY_HEADS * WIDTH;
    const Element* value = key + KEY_VALUE_HEADS * WIDTH;
    for (int i = threadIdx.x; i < KEY_VALUE_HEADS * WIDTH; i += blockDim.x)
        keys[block * WIDTH + i * WARP + place] = key[i];
    for (int i = threadIdx.x; i < KEY_VALUE_HEADS * VALUE_WIDTH; i += blockDim.x)
        values[(block + i / VALUE_WIDTH * WARP + place) * VALUE_WIDTH + i % VALUE_WIDTH] = value[i];
}

// The grid is [N, H], of e threads each. Padding gets zeros. `sinks` is [H], or null. A sink counts
// as one more part, whose values are zero.
KERNEL merge_splits(Element* y, const float* parts, const float* log_totals, const Query* queries,
                    const float* sinks, int window, int splits) {
    const Query query = queries[blockIdx.x];
    const int blocks = (query.length - window_start(query, window) + WARP - 1) / WARP;
    const Offset first = (Offset(blockIdx.x) * QUERY_HEADS + blockIdx.y) * splits;
    const Offset end = first + min(splits, blocks);
    const float sink = sinks ? sinks[blockIdx.y] : MINUS_INFINITY;
    float top = sink;
    for (Offset part = first; part < end; part++) top = fmaxf(top, log_totals[part]);
    float total = expf(sink - top), sum = 0;
    for (Offset part = first; part < end; part++) {
        const float weight = expf(log_totals[part] - top);
        total += weight;
        sum += weight * parts[part * VALUE_WIDTH + threadIdx.x];
    }
    Element* to = y + (Offset(query.row) * QUERY_HEADS + blockIdx.y) * VALUE_WIDTH + threadIdx.x;
    store(to, query.length > 0 ? sum / total : 0.0f);
}
