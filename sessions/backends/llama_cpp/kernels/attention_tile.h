// The arithmetic of attention: a few query rows against one tile of the KV cache, with an online
// softmax. Scores are in units of log2, as a power of 2 is the cheapest exponential.
#pragma once

#include <math.h>

#include "attention_cells.h"

namespace attention {

// A strip is the part of a matrix product whose sums fit in registers.
constexpr int STRIP_VECTORS = 4;
constexpr int STRIP = STRIP_VECTORS * LANES;
constexpr int STRIP_ROWS = REGISTERS * 3 / 4 / STRIP_VECTORS;
constexpr int STEP = 8;  // Turns of a loop between two steps of the prefetcher.
constexpr float LOG2_E = 1.44269504f;
constexpr float NO_SCORE = -1e30f;  // Not -infinity, which cannot be subtracted from itself.

// The softmax of one query head of one token, over the cells so far.
struct Softmax {
    Floats total;  // Its lanes add up to the sum of 2^(score - top).
    float top;     // The highest score.
};

// Consecutive rows. A row is one query head of one token.
struct Rows {
    float* queries;  // Scaled.
    float* outputs;  // The sum of 2^(score - top) * value.
    Softmax* softmax;
};

// Adds the product of ROWS rows of `a` and STRIP columns of `b` to `c`, or sets `c` to it.
template <int ROWS, bool ADD>
INLINE void multiply_strip(const float* a, int depth, const Half* b, int width, float* c,
                           Prefetcher& next) {
    Floats sums[ROWS][STRIP_VECTORS];
    UNROLL for (int r = 0; r < ROWS; r++) {
        UNROLL for (int v = 0; v < STRIP_VECTORS; v++) {
            sums[r][v] = ADD ? load_floats(c + r * width + v * LANES) : Floats{};
        }
    }
    for (int i = 0; i < depth; next.step()) {
        DO_NOT_UNROLL for (int j = 0; j < STEP; j++, i++, b += width) {
            Floats factors[ROWS];
            UNROLL for (int r = 0; r < ROWS; r++) factors[r] = broadcast(a[r * depth + i]);
            UNROLL for (int v = 0; v < STRIP_VECTORS; v++) {
                Floats column = load_floats(b + v * LANES);
                UNROLL for (int r = 0; r < ROWS; r++) sums[r][v] += factors[r] * column;
            }
        }
    }
    UNROLL for (int r = 0; r < ROWS; r++) {
        UNROLL for (int v = 0; v < STRIP_VECTORS; v++) store(c + r * width + v * LANES, sums[r][v]);
    }
}

// One KV head's keys and values for TILE cells, copied so that they are close together.
struct Tile {
    int key_size, value_size;
    int value_width;  // Rounded up to whole strips. What the further columns hold is never used.
    float softcap;    // 0 for none.
    Half* keys;       // By dimension and cell.
    Half* values;     // By cell and dimension. It also has room for the keys.

    // How often `fill` and so many calls of `attend` step the prefetcher.
    int prefetch_steps(int strips) const {
        int turns = TILE * (key_size + value_width) / STRIP;
        return (2 * TILE + strips * turns) / STEP;
    }

    // The offsets lead from a cell's address to this head.
    void fill(const Cells& cells, size_t key_offset, size_t value_offset, Prefetcher& next) const {
        // Cells are often a multiple of 4 KiB apart, and then evict each other from the CPU's
        // first-level cache. So each is read only once, to the place where the values will go.
        copy(cells.keys, key_offset, key_size, key_size, next);
        for (int first = 0; first < TILE; first += 2 * LANES) {
            for (int d = 0; d < key_size; d += 8) {
                const Half* from = values + first * key_size + d;
                Half* to = keys + d * TILE + first;
                Register columns[8];
                transpose([&](int cell) { return from + cell * key_size; }, columns);
                UNROLL for (int i = 0; i < 8; i++) store(to + i * TILE, columns[i]);
            }
        }
        copy(cells.values, value_offset, value_size, value_width, next);
    }

    // `masks` has each row's mask for this tile.
    template <int ROWS>
    void attend(Rows rows, const Half* const* masks, Prefetcher& prefetcher) const {
        Prefetcher next = prefetcher;  // A copy can stay in registers.
        alignas(CACHE_LINE) float scores[ROWS * TILE];
        for (int i = 0; i < TILE; i += STRIP) {
            multiply_strip<ROWS, false>(rows.queries, key_size, keys + i, TILE, scores + i, next);
        }
        if (softcap) cap(scores, ROWS * TILE);
        for (int r = 0; r < ROWS; r++) {
            float* output = rows.outputs + r * value_width;
            to_weights(scores + r * TILE, masks[r], rows.softmax[r], output);
        }
        for (int d = 0; d < value_width; d += STRIP) {
            float* outputs = rows.outputs + d;
            multiply_strip<ROWS, true>(scores, TILE, values + d, value_width, outputs, next);
        }
        prefetcher = next;
    }

  private:
    // Copies `size` elements from each cell into `values`, `width` apart.
    void copy(const char* const* cells, size_t offset, int size, int width,
              Prefetcher& next) const {
        Half* to = values;
        for (int cell = 0; cell < TILE; cell++, to += width) {
            const Half* from = (const Half*)(cells[cell] + offset);
            for (int d = 0; d < size; d += 16) store(to + d, load<__m256i>(from + d));
            if (cell % STEP == 0) next.step();
        }
    }

    // Replaces each score with limit * tanh(score / limit).
    void cap(float* scores, int count) const {
        float limit = softcap * LOG2_E;
        for (int i = 0; i < count; i += LANES) {
            Floats score = load_floats(scores + i);
            Floats decay = power_of_2(max(score, -score) * (-2 / softcap));
            Floats size = limit * (1 - decay) / (1 + decay);
            store(scores + i, score < 0 ? -size : size);
        }
    }

    // Replaces one row's scores with 2^(score + mask - top). A new top rescales the row's sums.
    INLINE void to_weights(float* scores, const Half* mask, Softmax& softmax, float* output) const {
        Floats masked[TILE / LANES];
        Floats top = broadcast(softmax.top);
        UNROLL for (int v = 0; v < TILE / LANES; v++) {
            masked[v] = load_floats(scores + v * LANES) + load_floats(mask + v * LANES) * LOG2_E;
            top = max(top, masked[v]);
        }
        if (any_greater(top, broadcast(softmax.top))) {
            top = broadcast(max_of_lanes(top));
            Floats shrink = power_of_2(softmax.top - top);
            for (int d = 0; d < value_width; d += LANES) {
                store(output + d, load_floats(output + d) * shrink);
            }
            softmax = {softmax.total * shrink, top[0]};
        }
        Floats total = softmax.total;
        UNROLL for (int v = 0; v < TILE / LANES; v++) {
            Floats weight = power_of_2(masked[v] - top);
            store(scores + v * LANES, weight);
            total += weight;
        }
        softmax.total = total;
    }
};

}  // namespace attention
