// Products with one packed matrix, and reading its rows as embeddings.
#pragma once

#include "../base/pool.h"
#include "product.h"

constexpr int kTasksForEachThread = 4;

// Rounds all rows of x for a part. The result lasts until this thread's next call.
inline Product rounded_for(Pool* pool, const Matrix& part, const float* x, int64_t rows) {
  static thread_local Scratch input_memory, unit_memory;
  const Product product(part, rows, input_memory, unit_memory);
  pool->for_each_row(rows, [&](int64_t row) { product.place(row, x + row * part.inputs); });
  return product;
}

// out = nonlinearity(x W' + bias + addend). A gated matrix takes none, and has its own activation. The addend may be
// null. Its rows have a number for each sum: for a gated matrix, first what is added to the gates, and then to the ups.
inline void activated_linear(Pool* pool, float* out, const float* x, int64_t rows, const Matrix* matrix,
                             const float* addend, Nonlinearity nonlinearity) {
  const Outputs outputs{out, matrix->outputs(), addend, matrix->sums(), nonlinearity};
  for (const Matrix* part = matrix; part; part = part->next) {
    const Product product = rounded_for(pool, *part, x, rows);
    // A task is one band by one pair of panels. With many threads, a narrow matrix needs more bands to occupy them.
    const int tiles = product.tiles(), pairs = part->pairs();
    const int for_threads = std::min<int>(tiles, divide_up(kTasksForEachThread * pool->threads(), pairs));
    const int bands = std::max<int>(divide_up(tiles, tiles_in_a_band(*part)), for_threads);
    pool->run_watched(bands * pairs, [&](int task) {
      const int band = task / pairs, first_tile = band * tiles / bands;
      product.multiply(first_tile, (band + 1) * tiles / bands - first_tile, task % pairs, outputs);
    });
  }
}

inline void linear(Pool* pool, float* out, const float* x, int64_t rows, const Matrix* matrix, const float* addend) {
  activated_linear(pool, out, x, rows, matrix, addend, Nonlinearity::kNone);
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
