// Flash attention over an F16 KV cache.
//
// A task takes a block of one sequence's tokens, with all their heads, through the cache tile by
// tile. So a cell is read once for the whole block, and memory is read in order. If there are too
// few blocks for the threads, several tasks split a block's tiles, and their sums are merged.
#pragma once

#include "attention_tile.h"

namespace attention {

constexpr int LARGEST_HEAD = 512;
constexpr int TASKS_PER_THREAD = 4;  // Then it matters little if some take longer than others.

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

    Attention(const ggml_tensor* op, Scratch& scratch)
        : op(op), q(op->src[0]), sinks(op->src[4]),
          cache{op->src[1], op->src[2], op->src[3], op->src[5]}, heads(q->ne[2]),
          kv_heads(cache.keys->ne[2]), group(heads / kv_heads) {
        divide_work(scratch.threads);
        tile.key_size = cache.keys->ne[0];
        tile.value_size = cache.values->ne[0];
        tile.value_width = round_up(tile.value_size, STRIP);
        tile.softcap = load<float>(&op->op_params[2]);
        tile.keys = scratch.own<Half>(TILE * tile.key_size);
        tile.values = scratch.own<Half>(TILE * greater(tile.value_width, tile.key_size));
        // Sums are kept for each task if they will be merged, and otherwise for each thread.
        int rows = block_tokens * heads, kept = splits > 1 ? blocks * splits : scratch.threads;
        queries = scratch.own<float>(rows * tile.key_size);
        softmax = scratch.arrays<Softmax>(kept, rows);
        outputs = scratch.arrays<float>(kept, rows * tile.value_width);
    }

    void run(const ggml_compute_params& thread) const {
        share_tasks(thread, blocks * splits, [&](int task) {
            Block block = block_at(task / splits);
            int sums = splits > 1 ? task : thread.ith;
            start(block, sums);
            attend(block, task % splits, sums);
            if (splits == 1) finish(block, sums, 0, 1);
        });
        if (splits == 1) return;
        ggml_barrier(thread.threadpool);
        for (int i = 0; i < blocks; i++) finish(block_at(i), i * splits, thread.ith, thread.nth);
    }

  private:
    const ggml_tensor *op, *q, *sinks;
    Cache cache;
    int heads, kv_heads, group;  // `group` query heads share a KV head.
    int block_tokens, blocks_per_sequence, blocks, splits;
    Tile tile;
    float* queries;
    Arrays<Softmax> softmax;
    Arrays<float> outputs;

    void divide_work(int threads) {
        int64_t tokens = q->ne[1], sequences = q->ne[3], tiles = ceil_div(cache.columns(), TILE);
        // A short context has too few tiles to split among many threads, so it gets smaller blocks.
        int64_t fewest = ceil_div(2 * threads, sequences * tiles);
        block_tokens = ceil_div(tokens, greater(fewest, ceil_div(tokens, BLOCK_TOKENS)));
        blocks_per_sequence = ceil_div(tokens, block_tokens);
        blocks = blocks_per_sequence * sequences;
        splits = lesser(lesser(threads, tiles), ceil_div(TASKS_PER_THREAD * threads, blocks));
    }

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
        float* output = outputs[sums] + row * tile.value_width;
        return {queries + row * tile.key_size, output, softmax[sums] + row};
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

    void attend(const Block& block, int split, int sums) const {
        int rows = block.tokens * group;  // For each KV head.
        int cell_bytes = kv_heads * greater(tile.key_size, tile.value_size) * sizeof(Half);
        int steps = kv_heads * tile.prefetch_steps(ceil_div(rows, STRIP_ROWS));
        Cells pair[2];
        bool has_next = cache.find_cells(block, split * TILE, splits, pair[0]);
        for (int turn = 0; has_next; turn ^= 1) {
            Cells &cells = pair[turn], &next = pair[turn ^ 1];
            has_next = cache.find_cells(block, cells.column + splits * TILE, splits, next);
            Prefetcher ahead(has_next ? &next : nullptr, cell_bytes, steps);
            for (int head = 0; head < kv_heads; head++) {
                tile.fill(cells, head * cache.keys->nb[2], head * cache.values->nb[2], ahead);
                for (int row = 0; row < rows; row += STRIP_ROWS) {
                    with_constant<STRIP_ROWS>(lesser(STRIP_ROWS, rows - row), [&](auto count) {
                        const Half* masks[STRIP_ROWS];
                        for (int r = 0; r < count; r++) masks[r] = cells.masks[(row + r) / group];
                        tile.attend<count>(rows_from(sums, head * rows + row), masks, ahead);
                    });
                }
            }
        }
    }

    // Writes the result for one of `parts` parts of the block's rows.
    void finish(const Block& block, int first_sums, int part, int parts) const {
        int rows = block.tokens * heads;
        for (int i = rows * part / parts; i < rows * (part + 1) / parts; i++) {
            int token = i / heads, head = i % heads;
            float sink = sinks ? row_of<float>(sinks, 0)[head] * LOG2_E : -INFINITY;
            float* result = row_of<float>(op, head, block.first_token + token, block.sequence);
            merge(first_sums, row_index(block, token, head), sink, result);
        }
    }

    // Merges one row's sums from all splits. A sink is one more score, which has no value.
    void merge(int first_sums, int row, float sink, float* result) const {
        float top = sink;
        for (int split = 0; split < splits; split++) {
            top = fmaxf(top, softmax[first_sums + split][row].top);
        }
        float total = exp2f(sink - top), weights[GGML_MAX_N_THREADS];
        for (int split = 0; split < splits; split++) {
            const Softmax& sums = softmax[first_sums + split][row];
            weights[split] = exp2f(sums.top - top);
            total += weights[split] * sum_of_lanes(sums.total);
        }
        float inverse = total == 0 ? 0 : 1 / total;  // 0 if every cell is masked.
        for (int d = 0; d < tile.value_size; d += LANES) {
            Floats merged = {};
            for (int split = 0; split < splits; split++) {
                const float* output = rows_from(first_sums + split, row).outputs;
                merged += weights[split] * load_floats(output + d);
            }
            store(result + d, merged * inverse);
        }
    }
};

}  // namespace attention
