// y [N, outputs] = x [N, depth] w[e]', or y += that, where the rows from offsets[e] to the next
// offset are those of the expert e, and w is [E, outputs, depth].
//
// blockIdx.y is the expert, whose rows the blocks along z take in turns. The grid does not depend
// on the routes, so a graph can replay it, and an expert that has no row is not read. A warp takes
// the whole depth of its outputs, so a row's sums have one order wherever the row lies.

HELPER int warp_in_grid() { return (blockIdx.x * blockDim.x + threadIdx.x) / WARP; }

template <class T> HELPER void finish(T* y, float sum, int adds) {
    store(y, adds ? widen(*y) + sum : sum);
}

// For any dtype and depth. A warp takes one output of eight rows.
KERNEL project(Element* y, Offset y_stride, int adds, const Element* x, const Element* w,
               const Offset* offsets, int outputs, int depth) {
    const int output = warp_in_grid(), lane = threadIdx.x % WARP, end = offsets[blockIdx.y + 1];
    if (output >= outputs) return;
    w += (Offset(blockIdx.y) * outputs + output) * depth;
    for (int first = offsets[blockIdx.y] + 8 * blockIdx.z; first < end; first += 8 * gridDim.z) {
        float sums[8] = {};
        _Pragma("unroll 4") for (int at = lane; at < depth; at += WARP) {
            const float weight = widen(w[at]);
            UNROLLED for (int i = 0; i < 8; i++)
                if (first + i < end) sums[i] += weight * widen(x[Offset(first + i) * depth + at]);
        }
        UNROLLED for (int i = 0; i < 8; i++) {
            if (first + i >= end) break;
            const float sum = warp_sum(sums[i]);
            if (lane == 0) finish(y + (first + i) * y_stride + output, sum, adds);
        }
    }
}

// A warp holds the sums of this many tiles of eight rows, and has this many loads of each row of
// weights under way.
constexpr int TILES = 4, LOADS = 4;

// One product of weights [16, 16] and rows [8, 16]. The lane 4 * line + quarter gives four values of
// the weights' rows `line` and `line` + 8, and the same four of the row `line`. It gets those two
// outputs of the rows 2 * quarter and the next.
HELPER void add_tile(float* sums, const unsigned* upper, const unsigned* lower, const unsigned* row) {
#ifdef __CUDA_ARCH__
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(upper[0]), "r"(lower[0]), "r"(upper[1]), "r"(lower[1]), "r"(row[0]), "r"(row[1]));
#else
    emulate_product(sums[0], sums[1], upper, row);
    emulate_product(sums[2], sums[3], lower, row);
#endif
}

// This lane's eight of the 32 values from `start` on, or zeros past the row's end.
HELPER EightBf16 own_eight(const Bf16* row, int start, int depth) {
    const int at = start + 8 * (threadIdx.x % 4);
    return at < depth ? *reinterpret_cast<const EightBf16*>(row + at) : EightBf16{};
}

// For bf16, and a depth that is a multiple of eight. A warp takes 16 outputs of 8 * TILES rows.
KERNEL project_on_tensor_cores(Bf16* y, Offset y_stride, int adds, const Bf16* x, const Bf16* w,
                               const Offset* offsets, int outputs, int depth) {
    if (16 * warp_in_grid() >= outputs) return;
    const int line = threadIdx.x % WARP / 4, quarter = threadIdx.x % 4;
    const int output = 16 * warp_in_grid() + line, end = offsets[blockIdx.y + 1];
    w += Offset(blockIdx.y) * outputs * depth;
    const Bf16* upper_row = w + Offset(min(output, outputs - 1)) * depth;
    const Bf16* lower_row = w + Offset(min(output + 8, outputs - 1)) * depth;

    const int rows = 8 * TILES;
    for (int first = offsets[blockIdx.y] + rows * blockIdx.z; first < end; first += rows * gridDim.z) {
        float sums[TILES][4] = {};
        for (int start = 0; start < depth; start += 32 * LOADS) {
            EightBf16 upper[LOADS], lower[LOADS];
            UNROLLED for (int i = 0; i < LOADS; i++) {
                upper[i] = own_eight(upper_row, start + 32 * i, depth);
                lower[i] = own_eight(lower_row, start + 32 * i, depth);
            }
            UNROLLED for (int tile = 0; tile < TILES; tile++) {
                if (first + 8 * tile >= end) break;
                const Bf16* row = x + Offset(min(first + 8 * tile + line, end - 1)) * depth;
                UNROLLED for (int i = 0; i < LOADS; i++) {
                    const EightBf16 values = own_eight(row, start + 32 * i, depth);
                    UNROLLED for (int pair = 0; pair < 4; pair += 2)
                        add_tile(sums[tile], upper[i].pairs + pair, lower[i].pairs + pair,
                                 values.pairs + pair);
                }
            }
        }
        UNROLLED for (int tile = 0; tile < TILES; tile++) {
            UNROLLED for (int i = 0; i < 4; i++) {
                const int row = first + 8 * tile + 2 * quarter + i % 2, column = output + i / 2 * 8;
                if (row < end && column < outputs) finish(y + row * y_stride + column, sums[tile][i], adds);
            }
        }
    }
}
