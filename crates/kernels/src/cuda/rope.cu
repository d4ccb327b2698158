// A block for each row.
KERNEL rotate(Element* qkv, Element* raw_queries, Element* raw_keys, const float* cosines,
              const float* sines, int angles, const Element* query_weight,
              const Element* key_weight, float eps, float offset) {
    rotate_row(qkv, raw_queries, raw_keys, blockIdx.x, cosines, sines, angles, query_weight,
               key_weight, eps, offset);
}

// In place. Block (i, j) takes every gridDim.x-th row from i, and the j-th run of a row's shares.
// With norms, row i of `parts` [gridDim.x, H + G, d] is those rows' gradient of each head's weight.
KERNEL rotate_backward(Element* d_qkv, float* parts, const Element* raw_queries,
                       const Element* raw_keys, int rows, const float* cosines, const float* sines,
                       int angles, const Element* query_weight, const Element* key_weight,
                       float eps, float offset) {
    const Share share = share_of(blockIdx.y * blockDim.x + threadIdx.x, angles);
    Pairs w = {}, d_weight = {};
    if (query_weight) w = gains(query_weight, key_weight, offset, share);
    for (Offset row = blockIdx.x; row < rows; row += gridDim.x) {
        Element* head = d_qkv + row * QKV_WIDTH + share.head * WIDTH;
        Pairs d = load_pairs(head, share);
        turn(d, cosines, sines, angles, row, share, -1.0f);
        if (query_weight) {
            const Pairs x = load_pairs(head_in(raw_queries, raw_keys, row, share), share);
            const float scale = head_inverse_rms(x, eps);
            float along_x = 0;
            EACH_OF_PAIRS {
                d_weight.halves[h].at[i] += d.halves[h].at[i] * x.halves[h].at[i] * scale;
                d.halves[h].at[i] *= w.halves[h].at[i];
                along_x += d.halves[h].at[i] * x.halves[h].at[i];
            }
            along_x = head_mean(along_x) * scale * scale;
            EACH_OF_PAIRS d.halves[h].at[i] = (d.halves[h].at[i] - x.halves[h].at[i] * along_x) * scale;
        }
        store_pairs(head, share, d);
    }
    if (query_weight)
        store_pairs(parts + (Offset(blockIdx.x) * ROTATED_HEADS + share.head) * WIDTH, share, d_weight);
}
