// Finds the cells of the KV cache that a block of tokens attends to, a tile at a time.
#pragma once

#include "support.h"

namespace attention {

constexpr int TILE = 64;  // Cells.
constexpr int BLOCK_TOKENS = 32;
constexpr Half MASKED = 0xFC00;  // -infinity

// Consecutive tokens of one sequence.
struct Block {
    int64_t sequence, first_token;
    int tokens;
};

// One tile's cells, each with all its heads. A cell that no token of the block sees is replaced
// with one that some token does, since an unused cell may hold anything, NaN included.
struct Cells {
    int64_t column;  // The first, in the mask.
    const char* keys[TILE];
    const char* values[TILE];
    Half masks[BLOCK_TOKENS][TILE];
};

struct Cache {
    const ggml_tensor *keys, *values, *mask;
    const ggml_tensor* cell_lists;  // If sequences share the cache: the cell of each mask column.

    int64_t columns() const { return cell_lists ? cell_lists->ne[0] : keys->ne[1]; }

    // Looks at every `step`-th tile from `column` on, for one of which the block sees anything.
    bool find_cells(const Block& block, int64_t column, int step, Cells& cells) const {
        for (; column < columns(); column += step * TILE) {
            Half seen[TILE] = {};
            for (int token = 0; token < block.tokens; token++) {
                copy_mask(block.sequence, block.first_token + token, column, cells.masks[token]);
                for (int i = 0; i < TILE; i++) seen[i] |= cells.masks[token][i] ^ MASKED;
            }
            int first_seen = 0;
            while (first_seen < TILE && !seen[first_seen]) first_seen++;
            if (first_seen == TILE) continue;

            int64_t stream = cell_lists ? 0 : block.sequence;
            for (int i = 0; i < TILE; i++) {
                int64_t cell = column + (seen[i] ? i : first_seen);
                if (cell_lists) cell = row_of<int32_t>(cell_lists, block.sequence)[cell];
                cells.keys[i] = row_of<char>(keys, cell, 0, stream);
                cells.values[i] = row_of<char>(values, cell, 0, stream);
            }
            cells.column = column;
            return true;
        }
        return false;
    }

  private:
    void copy_mask(int64_t sequence, int64_t token, int64_t column, Half* to) const {
        int count = lesser(TILE, columns() - column);
        const Half* from = row_of<Half>(mask, token, 0, sequence % mask->ne[3]) + column;
        memcpy(to, from, count * sizeof(Half));
        for (int i = count; i < TILE; i++) to[i] = MASKED;
    }
};

// Prefetches the next tile in small, even steps, as memory cannot keep up with a burst.
class Prefetcher {
  public:
    // `cells` is null after the last tile. `steps` is how often `step` will be called.
    Prefetcher(const Cells* cells, int cell_bytes, int steps)
        : cells(cells), cell_bytes(cell_bytes), steps(steps), cell(cells ? 0 : TILE) {}

    INLINE void step() {
        credit += TILE * cell_bytes;
        for (; credit > 0 && cell < TILE; credit -= steps * CACHE_LINE) {
            __builtin_prefetch(cells->keys[cell] + offset, 0, /* into the second level */ 2);
            __builtin_prefetch(cells->values[cell] + offset, 0, 2);
            offset += CACHE_LINE;
            if (offset >= cell_bytes) {
                offset = 0;
                cell++;
            }
        }
    }

  private:
    const Cells* cells;
    int cell_bytes, steps, cell, offset = 0;
    int64_t credit = 0;  // Bytes that are due, times `steps`.
};

}  // namespace attention
