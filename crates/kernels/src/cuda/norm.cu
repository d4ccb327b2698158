// RMS norm of the rows of x [T, D].

// A block shares a row, and each thread keeps to its own columns.
#define EACH_EIGHT for (int column = 8 * threadIdx.x; column < width; column += 8 * blockDim.x)

HELPER Eight plus(Eight x, const Element* addend) {
    const Eight other = load(addend);
    UNROLLED for (int i = 0; i < 8; i++) x.at[i] += other.at[i];
    return x;
}

HELPER Eight gain(const Element* weight, float offset) {
    Eight w = load(weight);
    UNROLLED for (int i = 0; i < 8; i++) w.at[i] += offset;
    return w;
}

HELPER float inverse_rms(const Element* row, int width, float eps) {
    float squares = 0;
    EACH_EIGHT {
        const Eight x = load(row + column);
        UNROLLED for (int i = 0; i < 8; i++) squares += x.at[i] * x.at[i];
    }
    return rsqrtf(block_sum(squares) / width + eps);
}

// A block for each row. Unless it is null, `addend` is first added to x in place, and the norm is
// of the sum as it was stored.
KERNEL rms_norm(Element* y, Element* x, const Element* addend, const Element* weight, int width,
                float eps, float offset) {
    const Offset row = Offset(blockIdx.x) * width;
    if (addend) EACH_EIGHT store(x + row + column, plus(load(x + row + column), addend + row + column));
    const float scale = inverse_rms(x + row, width, eps);
    EACH_EIGHT {
        Eight value = load(x + row + column);
        const Eight w = gain(weight + column, offset);
        UNROLLED for (int i = 0; i < 8; i++) value.at[i] = value.at[i] * scale * w.at[i];
        store(y + row + column, value);
    }
}

// The same launch. It adds `d_sum` unless that is null, and leaves each row's scale [T] for the
// weight's gradient.
KERNEL input_gradient(Element* d_x, float* scales, const Element* d_y, const Element* d_sum,
                      const Element* x, const Element* weight, int width, float eps, float offset) {
    const Offset row = Offset(blockIdx.x) * width;
    const float scale = inverse_rms(x + row, width, eps);
    float along_x = 0;
    EACH_EIGHT {
        const Eight d = load(d_y + row + column), value = load(x + row + column);
        const Eight w = gain(weight + column, offset);
        UNROLLED for (int i = 0; i < 8; i++) along_x += d.at[i] * w.at[i] * value.at[i];
    }
    along_x = block_sum(along_x) * scale * scale / width;
    EACH_EIGHT {
        Eight d = load(d_y + row + column);
        const Eight value = load(x + row + column), w = gain(weight + column, offset);
        UNROLLED for (int i = 0; i < 8; i++)
            d.at[i] = (d.at[i] * w.at[i] - value.at[i] * along_x) * scale;
        if (d_sum) d = plus(d, d_sum + row + column);
        store(d_x + row + column, d);
    }
    if (threadIdx.x == 0) scales[blockIdx.x] = scale;
}

// Row i of `parts` [gridDim.x, D] is the sum over every gridDim.x-th row from i.
KERNEL weight_gradient(float* parts, const float* scales, const Element* d_y, const Element* x,
                       int rows, int width) {
    const int column = 8 * (blockIdx.y * blockDim.x + threadIdx.x);
    if (column >= width) return;
    Eight sum = {};
    for (Offset row = blockIdx.x; row < rows; row += gridDim.x) {
        const Eight d = load(d_y + row * width + column), value = load(x + row * width + column);
        UNROLLED for (int i = 0; i < 8; i++) sum.at[i] += d.at[i] * value.at[i] * scales[row];
    }
    store(parts + Offset(blockIdx.x) * width + column, sum);
}
