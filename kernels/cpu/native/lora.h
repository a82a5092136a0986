// LoRA: each row's update to a product, by the adapter that the row's request uses.
#pragma once

#include <numeric>

#include "linear.h"

// One adapter's update to a matrix is (x A') B'. Both are null if it has none.
struct LowRank {
  const Matrix *a, *b;
};

// Writes every row's update, which is zero for a row whose slot is negative. Returns false, and writes nothing, if no
// row has one.
//
// The matrices are too small to share among threads, so a task takes some rows of one adapter through both.
inline bool apply_lora(Pool* pool, float* out, const float* x, int64_t rows, const LowRank* slots,
                       const int64_t* row_slots) {
  constexpr int64_t kRunRows = 4 * kTileRows;
  const auto update_of = [=](int64_t row) { return row_slots[row] < 0 ? LowRank{} : slots[row_slots[row]]; };
  std::vector<int64_t> sorted(rows), starts;
  std::iota(sorted.begin(), sorted.end(), 0);
  const auto any = std::find_if(sorted.begin(), sorted.end(), [&](int64_t row) { return update_of(row).a; });
  if (any == sorted.end()) return false;
  const int64_t inputs = update_of(*any).a->inputs, outputs = update_of(*any).b->outputs();

  std::sort(sorted.begin(), sorted.end(), [=](int64_t a, int64_t b) { return row_slots[a] < row_slots[b]; });
  for (int64_t i = 0; i < rows; i++)
    if (!i || row_slots[sorted[i]] != row_slots[sorted[i - 1]] || i - starts.back() == kRunRows) starts.push_back(i);
  starts.push_back(rows);

  pool->run(starts.size() - 1, [&](int64_t task) {
    const int64_t *const own = sorted.data() + starts[task], count = starts[task + 1] - starts[task];
    const auto [a, b] = update_of(own[0]);
    if (!a) {
      for (int64_t i = 0; i < count; i++) std::fill_n(out + own[i] * outputs, outputs, 0.0f);
      return;
    }
    static thread_local Pool alone(1);
    static thread_local Scratch wide_memory, narrow_memory;
    float* const wide = wide_memory.take<float>(count * std::max(inputs, outputs));
    float* const narrow = narrow_memory.take<float>(count * b->inputs);
    for (int64_t i = 0; i < count; i++) std::copy_n(x + own[i] * inputs, inputs, wide + i * inputs);
    linear(&alone, narrow, wide, count, a, nullptr);
    linear(&alone, wide, narrow, count, b, nullptr);
    for (int64_t i = 0; i < count; i++) std::copy_n(wide + i * outputs, outputs, out + own[i] * outputs);
  });
  return true;
}
