// A stable counting sort of the slots of `ids` [T, k] by their expert.

constexpr int MAX_THREADS = 256;

// A block for each expert, and a last one that only writes the total. Each block reads all ids, so
// none waits for another. `lists` gets the offsets [E + 1], each row's slot [N], each row's token
// [N] and each slot's row [N].
KERNEL sort_by_expert(Offset* lists, const Offset* ids, int count, int top_k) {
    __shared__ int lower_of_thread[MAX_THREADS], own_of_thread[MAX_THREADS];
    Offset *slots = lists + gridDim.x, *tokens = slots + count, *rows = tokens + count;
    const int expert = blockIdx.x, thread = threadIdx.x, threads = blockDim.x;
    const int len = (count + threads - 1) / threads;
    const int first = thread * len, end = min(first + len, count);

    int lower = 0, own = 0;
    for (int slot = first; slot < end; slot++) {
        lower += ids[slot] < expert;
        own += ids[slot] == expert;
    }
    lower_of_thread[thread] = lower;
    own_of_thread[thread] = own;
    __syncthreads();

    int row = 0;
    for (int other = 0; other < threads; other++)
        row += lower_of_thread[other] + (other < thread ? own_of_thread[other] : 0);
    if (thread == 0) lists[expert] = row;
    for (int slot = first; slot < end; slot++) {
        if (ids[slot] != expert) continue;
        slots[row] = slot;
        tokens[row] = slot / top_k;
        rows[slot] = row++;
    }
}
