// The product of Q8_0 weights and F32 activations.
//
// Each vector lane holds one row of the weights, so there are no horizontal sums, and one multiply
// applies the scales of LANES blocks. The weights are transposed as they are read, which leaves
// the model's file mapped as it is. Activations are rounded to 16 bits, with one scale per token.
// A token's result is the same whatever the batch size and the number of threads.
#pragma once

#include "support.h"

namespace matmul {

constexpr int BLOCK = 32;  // Weights that share a scale.
constexpr int PAIRS = BLOCK / 2;
constexpr int BLOCK_BYTES = sizeof(Half) + BLOCK;

// With up to so many tokens, weights go straight from memory to registers.
constexpr int STREAMED_TOKENS = 8;
// With more, a panel of rows is unpacked once, and then multiplied by a group of tokens at a time.
constexpr int PANEL_VECTORS = 2;
constexpr int PANEL_ROWS = PANEL_VECTORS * LANES;
constexpr int PANEL_TOKENS = REGISTERS / 4;
// Several tasks for each thread even out slow cores, but each task starts with cache misses.
constexpr int MOST_TASKS_PER_THREAD = 8;
constexpr int64_t TASK_MULTIPLIES = 1 << 24;

// One block of one token. Each group of four is in the order 0 2 1 3, as `unpack` pairs weights.
struct InputBlock {
    int16_t pairs[PAIRS][2];
};

// One block of each row of a panel.
struct PanelBlock {
    Shorts pairs[PAIRS][PANEL_VECTORS];
    Floats scales[PANEL_VECTORS];
};

// Rounds one token's activations to 16 bits, and returns their scale.
inline float quantise(const float* values, int blocks, InputBlock* rounded, int64_t stride) {
    Floats most = broadcast(1e-30f);
    for (int i = 0; i < blocks * BLOCK; i += 2 * LANES) {
        Floats a = load_floats(values + i), b = load_floats(values + i + LANES);
        most = max(most, max(max(a, -a), max(b, -b)));
    }
    float scale = max_of_lanes(most) / INT16_MAX, inverse = 1 / scale;
    for (int block = 0; block < blocks; block++) {
        UNROLL for (int i = 0; i < BLOCK; i += LANES) {
            Ints whole = (Ints)(load_floats(values + block * BLOCK + i) * inverse + ROUNDER);
            whole = (Ints)INTRINSIC(shuffle_ps)((Floats)whole, (Floats)whole, 0b11'01'10'00);
            store(rounded[block * stride].pairs[i / 2], __builtin_convertvector(whole, Halves));
        }
    }
    return scale;
}

// Reads one block from each of LANES rows. Calls `use(i, pairs)` with the i-th pair of weights of
// all rows, and returns the rows' scales.
template <class Use>
INLINE Floats unpack(const char* block, size_t row_bytes, Use use) {
    UNROLL for (int half = 0; half < 2; half++) {
        const char* weights = block + sizeof(Half) + 16 * half;
        Register fours[4];
        transpose([&](int row) { return weights + row * row_bytes; }, fours);
        UNROLL for (int i = 0; i < 4; i++) {
            use(8 * half + 2 * i, (Shorts)fours[i] << 8 >> 8);
            use(8 * half + 2 * i + 1, (Shorts)fours[i] >> 8);
        }
    }
    Halves scales{};
    UNROLL for (int row = 0; row < LANES; row++) scales[row] = load<Half>(block + row * row_bytes);
    return to_floats(scales);
}

class Product {
  public:
    static bool supports(const ggml_tensor* op) {
        const ggml_tensor *weights = op->src[0], *input = op->src[1];
        bool is_repacked = weights->extra, has_hint = op->op_params[1] != GGML_HINT_NONE;
        return has_rows_of(weights, GGML_TYPE_Q8_0) && has_rows_of(input, GGML_TYPE_F32) &&
               op->type == GGML_TYPE_F32 && ggml_is_contiguous(op) && ggml_is_matrix(weights) &&
               weights->ne[1] >= PANEL_ROWS && !is_repacked && !has_hint;
    }

    Product(const ggml_tensor* op, Scratch& scratch)
        : weights(op->src[0]), input(op->src[1]), output((float*)op->data), rows(weights->ne[1]),
          row_bytes(weights->nb[1]), blocks(weights->ne[0] / BLOCK), tokens(ggml_nrows(input)),
          is_streamed(tokens <= STREAMED_TOKENS), group(is_streamed ? tokens : PANEL_TOKENS) {
        int64_t length = round_up(tokens, group) * blocks;
        if (is_streamed) {  // Each thread quantises for itself, which is quicker than a barrier.
            rounded = scratch.own<InputBlock>(length);
            scales = scratch.own<float>(tokens);
        } else {
            rounded = scratch.shared<InputBlock>(length);
            scales = scratch.shared<float>(tokens);
            panel = scratch.own<PanelBlock>(blocks);
        }
    }

    void run(const ggml_compute_params& thread) const {
        int threads = thread.nth;
        if (is_streamed) {
            quantise_tokens(0, tokens);
        } else {
            quantise_tokens(tokens * thread.ith / threads, tokens * (thread.ith + 1) / threads);
            ggml_barrier(thread.threadpool);
        }
        int64_t panels = rows / PANEL_ROWS;
        int64_t each = ceil_div(rows * blocks * BLOCK * tokens, threads * TASK_MULTIPLIES);
        int tasks = lesser(panels, threads * lesser(each, MOST_TASKS_PER_THREAD));
        share_tasks(thread, tasks, [&](int task) {
            int64_t end = task + 1 == tasks ? rows : panels * (task + 1) / tasks * PANEL_ROWS;
            multiply_rows(panels * task / tasks * PANEL_ROWS, end);
        });
    }

  private:
    const ggml_tensor *weights, *input;
    float* output;
    int64_t rows, row_bytes, blocks, tokens;
    bool is_streamed;
    int group;            // Tokens that are multiplied together.
    InputBlock* rounded;  // By group, block and token.
    float* scales;        // By token.
    PanelBlock* panel = nullptr;

    void quantise_tokens(int64_t first, int64_t end) const {
        for (int64_t token = first; token < end; token++) {
            int64_t i1 = token % input->ne[1], matrix = token / input->ne[1];
            auto values = row_of<float>(input, i1, matrix % input->ne[2], matrix / input->ne[2]);
            InputBlock* to = rounded + token / group * group * blocks + token % group;
            scales[token] = quantise(values, blocks, to, group);
        }
    }

    // The last step goes back over some rows, if the range is not a whole number of steps.
    void multiply_rows(int64_t first, int64_t end) const {
        int step = is_streamed ? LANES : PANEL_ROWS;
        for (int64_t next = first; next < end; next += step) {
            int64_t row = lesser(next, end - step);
            if (is_streamed) {
                with_constant<STREAMED_TOKENS>(tokens, [&](auto n) { multiply_streamed<n>(row); });
                continue;
            }
            fill_panel(row);
            for (int64_t token = 0; token < tokens; token += group) {
                int count = lesser(group, tokens - token);
                with_constant<PANEL_TOKENS>(count, [&](auto n) { multiply_panel<n>(row, token); });
            }
        }
    }

    // Another core has often read this memory last, and a store would wait for it.
    void prefetch_output(int64_t row, int64_t first_token, int count) const {
        if (row + 2 * PANEL_ROWS > rows) return;
        for (int64_t token = first_token; token < first_token + count; token++) {
            __builtin_prefetch(output + token * rows + row + PANEL_ROWS, /* for writing */ 1);
        }
    }

    template <int TOKENS>
    void multiply_streamed(int64_t row) const {
        const char* first = row_of<char>(weights, row);
        const char* ahead = first + LANES * row_bytes;
        prefetch_output(row, 0, TOKENS);
        Floats sums[TOKENS] = {};
        for (int block = 0; block < blocks; block++) {
            prefetch(ahead + block * LANES * BLOCK_BYTES, LANES * BLOCK_BYTES);
            const InputBlock* x = rounded + block * TOKENS;
            Ints dots[TOKENS] = {};
            Floats scale = unpack(first + block * BLOCK_BYTES, row_bytes, [&](int i, Shorts pairs) {
                UNROLL for (int t = 0; t < TOKENS; t++) {
                    dots[t] = add_products(dots[t], pairs, broadcast_pair(x[t].pairs[i]));
                }
            });
            UNROLL for (int t = 0; t < TOKENS; t++) sums[t] += to_floats(dots[t]) * scale;
        }
        UNROLL for (int t = 0; t < TOKENS; t++) store(output + t * rows + row, sums[t] * scales[t]);
    }

    void fill_panel(int64_t row) const {
        for (int v = 0; v < PANEL_VECTORS; v++) {
            const char* first = row_of<char>(weights, row + v * LANES);
            for (int block = 0; block < blocks; block++) {
                PanelBlock& to = panel[block];
                auto keep = [&](int i, Shorts pairs) { to.pairs[i][v] = pairs; };
                to.scales[v] = unpack(first + block * BLOCK_BYTES, row_bytes, keep);
            }
        }
    }

    template <int TOKENS>
    void multiply_panel(int64_t row, int64_t token) const {
        // Each group of tokens prefetches its share of the next panel.
        int share = ceil_div(PANEL_ROWS * BLOCK_BYTES * PANEL_TOKENS, tokens);
        const char* ahead = row_of<char>(weights, row + PANEL_ROWS);
        ahead += token / PANEL_TOKENS * blocks * share;
        prefetch_output(row, token, TOKENS);
        Floats sums[TOKENS][PANEL_VECTORS] = {};
        for (int block = 0; block < blocks; block++) {
            prefetch(ahead + block * share, share);
            const PanelBlock& w = panel[block];
            const InputBlock* x = rounded + token * blocks + block * PANEL_TOKENS;
            Ints dots[TOKENS][PANEL_VECTORS] = {};
            UNROLL for (int i = 0; i < PAIRS; i++) {
                UNROLL for (int t = 0; t < TOKENS; t++) {
                    Shorts pair = broadcast_pair(x[t].pairs[i]);
                    UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
                        dots[t][v] = add_products(dots[t][v], w.pairs[i][v], pair);
                    }
                }
            }
            UNROLL for (int t = 0; t < TOKENS; t++) {
                UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
                    sums[t][v] += to_floats(dots[t][v]) * w.scales[v];
                }
            }
        }
        UNROLL for (int t = 0; t < TOKENS; t++) {
            float* to = output + (token + t) * rows + row;
            UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
                store(to + v * LANES, sums[t][v] * scales[token + t]);
            }
        }
    }
};

}  // namespace matmul
