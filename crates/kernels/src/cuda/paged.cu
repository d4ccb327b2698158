// Attention of single tokens over one layer of the block cache.
//
// Given: QUERY_HEADS H, KEY_VALUE_HEADS G, WIDTH d, which 8 divides, and HEADS, which divides H / G.
// A block of the cache has keys [G, d, B] and values [G, B, d], and B is the size of a warp.
//
// Between the two kernels here comes `attend_to_split`, of which each dtype has its own. Its grid is
// [N queries, H / HEADS, S splits], of one warp each. A warp reads every S-th block of the context
// once for all its heads, and writes `parts` [N, H, S, d] and `log_totals` [N, H, S].

// One row of qkv, in four 64-bit words of which the first three are read by their low halves.
struct Query {
    alignas(8) int row;
    // B * block + place, or -1 for padding.
    alignas(8) int slot;
    // The tokens that it sees, itself included, and 0 for padding.
    alignas(8) int length;
    // Its sequence's blocks, or null if it is only stored.
    Offset* table;
};
static_assert(sizeof(Query) == 32, "the host writes four words");

// A block for each query. Unless `cosines` is null, the row is normalised and rotated first. The
// cache's block is entered in the query's table, so the host need not upload a table that grows.
KERNEL store_in_cache(Element* keys, Element* values, Offset block_stride, Element* qkv,
                      const Query* queries, const float* cosines, const float* sines,
                      const Element* query_weight, const Element* key_weight, float eps) {
    const Query query = queries[blockIdx.x];
    const int slot = query.slot, place = slot % WARP;
    if (slot < 0) return;
    if (query.table && threadIdx.x == 0) query.table[(query.length - 1) / WARP] = slot / WARP;
    if (cosines) {
        rotate_row(qkv, nullptr, nullptr, query.row, cosines, sines, query_weight, key_weight, eps);
        __syncthreads();
    }
    const Offset block = slot / WARP * block_stride;
    const Element* key = qkv + Offset(query.row) * QKV_WIDTH + QUERY_HEADS * WIDTH;
    const Element* value = key + KEY_VALUE_HEADS * WIDTH;
    for (int i = threadIdx.x; i < KEY_VALUE_HEADS * WIDTH; i += blockDim.x) {
        keys[block + i * WARP + place] = key[i];
        values[block + (i / WIDTH * WARP + place) * WIDTH + i % WIDTH] = value[i];
    }
}

// The grid is [N, H], of d threads each. Padding gets zeros.
KERNEL merge_splits(Element* y, const float* parts, const float* log_totals, const Query* queries,
                    int splits) {
    const Query query = queries[blockIdx.x];
    const Offset first = (Offset(blockIdx.x) * QUERY_HEADS + blockIdx.y) * splits;
    const Offset end = first + min(splits, (query.length + WARP - 1) / WARP);
    float top = MINUS_INFINITY, total = 0, sum = 0;
    for (Offset part = first; part < end; part++) top = fmaxf(top, log_totals[part]);
    for (Offset part = first; part < end; part++) {
        const float weight = expf(log_totals[part] - top);
        total += weight;
        sum += weight * parts[part * WIDTH + threadIdx.x];
    }
    Element* to = y + (Offset(query.row) * QUERY_HEADS + blockIdx.y) * WIDTH + threadIdx.x;
    store(to, query.length > 0 ? sum / total : 0.0f);
}
