// An allocator for torch's CPU tensors that counts them as a GPU's memory, and has a capacity.

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <stdexcept>
#include <unordered_map>
#include <vector>

// memory.py reads and writes this.
struct State {
    int64_t capacity, allocated, reserved, peak_allocated, peak_reserved;
    // The graph that is being captured, or 0.
    int64_t capturing;
    // While this is positive, new tensors are the emulator's own and do not count.
    int64_t exempt;
} state;

namespace {

// CUDA's caching allocator rounds every size up to this.
constexpr int64_t GRAIN = 512;

struct Block {
    int64_t bytes, graph;
};

// A graph's tensors keep their addresses for as long as it lives.
struct Graph {
    std::vector<void*> freed;
    // The bytes of its tensors, now and at most. The difference stays reserved for its replays.
    int64_t live = 0, peak = 0;
};

std::mutex mutex;
std::unordered_map<void*, Block> blocks;
std::map<int64_t, Graph> graphs;

// Graphs run one at a time, and share the memory of their temporaries.
void count_reserved() {
    int64_t temporaries = 0;
    for (auto& [_, graph] : graphs) temporaries = std::max(temporaries, graph.peak - graph.live);
    state.reserved = state.allocated + temporaries;
}

void release(void* address) {
    std::lock_guard lock(mutex);
    auto block = blocks.extract(address);
    auto graph = block ? graphs.find(block.mapped().graph) : graphs.end();
    if (block) state.allocated -= block.mapped().bytes;
    if (graph == graphs.end()) {
        c10::free_cpu(address);
    } else {
        graph->second.live -= block.mapped().bytes;
        graph->second.freed.push_back(address);
    }
    count_reserved();
}

struct Counting : c10::Allocator {
    c10::DataPtr allocate(size_t size) override {
        std::lock_guard lock(mutex);
        const int64_t bytes = state.exempt ? 0 : (size + GRAIN - 1) / GRAIN * GRAIN;
        // A capture reuses the temporaries' memory.
        if (bytes > 0 && (state.capturing ? state.allocated : state.reserved) + bytes > state.capacity)
            throw std::runtime_error("CUDA out of memory. Tried to allocate " + std::to_string(bytes) + " bytes");
        void* const address = c10::alloc_cpu(size);
        if (address) blocks[address] = {bytes, state.capturing};
        if (state.capturing) {
            Graph& graph = graphs[state.capturing];
            graph.peak = std::max(graph.peak, graph.live += bytes);
        }
        state.allocated += bytes;
        count_reserved();
        state.peak_allocated = std::max(state.peak_allocated, state.allocated);
        state.peak_reserved = std::max(state.peak_reserved, state.reserved);
        return {address, address, release, c10::Device(c10::DeviceType::CPU)};
    }
    c10::DeleterFnPtr raw_deleter() const override { return release; }
    void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
} counting;

}  // namespace

extern "C" {

// Tensors from before do not count.
void install() {
    std::lock_guard lock(mutex);
    for (auto& [_, block] : blocks) block.bytes = 0;
    for (auto& [_, graph] : graphs) graph.live = graph.peak = 0;
    state = {INT64_MAX};
    c10::SetCPUAllocator(&counting);
}

void uninstall() { c10::SetCPUAllocator(c10::GetDefaultCPUAllocator()); }

bool belongs_to(void* address, int64_t graph) {
    std::lock_guard lock(mutex);
    auto block = blocks.find(address);
    return block != blocks.end() && block->second.graph == graph;
}

void drop_graph(int64_t id) {
    std::lock_guard lock(mutex);
    if (auto graph = graphs.extract(id))
        for (void* address : graph.mapped().freed) c10::free_cpu(address);
    count_reserved();
}
}
