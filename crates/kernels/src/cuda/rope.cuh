// The norm and the rotation of each query head and key head in qkv [T, H d + G d + G e].
//
// Given: QUERY_HEADS H, KEY_VALUE_HEADS G, WIDTH d, which 16 divides and which is at most 256, and
// VALUE_WIDTH e, which 8 divides. Cosines and sines are [T, angles], where 8 divides `angles`, and
// turn a head's first 2 * angles features. The norms' weights are [d], or null for a model without.

constexpr int ROTATED_HEADS = QUERY_HEADS + KEY_VALUE_HEADS, HALF = WIDTH / 2;
constexpr int QKV_WIDTH = ROTATED_HEADS * WIDTH + KEY_VALUE_HEADS * VALUE_WIDTH;
// The neighbouring lanes that share one head.
constexpr int HEAD_LANES = HALF > 64 ? 16 : HALF > 32 ? 8 : HALF > 16 ? 4 : HALF > 8 ? 2 : 1;

// A thread's eight pairs of features, from the head's pair number `pair` on. Their first and second
// features begin at `features`. An idle thread holds zeros, and still takes part in every shuffle.
struct Share { int head, pair, features[2]; bool is_idle; };
struct Pairs { Eight halves[2]; };

#define EACH_OF_PAIRS UNROLLED for (int h = 0; h < 2; h++) UNROLLED for (int i = 0; i < 8; i++)

// The features that turn are paired half with half, and so are the others.
HELPER Share share_of(int thread, int angles) {
    const int head = thread / HEAD_LANES, pair = 8 * (thread % HEAD_LANES);
    const int first = pair < angles ? pair : pair + angles;
    const int second = pair < angles ? pair + angles : pair + HALF;
    return {head, pair, {first, second}, head >= ROTATED_HEADS || pair >= HALF};
}

HELPER Pairs load_pairs(const Element* head, Share share) {
    Pairs x = {};
    if (share.is_idle) return x;
    UNROLLED for (int h = 0; h < 2; h++) x.halves[h] = load(head + share.features[h]);
    return x;
}

template <class To> HELPER void store_pairs(To* head, Share share, const Pairs& x) {
    if (share.is_idle) return;
    UNROLLED for (int h = 0; h < 2; h++) store(head + share.features[h], x.halves[h]);
}

// The thread's head in queries [T, H d] or in keys [T, G d].
template <class T> HELPER T* head_in(T* queries, T* keys, Offset row, Share share) {
    return share.head < QUERY_HEADS
               ? queries + (row * QUERY_HEADS + share.head) * WIDTH
               : keys + (row * KEY_VALUE_HEADS + share.head - QUERY_HEADS) * WIDTH;
}

// What the thread's features are multiplied by after their norm.
HELPER Pairs gains(const Element* query_weight, const Element* key_weight, float offset,
                   Share share) {
    Pairs w = load_pairs(share.head < QUERY_HEADS ? query_weight : key_weight, share);
    EACH_OF_PAIRS w.halves[h].at[i] += offset;
    return w;
}

HELPER float head_mean(float x) {
    UNROLLED for (int lanes = HEAD_LANES / 2; lanes > 0; lanes /= 2)
        x += __shfl_xor_sync(ALL_LANES, x, lanes);
    return x / WIDTH;
}

HELPER float head_inverse_rms(const Pairs& x, float eps) {
    float squares = 0;
    EACH_OF_PAIRS squares += x.halves[h].at[i] * x.halves[h].at[i];
    return rsqrtf(head_mean(squares) + eps);
}

// By a row's angles if `direction` is 1, and back if it is -1.
HELPER void turn(Pairs& x, const float* cosines, const float* sines, int angles, Offset row,
                 Share share, float direction) {
    if (share.is_idle || share.pair >= angles) return;
    const Offset angle = row * angles + share.pair;
    const Eight c = load(cosines + angle), s = load(sines + angle);
    UNROLLED for (int i = 0; i < 8; i++) {
        const float a = x.halves[0].at[i], b = x.halves[1].at[i], sine = direction * s.at[i];
        x.halves[0].at[i] = a * c.at[i] - b * sine;
        x.halves[1].at[i] = b * c.at[i] + a * sine;
    }
}

// The whole block does one row in place. The norms' inputs go to `raw_queries` [T, H d] and
// `raw_keys` [T, G d], unless those are null.
HELPER void rotate_row(Element* qkv, Element* raw_queries, Element* raw_keys, Offset row,
                       const float* cosines, const float* sines, int angles,
                       const Element* query_weight, const Element* key_weight, float eps,
                       float offset) {
    for (int first = 0; first < ROTATED_HEADS * HEAD_LANES; first += blockDim.x) {
        const Share share = share_of(first + threadIdx.x, angles);
        Element* head = qkv + row * QKV_WIDTH + share.head * WIDTH;
        Pairs x = load_pairs(head, share);
        if (raw_queries) store_pairs(head_in(raw_queries, raw_keys, row, share), share, x);
        if (query_weight) {
            const Pairs w = gains(query_weight, key_weight, offset, share);
            const float scale = head_inverse_rms(x, eps);
            EACH_OF_PAIRS x.halves[h].at[i] = x.halves[h].at[i] * scale * w.halves[h].at[i];
        }
        turn(x, cosines, sines, angles, row, share, 1.0f);
        store_pairs(head, share, x);
    }
}
