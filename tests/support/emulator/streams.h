// The driver's copies, streams and events, at the worst times that CUDA allows.
//
// The compute stream runs each call at once. A background stream runs a copy only when something
// waits for it. The target of a copy holds 0xff, which is NaN or -1, until its reader has waited.

#include <cstdlib>
#include <list>
#include <map>

namespace {

struct Copy {
    CUstream stream;
    uint64_t time;
    bool is_upload;
    char *device, *host;
    size_t bytes;
    // What a download has read, until the host waits for it.
    std::vector<char> staged;
};

// Copies that have not ended, oldest first.
std::list<Copy> copies;
// The number of the last copy, and of the last of each stream that the host has waited for.
uint64_t now;
std::map<CUstream, uint64_t> reached;

bool overlap(const char* a, size_t a_bytes, const char* b, size_t b_bytes) {
    return a < b + b_bytes && b < a + a_bytes;
}

// Ends the downloads that have read the device and that `is_due`.
template <class Test>
void deliver(Test is_due) {
    copies.remove_if([&](Copy& copy) {
        if (copy.staged.empty() || !is_due(copy)) return false;
        return memcpy(copy.host, copy.staged.data(), copy.bytes), true;
    });
}

// Does the device's side of a stream's copies, up to `time`.
void advance(CUstream stream, uint64_t time) {
    for (auto copy = copies.begin(); copy != copies.end();) {
        if (copy->stream != stream || copy->time > time || !copy->staged.empty()) {
            copy++;
            continue;
        }
        deliver([&](Copy& old) { return overlap(old.host, old.bytes, copy->host, copy->bytes); });
        if (copy->is_upload) {
            memcpy(copy->device, copy->host, copy->bytes);
            copy = copies.erase(copy);
        } else {
            copy->staged.assign(copy->device, copy->device + copy->bytes);
            memset(copy->host, 0xff, copy->bytes);
        }
    }
}

CUresult start(CUstream stream, bool is_upload, CUdeviceptr address, const void* host, size_t bytes) {
    if (recording) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    if (on_call) on_call(is_upload ? "upload" : "download", stream ? "background" : "compute", bytes);
    char* const device = (char*)address;
    if (is_upload) {
        // Earlier copies of this stream must still find the old values.
        uint64_t last_use = 0;
        for (Copy& old : copies)
            if (overlap(old.device, old.bytes, device, bytes)) last_use = old.time;
        advance(stream, last_use);
        memset(device, 0xff, bytes);
    }
    copies.push_back({stream, ++now, is_upload, device, (char*)host, bytes, {}});
    if (!stream) advance(stream, now);
    return CUDA_SUCCESS;
}

}  // namespace

struct CUevent_st {
    CUstream stream;
    uint64_t time;
};

CUresult cuMemHostAlloc(void** address, size_t bytes, unsigned) {
    if (on_call) on_call("pin", "", bytes);
    if (posix_memalign(address, 4096, bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
    return memset(*address, 0xff, bytes), CUDA_SUCCESS;
}
CUresult cuMemFreeHost(void* address) { return free(address), CUDA_SUCCESS; }

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
    return start(stream, true, to, from, bytes);
}
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
    return start(stream, false, from, to, bytes);
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
    static uintptr_t streams;
    *stream = (CUstream)++streams;
    return flags == CU_STREAM_NON_BLOCKING ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuStreamDestroy(CUstream stream) { return advance(stream, now), CUDA_SUCCESS; }
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
    if (recording) return CUDA_ERROR_STREAM_CAPTURE_ISOLATION;
    if (stream != event->stream) advance(event->stream, event->time);
    return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned) { return *event = new CUevent_st{}, CUDA_SUCCESS; }
CUresult cuEventDestroy(CUevent event) { return delete event, CUDA_SUCCESS; }
CUresult cuEventRecord(CUevent event, CUstream stream) {
    return *event = {stream, now}, CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent event) {
    if (recording) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    uint64_t& known = reached[event->stream];
    if (event->time <= known) return CUDA_SUCCESS;
    known = event->time;
    // The size is the number of later copies, which the host does not wait for.
    if (on_call) on_call("wait", event->stream ? "background" : "compute", now - known);
    advance(event->stream, event->time);
    deliver([&](Copy& copy) { return copy.stream == event->stream && copy.time <= event->time; });
    return CUDA_SUCCESS;
}
