// Row i of y is the sum of the `len` rows of x that rows[i] lists, times weights[i] unless `weights`
// is null. It copies tokens to their experts, and combines the results. blockIdx.x is i.

KERNEL sum_rows(Element* y, const Element* x, const Offset* rows, const float* weights, int len,
                int width) {
    const int column = 8 * (blockIdx.y * blockDim.x + threadIdx.x);
    if (column >= width) return;
    const Offset list = blockIdx.x;
    Eight sum = {};
    for (Offset at = list * len; at < (list + 1) * len; at++) {
        const Eight term = load(x + rows[at] * width + column);
        const float weight = weights ? weights[at] : 1.0f;
        UNROLLED for (int i = 0; i < 8; i++) sum.at[i] += weight * term.at[i];
    }
    store(y + list * width + column, sum);
}

