// LoRA: each row's update to a product, by the adapter that the row's request uses.
#pragma once

#include <numeric>

#include "../base/pool.h"
#include "product.h"

// One adapter's update to a matrix is (x A') B'. Both are null if it has none.
struct LowRank {
  const Matrix *a, *b;
};

constexpr int64_t kLoraLookaheadBytes = 2048;

inline void fetch_start_of(const Matrix* matrix) {
  for (; matrix; matrix = matrix->next)
    for (int64_t at = 0; at < kLoraLookaheadBytes; at += kLineBytes)
      __builtin_prefetch((const char*)matrix->weights + at);
}

// Multiplies one tile, whose rows may lie anywhere, by a matrix of plain numbers, on this thread.
// A last panel that has no partner is stored alone: with a rank of 16, its padding would be a quarter of the work.
inline void multiply_tile(float* const* out, const float* const* x, int64_t rows, const Matrix* matrix) {
  for (int64_t first_column = 0; matrix; first_column += matrix->columns, matrix = matrix->next) {
    matrix->with_plain_weights([=](auto* weights) {
      using Layout = std::remove_pointer_t<decltype(weights)>;
      using Block = std::remove_extent_t<decltype(Layout::panels)>;
      static thread_local Scratch memory;
      const int64_t length = divide_up(matrix->depth, Layout::kTerms), columns = matrix->columns;
      auto* const inputs = memory.take<typename Layout::Inputs>(rows * length);
      for (int64_t i = 0; i < rows; i++) place_row(inputs + i, rows, matrix->in_order(x[i]), *matrix, weights);
      with_rows(rows, [&](auto tile_rows) {
        Fetcher fetcher{(const char*)weights + kLoraLookaheadBytes, kLineBytes};
        for (int64_t column = 0; column < columns; column += 2 * kWidth, weights += length) {
          Vec sums[tile_rows][2];
          if (columns - column > kWidth) {
            fetcher = Layout::template multiply<tile_rows>(sums, inputs, weights, length, {}, fetcher);
          } else {
            const auto block_at = [=](int, int64_t index) { return reinterpret_cast<const Block*>(weights) + index; };
            multiply_panels<tile_rows, Block, 1>(sums, inputs, length, block_at, fetcher);
          }
          for (int i = 0; i < tile_rows; i++) {
            store_up_to(columns - column, out[i] + first_column + column, sums[i][0]);
            if (columns - column <= kWidth) continue;
            store_up_to(columns - column - kWidth, out[i] + first_column + column + kWidth, sums[i][1]);
          }
        }
      });
    });
  }
}

// Writes every row's update, which is zero for a row whose slot is negative. Returns false, and writes nothing, if no
// row has one.
//
// The matrices are too small to share among threads, so a task takes a tile of rows of one adapter through both.
inline bool apply_lora(Pool* pool, float* out, const float* x, int64_t rows, const LowRank* slots,
                       const int64_t* row_slots) {
  const auto update_of = [=](int64_t row) { return row_slots[row] < 0 ? LowRank{} : slots[row_slots[row]]; };
  std::vector<int64_t> sorted(rows), starts;
  std::iota(sorted.begin(), sorted.end(), 0);
  const auto any = std::find_if(sorted.begin(), sorted.end(), [&](int64_t row) { return update_of(row).a; });
  if (any == sorted.end()) return false;
  const int64_t inputs = update_of(*any).a->inputs, outputs = update_of(*any).b->outputs();

  std::sort(sorted.begin(), sorted.end(), [=](int64_t a, int64_t b) { return row_slots[a] < row_slots[b]; });
  for (int64_t i = 0; i < rows; i++)
    if (!i || row_slots[sorted[i]] != row_slots[sorted[i - 1]] || i - starts.back() == kTileRows) starts.push_back(i);
  starts.push_back(rows);

  pool->run(starts.size() - 1, [&](int64_t task) {
    const int64_t *const own = sorted.data() + starts[task], count = starts[task + 1] - starts[task];
    const auto [a, b] = update_of(own[0]);
    if (!a) {
      for (int64_t i = 0; i < count; i++) std::fill_n(out + own[i] * outputs, outputs, 0.0f);
      return;
    }
    static thread_local Scratch memory;
    float* const between = memory.take<float>(count * b->inputs);
    const float *from[kTileRows], *middle_in[kTileRows];
    float *middle_out[kTileRows], *to[kTileRows];
    for (int64_t i = 0; i < count; i++) {
      from[i] = x + own[i] * inputs, to[i] = out + own[i] * outputs;
      middle_in[i] = middle_out[i] = between + i * b->inputs;
    }
    for (const Matrix* matrix : {a, b}) fetch_start_of(matrix);
    multiply_tile(middle_out, from, count, a);
    multiply_tile(to, middle_in, count, b);
  });
  return true;
}
