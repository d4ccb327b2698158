// y [T, D] is each token's sum of its k rows of x [N, D], times `weights` [T, k] unless that is
// null. `rows` [T, k] says which they are. blockIdx.x is the token.

KERNEL combine(Element* y, const Element* x, const Offset* rows, const float* weights, int top_k,
               int width) {
    const int column = 8 * (blockIdx.y * blockDim.x + threadIdx.x);
    if (column >= width) return;
    const Offset token = blockIdx.x;
    Eight sum = {};
    for (Offset slot = token * top_k; slot < (token + 1) * top_k; slot++) {
        const Eight term = load(x + rows[slot] * width + column);
        const float weight = weights ? weights[slot] : 1.0f;
        UNROLLED for (int i = 0; i < 8; i++) sum.at[i] += weight * term.at[i];
    }
    store(y + token * width + column, sum);
}

