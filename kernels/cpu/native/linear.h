// Products with packed weights: it rounds the inputs, and shares the work among threads.
#pragma once

#include "matrix.h"
#include "pool.h"

// Copies a row into its tile, where its inputs are `stride` apart. Returns what its products must be multiplied by.
template <class Layout>
float place_row(typename Layout::Inputs* at, int64_t stride, const float* x, const Matrix& matrix, const Layout*) {
  for (int64_t i = 0; i < matrix.depth; i += kWidth, at += stride) at->set(matrix.scaled_inputs(x, i));
  return 1;
}

template <class Codes, bool HasScales>
float place_row(ByteInputs<Codes::kTerms>* at, int64_t stride, const float* x, const Matrix& matrix,
                const Grouped<Codes, HasScales>*) {
  for (int64_t term = 0; term < matrix.depth; term += Codes::kTerms, at += stride) {
    Vec values[Codes::kTerms / kWidth];
    UNROLL for (int i = 0; i < Codes::kTerms / kWidth; i++) values[i] = matrix.scaled_inputs(x, term + i * kWidth);
    at->set(values, Codes::kZeroPoint + matrix.zero_point);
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
  const float most_in_all = 0.999f * (INT32_MAX / 128) - matrix.depth / 2;  // less what rounding may add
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

// Takes the finished sums of a tile's rows for a pair of panels.
using Finish = std::function<void(int64_t first_row, int64_t rows, int64_t pair, const Vec (*sums)[2])>;

template <class Layout>
void multiply(Pool* pool, const float* x, int64_t rows, const Matrix& matrix, const Layout* weights, int pairs,
              const Finish& finish) {
  const int64_t length = divide_up(matrix.depth, Layout::kTerms);  // of a pair of panels, and of a row of inputs
  const Tiling tiling{int(rows)};
  constexpr int kTilesToWiden = 2;

  static thread_local Scratch input_memory, unit_memory;
  auto* const inputs = input_memory.take<typename Layout::Inputs>(rows * length);
  float* const units = unit_memory.take<float>(rows);
  pool->for_each_row(rows, [&](int64_t row) {
    const int64_t tile = tiling.tile_of(row), first = tiling.first_row(tile);
    auto* at = inputs + first * length + (row - first);
    units[row] = place_row(at, tiling.rows_in(tile), matrix.in_order(x + row * matrix.inputs), matrix, weights);
  });

  const Lookahead near = lookahead_for(matrix);
  const int64_t lines = length * sizeof(Layout) / kLineBytes;
  const int bands = count_bands<Layout>(tiling, pairs, pool->threads());
  pool->run_watched(bands * pairs, [&](int task) {
    const int pair = task % pairs, band = task / pairs;
    const int first_tile = band * tiling.tiles / bands, tiles = (band + 1) * tiling.tiles / bands - first_tile;
    const Layout* const own = weights + pair * length;
    const Decoded decoded = Layout::kHasScales ? matrix.decoded(pair) : Decoded{};
    const auto* const wide = [&] {
      if constexpr (std::is_same_v<Layout, Float8Pair>) return tiles > kTilesToWiden ? widened(own, length) : nullptr;
      else return static_cast<const Layout*>(nullptr);
    }();
    // The tiles share the fetching of the next pair.
    const char* ahead = rows <= kFewRows ? (const char*)own + near.bytes : (const char*)(own + length);
    const int64_t pace = divide_up(kLineBytes, tiles);
    for (int64_t tile = first_tile; tile < first_tile + tiles; tile++, ahead += pace * lines) {
      const int64_t first = tiling.first_row(tile), count = tiling.rows_in(tile);
      Vec sums[kTileRows][2];
      const Fetcher fetcher{ahead, pace, near.into_first_cache};
      with_rows(count, [&](auto tile_rows) {
        const auto* const x = inputs + first * length;
        if (wide) wide->template multiply<tile_rows>(sums, x, wide, length, decoded, fetcher);
        else own->template multiply<tile_rows>(sums, x, own, length, decoded, fetcher);
      });
      for (int panel = 0; matrix.column_scales && panel < 2; panel++) {
        const Vec scales = load(matrix.column_scales + (2 * pair + panel) * kWidth);
        for (int64_t i = 0; i < count; i++) sums[i][panel] = sums[i][panel] * (scales * broadcast(units[first + i]));
      }
      finish(first, count, pair, sums);
    }
  });
}

// Writes a tile's sums for the first `columns` of one panel. Rows are `stride` apart in `out` and in `addend`.
INLINE void store_panel(float* out, int64_t stride, const Vec* sums, int64_t rows, int64_t columns, const float* bias,
                        const float* addend) {
  for (int64_t i = 0; i < rows; i++) {
    Vec total = sums[2 * i];
    if (bias) total = total + load_up_to(columns, bias);
    if (addend) total = total + load_up_to(columns, addend + i * stride);
    store_up_to(columns, out + i * stride, total);
  }
}

// out = x W' + bias + addend. The addend has the shape of `out`, and may be null.
inline void linear(Pool* pool, float* out, const float* x, int64_t rows, const Matrix* matrix, const float* addend) {
  const int64_t width = matrix->outputs();
  int64_t first_column = 0;
  for (const Matrix* part = matrix; part; first_column += part->columns, part = part->next) {
    const auto finish = [&](int64_t first_row, int64_t count, int64_t pair, const Vec (*sums)[2]) {
      for (int panel = 0; panel < 2; panel++) {
        const int64_t own = (2 * pair + panel) * kWidth, left = part->columns - own, column = first_column + own;
        const int64_t at = first_row * width + column;
        if (left <= 0) break;
        store_panel(out + at, width, &sums[0][panel], count, left, matrix->bias ? matrix->bias + column : nullptr,
                    addend ? addend + at : nullptr);
      }
    };
    const int pairs = divide_up(part->columns, 2 * kWidth);
    part->with_weights([&](auto* weights) { multiply(pool, x, rows, *part, weights, pairs, std::cref(finish)); });
  }
}

INLINE Vec gated(Vec gate, Vec up) { return gate / (broadcast(1) + exponential(broadcast(0) - gate)) * up; }

// For a G and a U in different layouts, which are the matrix's two parts.
inline void gated_linear_in_parts(Pool* pool, float* out, const float* x, int64_t rows, const Matrix* matrix,
                                  const float* addend) {
  static thread_local Scratch memory;
  const int64_t width = matrix->columns;
  float* const both = memory.take<float>(rows * 2 * width);
  linear(pool, both, x, rows, matrix, addend);
  pool->for_each_row(rows, [&](int64_t row) {
    for (int64_t column = 0; column < width; column += kWidth) {
      const float* const gate = both + row * 2 * width + column;
      const int64_t left = width - column;
      store_up_to(left, out + row * width + column, gated(load_up_to(left, gate), load_up_to(left, gate + width)));
    }
  });
}

// out = silu(x G') * (x U'), where each pair is a panel of G and the same panel of U. A row of the addend, which may be
// null, has what is added to x G', and then what is added to x U'.
inline void gated_linear(Pool* pool, float* out, const float* x, int64_t rows, const Matrix* matrix,
                         const float* addend) {
  if (matrix->next) return gated_linear_in_parts(pool, out, x, rows, matrix, addend);
  const int64_t width = matrix->columns;
  const auto finish = [&](int64_t first_row, int64_t count, int64_t pair, const Vec (*sums)[2]) {
    const int64_t column = pair * kWidth, left = width - column;
    for (int64_t i = 0, row = first_row; i < count; i++, row++) {
      Vec gate = sums[i][0], up = sums[i][1];
      if (addend) {
        gate = gate + load_up_to(left, addend + 2 * row * width + column);
        up = up + load_up_to(left, addend + (2 * row + 1) * width + column);
      }
      store_up_to(left, out + row * width + column, gated(gate, up));
    }
  };
  const int pairs = divide_up(width, kWidth);
  matrix->with_weights([&](auto* weights) { multiply(pool, x, rows, *matrix, weights, pairs, std::cref(finish)); });
}

// Reads embeddings out of packed weights, so that a tied output head needs no second copy.
inline void embed(Pool* pool, float* out, const int64_t* token_ids, int64_t rows, const Matrix* table) {
  table->with_weights([&](auto* weights) {
    using Layout = std::remove_pointer_t<decltype(weights)>;
    pool->for_each_row(rows, [&](int64_t row) {
      const int64_t token = token_ids[row], pair = token / (2 * kWidth), panel = token / kWidth % 2;
      const Layout* const own = weights + pair * divide_up(table->depth, Layout::kTerms);
      const Decoded decoded = Layout::kHasScales ? table->decoded(pair) : Decoded{};
      const auto pick = [=](Vec columns) { return columns.part[token % kWidth / kLanes][token % kLanes]; };
      for (int64_t term = 0; term < table->depth; term++) {
        float value = pick(own[term / Layout::kTerms].term(panel, term % Layout::kTerms, decoded));
        if (Layout::kHasScales) {
          const int64_t group = term / decoded.group_terms;
          value = (value - table->zero_point) * pick(decoded.scales[group].panels[panel]);
          if (decoded.offsets) value += pick(decoded.offsets[group].panels[panel]);
        }
        if (table->term_scales) value *= table->term_scales[term];
        if (table->column_scales) value *= table->column_scales[token];
        const int64_t input = table->order ? table->order[term] : term;
        if (input >= 0) out[row * table->inputs + input] = value;
      }
    });
  });
}
