// Flash attention over an F16 KV cache.
//
// A task takes a block of one sequence's tokens, with all their heads, through the cache tile by
// tile. So a cell is read once for the whole block, and memory is read in order. If there are too
// few blocks for the threads, several tasks split a block's tiles, and their sums are merged.
#pragma once

#include "attention_tile.h"

namespace attention {

constexpr int BLOCK_TOKENS = 32;
constexpr int LARGEST_HEAD = 512;
constexpr Half MASKED = 0xFC00;  // -infinity

// The cells of one tile. Those that no token of the block sees point to one that some token does,
// since an unused cell may hold anything, NaN included.
struct Cells {
    int64_t column;  // In the mask.
    const char* keys[TILE];
    const char* values[TILE];
    Half masks[BLOCK_TOKENS][TILE];
};

struct Block {
    int64_t sequence, first_token;
    int tokens;
};

class Attention {
  public:
    static bool supports(const ggml_tensor* op) {
        const ggml_tensor *q = op->src[0], *k = op->src[1], *v = op->src[2], *mask = op->src[3];
        auto is_cache = [](const ggml_tensor* cache) {
            int64_t size = cache->ne[0];
            return has_rows_of(cache, GGML_TYPE_F16) && size % 16 == 0 && size <= LARGEST_HEAD;
        };
        bool has_alibi = load<float>(&op->op_params[1]) != 0;
        return has_rows_of(q, GGML_TYPE_F32) && is_cache(k) && is_cache(v) && !has_alibi &&
               k->ne[2] == v->ne[2] && op->type == GGML_TYPE_F32 &&
               mask && has_rows_of(mask, GGML_TYPE_F16) && mask->ne[2] == 1;
    }

    Attention(const ggml_tensor* op, int threads, Scratch& scratch)
        : op(op), q(op->src[0]), k(op->src[1]), v(op->src[2]), mask(op->src[3]), sinks(op->src[4]),
          cell_lists(op->src[5]), columns(cell_lists ? cell_lists->ne[0] : k->ne[1]),
          heads(q->ne[2]), group(heads / k->ne[2]) {
        blocks_per_sequence = ceil_div(q->ne[1], BLOCK_TOKENS);
        block_tokens = ceil_div(q->ne[1], blocks_per_sequence);
        blocks = blocks_per_sequence * q->ne[3];
        // With four tasks for each thread, it matters little if some take longer than others.
        splits = blocks == 1 || threads == 1 ? threads : lesser(threads, ceil_div(4 * threads, blocks));
        splits = lesser(splits, ceil_div(columns, TILE));

        tile.key_size = k->ne[0];
        tile.value_size = v->ne[0];
        tile.value_width = round_up(tile.value_size, STRIP);
        tile.softcap = load<float>(&op->op_params[2]);
        tile.keys = scratch.take<Half>(threads * TILE * tile.key_size);
        tile.values = scratch.take<Half>(threads * TILE * tile.value_width);
        // Sums are kept for each task if they will be merged, and otherwise for each thread.
        int64_t rows = block_tokens * heads, kept = splits > 1 ? blocks * splits : threads;
        queries = scratch.take<float>(threads * rows * tile.key_size);
        outputs = scratch.take<float>(kept * rows * tile.value_width);
        softmax = scratch.take<Softmax>(kept * rows);
    }

    void run(const ggml_compute_params& thread) {
        tile.keys += thread.ith * TILE * tile.key_size;
        tile.values += thread.ith * TILE * tile.value_width;
        queries += thread.ith * block_tokens * heads * tile.key_size;
        memset(tile.values, 0, TILE * tile.value_width * sizeof(Half));
        share_tasks(thread, blocks * splits, [&](int task) {
            Block block = block_at(task / splits);
            int sums = splits > 1 ? task : thread.ith;
            attend(block, task % splits, sums);
            if (splits == 1) finish(block, sums, 0, 1);
        });
        if (splits == 1) return;
        ggml_barrier(thread.threadpool);
        for (int i = 0; i < blocks; i++) finish(block_at(i), i * splits, thread.ith, thread.nth);
    }

  private:
    const ggml_tensor *op, *q, *k, *v, *mask, *sinks, *cell_lists;
    int64_t columns;
    int heads, group;  // `group` query heads share a KV head.
    int blocks_per_sequence, block_tokens, blocks, splits;
    Tile tile;
    float *queries, *outputs;
    Softmax* softmax;

    // Later tokens see more cells, so their blocks go first.
    Block block_at(int index) const {
        int64_t first = (blocks_per_sequence - 1 - index % blocks_per_sequence) * block_tokens;
        return {index / blocks_per_sequence, first, (int)lesser(block_tokens, q->ne[1] - first)};
    }

    // The rows that share a KV head are consecutive.
    int row_index(const Block& block, int token, int head) const {
        return (head / group * block.tokens + token) * group + head % group;
    }

    Rows rows_from(int sums, int row) const {
        int64_t index = (int64_t)sums * block_tokens * heads + row;
        return {queries + row * tile.key_size, outputs + index * tile.value_width, softmax + index};
    }

    void start(const Block& block, int sums) const {
        float scale = load<float>(&op->op_params[0]) * LOG2_E;
        for (int token = 0; token < block.tokens; token++) {
            for (int head = 0; head < heads; head++) {
                Rows row = rows_from(sums, row_index(block, token, head));
                auto query = row_of<float>(q, block.first_token + token, head, block.sequence);
                for (int d = 0; d < tile.key_size; d += LANES) {
                    store(row.queries + d, load_floats(query + d) * scale);
                }
                memset(row.outputs, 0, tile.value_width * sizeof(float));
                *row.softmax = {Floats{}, NO_SCORE};
            }
        }
    }

    // Finds this split's first tile, from `column` on, of which the block sees anything.
    bool find_cells(const Block& block, int64_t column, Cells& cells) const {
        for (; column < columns; column += splits * TILE) {
            int count = lesser(TILE, columns - column);
            Half seen[TILE] = {};
            for (int token = 0; token < block.tokens; token++) {
                Half* to = cells.masks[token];
                auto from = row_of<Half>(mask, block.first_token + token, 0, block.sequence % mask->ne[3]);
                memcpy(to, from + column, count * sizeof(Half));
                for (int i = count; i < TILE; i++) to[i] = MASKED;
                for (int i = 0; i < TILE; i++) seen[i] |= to[i] ^ MASKED;
            }
            int first_seen = 0;
            while (first_seen < TILE && !seen[first_seen]) first_seen++;
            if (first_seen == TILE) continue;

            int64_t stream = cell_lists ? 0 : block.sequence;
            const int32_t* list = cell_lists ? row_of<int32_t>(cell_lists, block.sequence) : nullptr;
            for (int i = 0; i < TILE; i++) {
                int64_t at = column + (seen[i] ? i : first_seen), cell = list ? list[at] : at;
                cells.keys[i] = row_of<char>(k, cell, 0, stream);
                cells.values[i] = row_of<char>(v, cell, 0, stream);
            }
            cells.column = column;
            return true;
        }
        return false;
    }

    void attend(const Block& block, int split, int sums) const {
        start(block, sums);
        Cells pair[2];
        bool has_next = find_cells(block, split * TILE, pair[0]);
        for (int turn = 0; has_next; turn ^= 1) {
            Cells &cells = pair[turn], &next = pair[turn ^ 1];
            has_next = find_cells(block, cells.column + splits * TILE, next);
            for (int kv_head = 0; kv_head < k->ne[2]; kv_head++) {
                if (has_next) {
                    for (int i = 0; i < TILE; i++) {
                        prefetch(next.keys[i] + kv_head * k->nb[2], tile.key_size * sizeof(Half));
                        prefetch(next.values[i] + kv_head * v->nb[2], tile.value_size * sizeof(Half));
                    }
                }
                tile.fill(cells.keys, kv_head * k->nb[2], cells.values, kv_head * v->nb[2]);
                int rows = block.tokens * group;
                for (int row = 0; row < rows; row += STRIP_ROWS) {
                    int count = lesser(STRIP_ROWS, rows - row);
                    const Half* masks[STRIP_ROWS];
                    for (int r = 0; r < count; r++) masks[r] = cells.masks[(row + r) / group];
                    Rows strip = rows_from(sums, kv_head * rows + row);
                    with_constant<STRIP_ROWS>(count, [&](auto n) { tile.attend<n>(strip, masks); });
                }
            }
        }
    }

    // Merges the splits' sums and writes the result, for one of `parts` parts of the block's rows.
    void finish(const Block& block, int first_sums, int part, int parts) const {
        int rows = block.tokens * heads;
        for (int i = rows * part / parts; i < rows * (part + 1) / parts; i++) {
            int token = i / heads, head = i % heads, row = row_index(block, token, head);
            // A sink is one more score, with no value.
            float sink = sinks ? row_of<float>(sinks, 0)[head] * LOG2_E : -INFINITY;
            float top = sink;
            for (int split = 0; split < splits; split++) {
                top = fmaxf(top, rows_from(first_sums + split, row).softmax->top);
            }
            float total = sinks ? exp2f(sink - top) : 0;
            Floats merged[LARGEST_HEAD / LANES];
            int vectors = tile.value_size / LANES;
            for (int split = 0; split < splits; split++) {
                Rows sums = rows_from(first_sums + split, row);
                float weight = exp2f(sums.softmax->top - top);
                total += weight * sum_of_lanes(sums.softmax->total);
                for (int d = 0; d < vectors; d++) {
                    merged[d] = (split ? merged[d] : Floats{}) + weight * load_floats(sums.outputs + d * LANES);
                }
            }
            float* result = row_of<float>(op, head, block.first_token + token, block.sequence);
            float inverse = total == 0 ? 0 : 1 / total;
            for (int d = 0; d < vectors; d++) store(result + d * LANES, merged[d] * inverse);
        }
    }
};

}  // namespace attention
