// As much of libcuda as ferl uses, on the host. A module's image is the path of a shared library.
//
// Each thread of a block is a fibre that runs until it must wait at a barrier or a shuffle. Blocks
// take turns to run their threads first to last and last to first, which exposes a missing barrier.

#include <cuda.h>
#include <dlfcn.h>
#include <setjmp.h>
#include <ucontext.h>

#include <cstdint>
#include <cstring>
#include <string>
#include <vector>

#include "module.h"

Dim3 threadIdx, blockIdx, blockDim, gridDim;
// If a test sets this, it says whether a launch runs out of memory.
bool (*is_out_of_memory)(const char* kernel, unsigned blocks);
// If a test sets this, it hears of each launch, upload, download and wait, with its blocks or bytes.
void (*on_call)(const char* kind, const char* name, size_t size);

namespace {

constexpr unsigned WARP = 32, MOST_THREADS = 1024, STACK_BYTES = 1 << 16;

struct Launch {
    const Function* function;
    Dim3 grid, block;
    std::vector<uint64_t> values;
};

enum State { READY, AT_WARP_BARRIER, AT_BLOCK_BARRIER, DONE };

struct Fibre {
    jmp_buf place;
    bool is_started;
    State state;
    unsigned shuffles;
    // Two, so that a lane may offer its next value while another still reads the last.
    uint64_t offered[2];
    uint16_t factors[2][2][4];
};

Fibre fibres[MOST_THREADS];
alignas(64) char stacks[MOST_THREADS][STACK_BYTES];
jmp_buf scheduler;
const Function* running;
std::vector<void*> arguments;
bool is_reversed, is_faulty;
std::vector<Launch>* recording;

// swapcontext makes a system call, so it only starts a fibre, and jumps do the rest.
__attribute__((noinline)) void wait_as(State state) {
    fibres[threadIdx.x].state = state;
    if (!_setjmp(fibres[threadIdx.x].place)) _longjmp(scheduler, 1);
}

void run_kernels() {
    for (;;) {
        running->run(arguments.data());
        wait_as(DONE);
    }
}

__attribute__((noinline)) void resume(unsigned thread) {
    threadIdx = {thread, 0, 0};
    if (_setjmp(scheduler)) return;
    if (fibres[thread].is_started) _longjmp(fibres[thread].place, 1);
    fibres[thread].is_started = true;
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks[thread], 0, STACK_BYTES};
    makecontext(&context, run_kernels, 0);
    setcontext(&context);
}

// Runs a warp until it is done or at the block's barrier. All its lanes must wait alike.
State run_warp(unsigned first) {
    const unsigned lanes = std::min(WARP, blockDim.x - first);
    for (;;) {
        for (unsigned i = 0; i < lanes; i++) resume(first + (is_reversed ? lanes - 1 - i : i));
        const State state = fibres[first].state;
        for (unsigned i = 0; i < lanes; i++) is_faulty |= fibres[first + i].state != state;
        is_faulty |= state == AT_WARP_BARRIER && lanes < WARP;
        if (is_faulty || state != AT_WARP_BARRIER) return state;
    }
}

void run_block() {
    is_reversed = !is_reversed;
    if (running->shared_start)
        memset(running->shared_start, 0xff, running->shared_end - running->shared_start);
    for (unsigned thread = 0; thread < blockDim.x; thread++) fibres[thread].shuffles = 0;
    const unsigned warps = (blockDim.x + WARP - 1) / WARP;
    for (unsigned done = 0; done < warps && !is_faulty;) {
        for (unsigned i = 0; i < warps && !is_faulty; i++)
            done += run_warp(WARP * (is_reversed ? warps - 1 - i : i)) == DONE;
        // Some have left while others wait at the barrier.
        is_faulty |= 0 < done && done < warps;
    }
}

CUresult run(Launch& launch) {
    running = launch.function, gridDim = launch.grid, blockDim = launch.block;
    arguments.clear();
    for (uint64_t& value : launch.values) arguments.push_back(&value);
    for (blockIdx.z = 0; blockIdx.z < gridDim.z; blockIdx.z++)
        for (blockIdx.y = 0; blockIdx.y < gridDim.y; blockIdx.y++)
            for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++) run_block();
    if (!is_faulty) return CUDA_SUCCESS;
    for (Fibre& fibre : fibres) fibre.is_started = false;
    is_faulty = false;
    return CUDA_ERROR_LAUNCH_FAILED;
}

}  // namespace

void __syncthreads() { wait_as(AT_BLOCK_BARRIER); }
void __syncwarp() { wait_as(AT_WARP_BARRIER); }

unsigned long long shuffle_bits(unsigned mask, unsigned long long bits, unsigned from_lane) {
    is_faulty |= mask != 0xffffffffu;
    const unsigned turn = fibres[threadIdx.x].shuffles++ % 2;
    fibres[threadIdx.x].offered[turn] = bits;
    __syncwarp();
    return fibres[threadIdx.x / WARP * WARP + from_lane].offered[turn];
}

// The upper eight rows of PTX's mma.m16n8k16 on bf16.
void emulate_product(float& even, float& odd, const unsigned* a, const unsigned* b) {
    const unsigned turn = fibres[threadIdx.x].shuffles++ % 2, lane = threadIdx.x % WARP;
    memcpy(fibres[threadIdx.x].factors[turn][0], a, 8);
    memcpy(fibres[threadIdx.x].factors[turn][1], b, 8);
    __syncwarp();
    const auto factor = [&](int which, unsigned line, int k) {
        const Fibre& holder = fibres[threadIdx.x - lane + 4 * line + k / 4];
        return __builtin_bit_cast(float, unsigned(holder.factors[turn][which][k % 4]) << 16);
    };
    for (int k = 0; k < 16; k++) {
        even += factor(0, lane / 4, k) * factor(1, lane % 4 * 2, k);
        odd += factor(0, lane / 4, k) * factor(1, lane % 4 * 2 + 1, k);
    }
}

// These must match their declarations in NVIDIA's cuda.h.

CUresult cuDriverGetVersion(int* version) { return *version = CUDA_VERSION, CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult, const char** text) {
    const char* loading = dlerror();
    return *text = loading ? loading : "the emulator refused it", CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
    *module = (CUmodule)dlopen((const char*)image, RTLD_NOW);
    return *module ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
    *function = (CUfunction)dlsym(module, (std::string("function_") + name).c_str());
    return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned threads,
                        unsigned threads_y, unsigned threads_z, unsigned shared_bytes,
                        CUstream stream, void** parameters, void** extra) {
    const bool suits_grid = x > 0 && x < 1u << 31 && y > 0 && y < 65536 && z > 0 && z < 65536;
    const bool suits_block = threads > 0 && threads <= MOST_THREADS && threads_y * threads_z == 1;
    if (!suits_grid || !suits_block || shared_bytes > 0 || extra) return CUDA_ERROR_INVALID_VALUE;
    // Work on another stream would be missing from the graph.
    if ((void*)stream != recording) return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
    Launch launch = {(const Function*)function, {x, y, z}, {threads, 1, 1}, {}};
    if (is_out_of_memory && is_out_of_memory(launch.function->name, x))
        return CUDA_ERROR_OUT_OF_MEMORY;
    launch.values.resize(launch.function->parameter_count);
    for (size_t i = 0; i < launch.values.size(); i++)
        memcpy(&launch.values[i], parameters[i], launch.function->parameter_sizes[i]);
    if (on_call) on_call("launch", launch.function->name, x);
    if (!recording) return run(launch);
    recording->push_back(launch);
    return CUDA_SUCCESS;
}

#include "streams.h"

extern "C" {

int aoti_torch_get_current_cuda_stream(int, void** stream) { return *stream = recording, 0; }

// For graph.py. While there is a record, launches go into it and do not run.
void* start_record() { return recording = new std::vector<Launch>; }
void stop_record() { recording = nullptr; }
int record_length(std::vector<Launch>* record) { return record->size(); }
int run_recorded(std::vector<Launch>* record, int index) { return run((*record)[index]); }
}
