// Products with packed weights.
#pragma once

#include "panel.h"
#include "pool.h"

// Pairs of panels, as [pairs][blocks][2], padded with zeros. The vectors are padded likewise. See packing.py.
struct Matrix {
  const void* blocks;
  int64_t type, depth, columns;
  const float* bias;  // may be null
  // int8 only: a weight is its integer times the scale of its term and the scale of its column.
  const float* term_scales;
  const float* column_scales;

  // Calls `function` with the blocks as their own type. The numbers are those of WEIGHT_TYPES in descriptors.py.
  template <class Function>
  void with_blocks(Function function) const {
    if (type == 0) return function(static_cast<const BFloat16Block*>(blocks));
    if (type == 1) return function(static_cast<const Float16Block*>(blocks));
    if (type == 2) return function(static_cast<const Float32Block*>(blocks));
    return function(static_cast<const Int8Block*>(blocks));
  }
};

template <class Block>
struct BlockOfPair {
  const Block* pair;

  INLINE const Block* operator()(int panel, int64_t index) const { return pair + 2 * index + panel; }
};

template <class Block>
float weight_at(const Block& block, int term, int column) {
  float columns[kWidth];
  store(columns, block.widen(term / 2, term % 2));
  return columns[column];
}

inline float weight_at(const Int8Block& block, int term, int column) {
  return block.values[term / 2][column][term % 2];
}

// Copies a row into its tile, in which blocks are `stride` apart. Returns what its products must be multiplied by.
inline float place_row(float* tile, int64_t stride, const float* x, const Matrix& matrix) {
  for (int64_t i = 0; i < matrix.depth; i += kWidth, tile += stride) store(tile, load_up_to(matrix.depth - i, x + i));
  return 1;
}

// For int8 weights, the row becomes 16-bit integers: as fine as they can be without any sum overflowing 32 bits.
inline float place_row(int32_t* tile, int64_t stride, const float* x, const Matrix& matrix) {
  const auto scaled = [&](int64_t i) { return load_up_to(matrix.depth - i, x + i) * load(matrix.term_scales + i); };
  Vec largest = broadcast(1e-30f), total = broadcast(0);
  for (int64_t i = 0; i < matrix.depth; i += kWidth) {
    const Vec magnitudes = larger(scaled(i), broadcast(0) - scaled(i));
    largest = larger(magnitudes, largest);
    total = total + magnitudes;
  }
  const float most_in_all = 0.999f * (INT32_MAX / 127) - matrix.depth / 2;  // less what rounding may add
  const float unit = std::max(sum_of(total) / most_in_all, largest_of(largest) / INT16_MAX);
  for (int64_t i = 0; i < matrix.depth; i += kWidth, tile += stride) {
    int32_t rounded[kWidth];
    int16_t low_halves[kWidth];
    store(rounded, multiply_add(scaled(i), broadcast(1 / unit), broadcast(kRounder)));
    std::copy_n(rounded, kWidth, low_halves);
    std::memcpy(tile, low_halves, sizeof low_halves);
  }
  return unit;
}

// On Zen 4, unquantised weights arrive up to a tenth sooner that way, though int8 ones are slower by as much.
inline bool streams_into_first_cache() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

// Calls finish(row, pair, left, right) with the sums of each row for each pair of panels.
template <class Block, class Finish>
void multiply(Pool* pool, const float* x, int64_t rows, const Matrix& matrix, const Block* weights, int pairs,
              Finish finish) {
  constexpr int64_t kBandTiles = 96 / kTileRows;  // few enough to stay in cache while all the weights pass by
  constexpr int kBytesEachFetch = 2 * sizeof(Block) / Block::kSteps;
  const int64_t blocks = divide_up(matrix.depth, kWidth), row_size = blocks * Block::kSteps;
  const Tiling tiling{int(rows)};

  static thread_local Scratch input_memory, unit_memory;
  auto* const inputs = input_memory.take<typename Block::Input>(rows * row_size);
  float* const units = unit_memory.take<float>(rows);
  pool->for_each_row(rows, [&](int64_t row) {
    const int64_t tile = tiling.tile_of(row), first = tiling.first_row(tile);
    auto* at = inputs + first * row_size + (row - first) * Block::kSteps;
    units[row] = place_row(at, tiling.rows_in(tile) * Block::kSteps, x + row * matrix.depth, matrix);
  });

  const bool into_first_cache = streams_into_first_cache() && !std::is_same_v<Block, Int8Block>;
  const int64_t near_bytes = into_first_cache ? 4096 : 8192;
  const int bands = divide_up(tiling.tiles, kBandTiles);
  pool->run(bands * pairs, [&](int task) {
    const int pair = task % pairs, band = task / pairs;
    const int first_tile = band * tiling.tiles / bands, tiles = (band + 1) * tiling.tiles / bands - first_tile;
    const Block* const own = weights + pair * 2 * blocks;
    const auto block_at = BlockOfPair<Block>{own};
    // The tiles share the fetching of the next pair.
    const char* ahead = rows <= kFewRows ? (const char*)own + near_bytes : (const char*)(own + 2 * blocks);
    const int64_t pace = (kBytesEachFetch + tiles - 1) / tiles;
    for (int64_t tile = first_tile; tile < first_tile + tiles; tile++, ahead += pace * row_size) {
      const int64_t first = tiling.first_row(tile), count = tiling.rows_in(tile);
      typename Block::Sums sums[kTileRows][2];
      const Fetcher fetcher{ahead, pace, into_first_cache};
      multiply_rows<Block>(count, sums, Start::kFromZero, inputs + first * row_size, blocks, block_at, fetcher);
      for (int64_t i = 0; i < count; i++) {
        const auto value = [&](int panel) {
          if constexpr (std::is_same_v<Block, Int8Block>) {
            const Vec scales = load(matrix.column_scales + (2 * pair + panel) * kWidth) * broadcast(units[first + i]);
            return to_floats(sums[i][panel]) * scales;
          } else {
            return sums[i][panel];
          }
        };
        finish(first + i, pair, value(0), value(1));
      }
    }
  });
}

// out = x W' + bias.
inline void linear(Pool* pool, float* out, const float* x, int64_t rows, const Matrix* matrix) {
  const int64_t columns = matrix->columns;
  const auto finish = [=, bias = matrix->bias](int64_t row, int64_t pair, Vec left, Vec right) {
    int64_t column = pair * 2 * kWidth;
    for (const Vec& sums : {left, right}) {
      store_up_to(columns - column, out + row * columns + column, bias ? sums + load(bias + column) : sums);
      column += kWidth;
    }
  };
  matrix->with_blocks([&](auto* blocks) {
    multiply(pool, x, rows, *matrix, blocks, divide_up(columns, 2 * kWidth), finish);
  });
}

// out = silu(x G') * (x U'), where each pair is a panel of G and the same panel of U.
inline void gated_linear(Pool* pool, float* out, const float* x, int64_t rows, const Matrix* matrix) {
  const int64_t columns = matrix->columns;
  const auto finish = [=](int64_t row, int64_t pair, Vec gate, Vec up) {
    const int64_t column = pair * kWidth;
    const Vec silu = gate / (broadcast(1) + exponential(broadcast(0) - gate));
    store_up_to(columns - column, out + row * columns + column, silu * up);
  };
  matrix->with_blocks([&](auto* blocks) {
    multiply(pool, x, rows, *matrix, blocks, divide_up(columns, kWidth), finish);
  });
}

// Reads embeddings out of packed weights, so that a tied output head needs no second copy.
inline void embed(Pool* pool, float* out, const int64_t* token_ids, int64_t rows, const Matrix* table) {
  table->with_blocks([&](auto* blocks) {
    pool->for_each_row(rows, [&](int64_t row) {
      const int64_t token = token_ids[row], panel = token / kWidth, column = token % kWidth;
      const auto* pair = blocks + panel / 2 * 2 * divide_up(table->depth, kWidth);
      for (int64_t term = 0; term < table->depth; term++) {
        float value = weight_at(pair[term / kWidth * 2 + panel % 2], term % kWidth, column);
        if (table->term_scales) value *= table->term_scales[term] * table->column_scales[token];
        out[row * table->depth + term] = value;
      }
    });
  });
}
