// Products with packed weights.
//
// A layout is `kTerms` terms of a pair of panels. It names the `Inputs` that it takes, can `multiply` a tile of them,
// and can read back a `term`. panel.h and groups.h have the layouts, and packing.py writes them.
#pragma once

#include "groups.h"
#include "panel.h"
#include "pool.h"

#ifdef BYTE_DOTS
using Int8Layout = Grouped<ByteGroup>;
#else
using Int8Layout = BlockPair<Int8Block>;
#endif

// The weights are [pairs of panels][terms / kTerms] of their layout, padded with zeros, as the vectors are.
struct Matrix {
  const void* weights;
  int64_t type, depth, columns;
  const float* bias;  // may be null
  // Integer weights only: each is also multiplied by the scale of its term and the scale of its column.
  const float* term_scales;
  const float* column_scales;

  // Calls `function` with the weights in their layout. The numbers are those of WEIGHT_TYPES in descriptors.py.
  template <class Function>
  void with_weights(Function function) const {
    if (type == 0) return function(static_cast<const BlockPair<BFloat16Block>*>(weights));
    if (type == 1) return function(static_cast<const BlockPair<Float16Block>*>(weights));
    if (type == 2) return function(static_cast<const BlockPair<Float32Block>*>(weights));
    if (type == 3) return function(static_cast<const Int8Layout*>(weights));
    if (type == 4) return function(static_cast<const Grouped<NibbleGroup<6>>*>(weights));
    return function(static_cast<const Grouped<NibbleGroup<4>>*>(weights));
  }

  INLINE Vec scaled_inputs(const float* x, int64_t term) const {
    return load_up_to(depth - term, x + term) * load(term_scales + term);
  }
};

// Copies a row into its tile, where its inputs are `stride` apart. Returns what its products must be multiplied by.
template <class Layout>
float place_row(typename Layout::Inputs* at, int64_t stride, const float* x, const Matrix& matrix, const Layout*) {
  for (int64_t i = 0; i < matrix.depth; i += kWidth, at += stride) at->set(load_up_to(matrix.depth - i, x + i));
  return 1;
}

template <class Group>
float place_row(ByteInputs* at, int64_t stride, const float* x, const Matrix& matrix, const Grouped<Group>*) {
  for (int64_t term = 0; term < matrix.depth; term += kGroupTerms, at += stride) {
    Vec values[kGroupTerms / kWidth];
    UNROLL for (int i = 0; i < kGroupTerms / kWidth; i++) values[i] = matrix.scaled_inputs(x, term + i * kWidth);
    at->set(values, Group::kZeroPoint);
  }
  return 1;
}

// The integers are as fine as they can be without any sum overflowing 32 bits.
inline float place_row(Int16Inputs* at, int64_t stride, const float* x, const Matrix& matrix,
                       const BlockPair<Int8Block>*) {
  Vec largest = broadcast(1e-30f), total = broadcast(0);
  for (int64_t i = 0; i < matrix.depth; i += kWidth) {
    const Vec magnitudes = magnitude(matrix.scaled_inputs(x, i));
    largest = larger(magnitudes, largest);
    total = total + magnitudes;
  }
  const float most_in_all = 0.999f * (INT32_MAX / 127) - matrix.depth / 2;  // less what rounding may add
  const float unit = std::max(sum_of(total) / most_in_all, largest_of(largest) / INT16_MAX);
  for (int64_t i = 0; i < matrix.depth; i += kWidth, at += stride)
    store_rounded(reinterpret_cast<int16_t*>(at->steps), matrix.scaled_inputs(x, i), 1 / unit);
  return unit;
}

// How a product of few rows asks for its weights.
struct Lookahead {
  int64_t bytes;
  bool into_first_cache;
};

// Each was the quickest where it was measured: on Zen 3 by 4%, and for unquantised weights on Zen 4 by up to 10%.
inline Lookahead lookahead_for([[maybe_unused]] const Matrix& matrix) {
#ifdef __x86_64__
  if (__builtin_cpu_is("amd") && kLanes == 8) return {1536, true};
  if (__builtin_cpu_is("amd") && !matrix.column_scales) return {4096, true};
#endif
  return {8192, false};
}

// How many bands of tiles there are. A band stays in cache while all the weights pass by, and a task is one band by
// one pair of panels. With many threads, a narrow matrix needs more bands to keep them all busy.
template <class Layout>
int count_bands(const Tiling& tiling, int pairs, int threads) {
  constexpr int kBandBytesForEachTerm = 384, kTasksEach = 4;
  constexpr int kBandTiles = kBandBytesForEachTerm * Layout::kTerms / sizeof(typename Layout::Inputs) / kTileRows;
  const int for_threads = std::min<int>(tiling.tiles, divide_up(kTasksEach * threads, pairs));
  return std::max<int>(divide_up(tiling.tiles, kBandTiles), for_threads);
}

// Calls finish(row, pair, left, right) with the sums of each row for each pair of panels.
template <class Layout, class Finish>
void multiply(Pool* pool, const float* x, int64_t rows, const Matrix& matrix, const Layout* weights, int pairs,
              Finish finish) {
  const int64_t length = divide_up(matrix.depth, Layout::kTerms);  // of a pair of panels, and of a row of inputs
  const Tiling tiling{int(rows)};

  static thread_local Scratch input_memory, unit_memory;
  auto* const inputs = input_memory.take<typename Layout::Inputs>(rows * length);
  float* const units = unit_memory.take<float>(rows);
  pool->for_each_row(rows, [&](int64_t row) {
    const int64_t tile = tiling.tile_of(row), first = tiling.first_row(tile);
    auto* at = inputs + first * length + (row - first);
    units[row] = place_row(at, tiling.rows_in(tile), x + row * matrix.depth, matrix, weights);
  });

  const Lookahead near = lookahead_for(matrix);
  const int64_t lines = length * sizeof(Layout) / kLineBytes;
  const int bands = count_bands<Layout>(tiling, pairs, pool->threads());
  pool->run_watched(bands * pairs, [&](int task) {
    const int pair = task % pairs, band = task / pairs;
    const int first_tile = band * tiling.tiles / bands, tiles = (band + 1) * tiling.tiles / bands - first_tile;
    const Layout* const own = weights + pair * length;
    // The tiles share the fetching of the next pair.
    const char* ahead = rows <= kFewRows ? (const char*)own + near.bytes : (const char*)(own + length);
    const int64_t pace = divide_up(kLineBytes, tiles);
    for (int64_t tile = first_tile; tile < first_tile + tiles; tile++, ahead += pace * lines) {
      const int64_t first = tiling.first_row(tile), count = tiling.rows_in(tile);
      Vec sums[kTileRows][2];
      const Fetcher fetcher{ahead, pace, near.into_first_cache};
      with_rows(count, [&](auto tile_rows) {
        Layout::template multiply<tile_rows>(sums, inputs + first * length, own, length, fetcher);
      });
      for (int64_t i = 0; i < count; i++) {
        const auto value = [&](int panel) {
          if (!matrix.column_scales) return sums[i][panel];
          const Vec scales = load(matrix.column_scales + (2 * pair + panel) * kWidth) * broadcast(units[first + i]);
          return sums[i][panel] * scales;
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
  matrix->with_weights([&](auto* weights) {
    multiply(pool, x, rows, *matrix, weights, divide_up(columns, 2 * kWidth), finish);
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
  matrix->with_weights([&](auto* weights) {
    multiply(pool, x, rows, *matrix, weights, divide_up(columns, kWidth), finish);
  });
}

// Reads embeddings out of packed weights, so that a tied output head needs no second copy.
inline void embed(Pool* pool, float* out, const int64_t* token_ids, int64_t rows, const Matrix* table) {
  table->with_weights([&](auto* weights) {
    constexpr int kTerms = std::remove_pointer_t<decltype(weights)>::kTerms;
    pool->for_each_row(rows, [&](int64_t row) {
      const int64_t token = token_ids[row], panel = token / kWidth;
      const auto* own = weights + panel / 2 * divide_up(table->depth, kTerms);
      for (int64_t term = 0; term < table->depth; term++) {
        float columns[kWidth];
        store(columns, own[term / kTerms].term(panel % 2, term % kTerms));
        const float scale = table->term_scales ? table->term_scales[term] * table->column_scales[token] : 1;
        out[row * table->depth + term] = columns[token % kWidth] * scale;
      }
    });
  });
}
