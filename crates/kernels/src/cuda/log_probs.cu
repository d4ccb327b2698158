// A block for each row of logits.

struct Stats { float log_prob, entropy, sum_pi_squared, top_logit, log_total; };

KERNEL LARGE_BLOCK token_stats(Stats* stats, const float* logits, const int* tokens,
                               int vocabulary, float scale) {
    const Softmax all = softmax(logits, vocabulary, scale);
    const float log_prob = log_weight(all.row, tokens[blockIdx.x]) - all.log_total;
    if (threadIdx.x == 0)
        stats[blockIdx.x] = {log_prob, all.entropy, all.sum_pi_squared, all.row.top, all.log_total};
}

struct Backward { float entropy, top_logit, log_total, d_log_prob, d_entropy; };

KERNEL LARGE_BLOCK logits_to_gradient(float* logits, const Backward* rows, const int* tokens,
                                      int vocabulary, float scale) {
    logits += Offset(blockIdx.x) * vocabulary;
    const Backward row = rows[blockIdx.x];
    const int chosen = tokens[blockIdx.x];
    const float d_log_prob = row.d_log_prob * scale, d_entropy = row.d_entropy * scale;
    // The compiler would not move a load ahead of a store to the same row.
    for (int first = threadIdx.x; first < vocabulary; first += 4 * blockDim.x) {
        float loaded[4];
        UNROLLED for (int i = 0; i < 4; i++) {
            const int token = first + i * blockDim.x;
            loaded[i] = token < vocabulary ? logits[token] : 0.0f;
        }
        UNROLLED for (int i = 0; i < 4; i++) {
            const int token = first + i * blockDim.x;
            const float log_prob = (loaded[i] - row.top_logit) * scale - row.log_total;
            const float spread = d_log_prob + d_entropy * (log_prob + row.entropy);
            if (token < vocabulary)
                logits[token] = (token == chosen ? d_log_prob : 0.0f) - expf(log_prob) * spread;
        }
    }
}
