// Comes before every kernel's source. It includes no header, so NVRTC needs no toolkit.

#define KERNEL extern "C" __global__ void
#define HELPER static __device__ __forceinline__
#define UNROLLED _Pragma("unroll")
#define MINUS_INFINITY __uint_as_float(0xff800000u)

typedef long long Offset;
struct Bf16 { unsigned short bits; };
#if IS_BF16
typedef Bf16 Element;
#else
typedef float Element;
#endif

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;

HELPER float widen(float x) { return x; }
HELPER float widen(Bf16 x) { return __uint_as_float(unsigned(x.bits) << 16); }

// To nearest even. The carry would turn the GPU's own NaN, 0x7fffffff, into -0.
HELPER unsigned bf16_bits(float x) {
    const unsigned bits = __float_as_uint(x);
    return x != x ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;
}

HELPER void store(float* to, float x) { *to = x; }
HELPER void store(Bf16* to, float x) { to->bits = bf16_bits(x); }

// Neighbouring values, which move in the widest loads. Their address is a multiple of 16.
struct alignas(16) Eight { float at[8]; };
struct alignas(16) EightBf16 { unsigned pairs[4]; };

HELPER Eight load(const float* from) { return *reinterpret_cast<const Eight*>(from); }

HELPER Eight load(const Bf16* from) {
    const EightBf16 packed = *reinterpret_cast<const EightBf16*>(from);
    Eight x;
    UNROLLED for (int i = 0; i < 4; i++) {
        x.at[2 * i] = __uint_as_float(packed.pairs[i] << 16);
        x.at[2 * i + 1] = __uint_as_float(packed.pairs[i] & 0xffff0000u);
    }
    return x;
}

HELPER void store(float* to, const Eight& x) { *reinterpret_cast<Eight*>(to) = x; }

HELPER void store(Bf16* to, const Eight& x) {
    EightBf16 packed;
    UNROLLED for (int i = 0; i < 4; i++)
        packed.pairs[i] = bf16_bits(x.at[2 * i]) | bf16_bits(x.at[2 * i + 1]) << 16;
    *reinterpret_cast<EightBf16*>(to) = packed;
}

// Every thread of the warp, or of the block, calls a reduction, and all get the same bits.

HELPER float warp_sum(float x) {
    UNROLLED for (int lanes = WARP / 2; lanes > 0; lanes /= 2)
        x += __shfl_xor_sync(ALL_LANES, x, lanes);
    return x;
}

HELPER float warp_max(float x) {
    UNROLLED for (int lanes = WARP / 2; lanes > 0; lanes /= 2)
        x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, lanes));
    return x;
}

// Gives lane i of every warp the value of warp i, or `padding` if there is no such warp.
HELPER float across_warps(float x, float padding) {
    __shared__ float of_warp[WARP];
    const unsigned lane = threadIdx.x % WARP;
    __syncthreads();
    if (lane == 0) of_warp[threadIdx.x / WARP] = x;
    __syncthreads();
    return lane < blockDim.x / WARP ? of_warp[lane] : padding;
}

HELPER float block_sum(float x) { return warp_sum(across_warps(warp_sum(x), 0)); }
HELPER float block_max(float x) { return warp_max(across_warps(warp_max(x), MINUS_INFINITY)); }
