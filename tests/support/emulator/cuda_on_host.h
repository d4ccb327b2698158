// What CUDA C++ adds to C++, for a host compiler. It comes before a kernel's source.

#include "module.h"

// In driver.cpp.
extern Dim3 threadIdx, blockIdx, blockDim, gridDim;
void __syncthreads();
void __syncwarp();
unsigned long long shuffle_bits(unsigned mask, unsigned long long bits, unsigned from_lane);
void emulate_product(float& even, float& odd, const unsigned* a, const unsigned* b);

#define __global__
#define __device__
#define __launch_bounds__(...)
#define __forceinline__ inline
// One block runs at a time, and the driver fills this section with NaN before each.
#define __shared__ static __attribute__((section("shared_memory")))

#define expf __builtin_expf
#define logf __builtin_logf
#define tanhf __builtin_tanhf
#define log1pf __builtin_log1pf
#define sqrtf __builtin_sqrtf
#define fmaxf __builtin_fmaxf

static inline float rsqrtf(float x) { return 1 / sqrtf(x); }
static inline int min(int a, int b) { return a < b ? a : b; }
static inline int max(int a, int b) { return a > b ? a : b; }
static inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }

// A GPU's arithmetic gives this NaN, and a CPU's gives a more forgiving one.
static inline unsigned __float_as_uint(float x) {
    return x != x ? 0x7fffffffu : __builtin_bit_cast(unsigned, x);
}

static inline unsigned __byte_perm(unsigned low, unsigned high, unsigned choices) {
    const unsigned long long bytes = (unsigned long long)high << 32 | low;
    unsigned chosen = 0;
    for (int i = 0; i < 4; i++) chosen |= (bytes >> 8 * (choices >> 4 * i & 7) & 0xff) << 8 * i;
    return chosen;
}

template <class T> T __shfl_sync(unsigned mask, T value, unsigned lane) {
    unsigned long long bits = 0;
    __builtin_memcpy(&bits, &value, sizeof value);
    bits = shuffle_bits(mask, bits, lane % 32);
    __builtin_memcpy(&value, &bits, sizeof value);
    return value;
}

template <class T> T __shfl_xor_sync(unsigned mask, T value, unsigned lanes) {
    return __shfl_sync(mask, value, threadIdx.x ^ lanes);
}

template <class T> T __shfl_up_sync(unsigned mask, T value, unsigned lanes) {
    return __shfl_sync(mask, value, threadIdx.x % 32 >= lanes ? threadIdx.x - lanes : threadIdx.x);
}

extern char __start_shared_memory[] __attribute__((weak, visibility("hidden")));
extern char __stop_shared_memory[] __attribute__((weak, visibility("hidden")));

template <auto kernel, class... Bound> struct Call {
    template <class... None> static void with(void (*)(), void**, Bound... bound) { kernel(bound...); }

    template <class Next, class... Rest>
    static void with(void (*)(Next, Rest...), void** arguments, Bound... bound) {
        void (*rest)(Rest...) = nullptr;
        Call<kernel, Bound..., Next>::with(rest, arguments + 1, bound..., *(Next*)*arguments);
    }
};

template <auto kernel, class... Parameter> Function describe(const char* name, void (*)(Parameter...)) {
    static const int sizes[] = {sizeof(Parameter)...};
    const auto run = [](void** arguments) { Call<kernel>::with(kernel, arguments); };
    return {name, run, sizeof...(Parameter), sizes, __start_shared_memory, __stop_shared_memory};
}

#define EXPORT(kernel) Function function_##kernel = describe<kernel>(#kernel, kernel);
