// One token of the gated delta rule for each row, from the projections to the gated norm.
//
// A block takes one key head of one row, so it alone touches that head's state. A thread holds one
// column of a value head's state in registers, so the state is read once and written once.

constexpr int MAX_KEY_WIDTH = 128;

// A row with a negative slot is padding. At position 0 the slot's content is ignored.
struct Token { Offset slot, position; };

#define EACH_KEY_FEATURE UNROLLED for (int i = 0; i < MAX_KEY_WIDTH; i++) if (i < key_width)

HELPER float logistic(float x) { return 1 / (1 + expf(-x)); }

HELPER float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

// SiLU of one channel's convolution. Its `history` has a value in every `stride`, oldest first, and
// is advanced past `input`.
HELPER float convolve(float input, const Element* weight, int taps, float* history, int stride,
                      bool is_new) {
    float sum = input * widen(weight[taps - 1]);
    for (int tap = taps - 2; tap >= 0; tap--) {
        const float older = is_new ? 0 : history[tap * stride];
        history[tap * stride] = input;
        sum += older * widen(weight[tap]);
        input = older;
    }
    return sum * logistic(sum);
}

// The grid is [rows, Hk], with a thread for each feature of a key or a value, whichever has more.
// `states` is one layer's, in slots that are `slot_stride` apart.
KERNEL delta_step(Element* y, float* states, Offset slot_stride, const Token* tokens,
                  const Element* projections, const Element* conv, const Element* dt_bias,
                  const Element* a_log, const Element* norm, int group, int key_width,
                  int value_width, int taps, float l2_eps, float eps) {
    __shared__ float query[MAX_KEY_WIDTH], key[MAX_KEY_WIDTH];
    const int feature = threadIdx.x, key_head = blockIdx.y, value_heads = gridDim.y * group;
    const int keys = gridDim.y * key_width, values = value_heads * value_width;
    const bool has_key = feature < key_width, has_value = feature < value_width;
    const Token token = tokens[blockIdx.x];
    y += Offset(blockIdx.x) * values;
    if (token.slot < 0) {
        for (int i = feature; i < group * value_width; i += blockDim.x)
            store(y + key_head * group * value_width + i, 0.0f);
        return;
    }
    const Element* qkv = projections + Offset(blockIdx.x) * 2 * (keys + values + value_heads);
    const Element *z = qkv + 2 * keys + values, *b = z + values, *a = b + value_heads;
    const int matrix_len = key_width * value_width, channels = 2 * key_width + group * value_width;
    float* matrices =
        states + token.slot * slot_stride + key_head * (group * matrix_len + (taps - 1) * channels);
    float* history = matrices + group * matrix_len;
    const bool is_new = token.position == 0;

    UNROLLED for (int part = 0; part < 2; part++) {
        const int channel = part * keys + key_head * key_width + feature;
        float x = 0;
        if (has_key)
            x = convolve(widen(qkv[channel]), conv + channel * taps, taps,
                         history + part * key_width + feature, channels, is_new);
        x *= rsqrtf(block_sum(x * x) + l2_eps);
        if (has_key && part == 0) query[feature] = x * rsqrtf(float(key_width));
        if (has_key && part == 1) key[feature] = x;
    }
    __syncthreads();

    for (int member = 0; member < group; member++) {
        const int head = key_head * group + member, place = head * value_width + feature;
        float output = 0;
        if (has_value) {
            float* column = matrices + member * matrix_len + feature;
            float state[MAX_KEY_WIDTH], recalled = 0;
            EACH_KEY_FEATURE state[i] = is_new ? 0 : column[i * value_width];
            const int channel = 2 * keys + place;
            const float value =
                convolve(widen(qkv[channel]), conv + channel * taps, taps,
                         history + 2 * key_width + member * value_width + feature, channels, is_new);
            const float decay =
                expf(-expf(widen(a_log[head])) * softplus(widen(a[head]) + widen(dt_bias[head])));
            EACH_KEY_FEATURE recalled += key[i] * state[i];
            const float written = logistic(widen(b[head])) * (value - decay * recalled);
            EACH_KEY_FEATURE {
                const float entry = decay * state[i] + key[i] * written;
                column[i * value_width] = entry;
                output += query[i] * entry;
            }
        }
        output *= rsqrtf(block_sum(output * output) / value_width + eps);
        if (has_value) {
            const float gate = widen(z[place]);
            store(y + place, output * widen(norm[feature]) * (gate * logistic(gate)));
        }
    }
}
