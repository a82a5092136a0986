// Whole encoder layers in one call, with the bits of the loop in kernels/encoder_loop.py.
#pragma once

#include "../products/linear.h"
#include "../rows/layer_norm.h"
#include "full_attention.h"

// Calls `function` with the first row and the number of rows of each chunk. They are so few that what one product
// writes is still in cache when the next reads it.
template <class Function>
void in_chunks(Pool* pool, int64_t rows, Function function) {
  constexpr int64_t kRowsForEachThread = 192;
  const int64_t chunks = divide_up(rows, kRowsForEachThread * pool->threads());
  for (int64_t i = 0; i < chunks; i++) function(rows * i / chunks, rows * (i + 1) / chunks - rows * i / chunks);
}

// As in kernels/backend.py.
struct EncoderLayer {
  const Matrix *qkv, *output, *up, *down;
  FullAttention attention;
  LayerNorm attention_norm, mlp_norm;
  Nonlinearity nonlinearity;

  // Only its last job changes `hidden`, and that one can't be interrupted.
  void apply(Pool* pool, float* hidden, const int64_t* row_starts, int64_t inputs) const {
    static thread_local Scratch projected_memory, mixed_memory, middle_memory, inner_memory;
    const int64_t rows = row_starts[inputs], size = qkv->inputs, width = attention.width();
    float* const projected = projected_memory.take<float>(rows * std::max(3 * width, size));
    float* const mixed = mixed_memory.take<float>(rows * width);
    in_chunks(pool, rows, [&](int64_t first, int64_t count) {
      linear(pool, projected + first * 3 * width, hidden + first * size, count, qkv, nullptr);
    });
    attend_fully(pool, mixed, projected, &attention, row_starts, inputs, 0, rows, 0, attention.heads);

    float* const sums = projected;  // which has served
    in_chunks(pool, rows, [&](int64_t first, int64_t count) {
      float* const middle = middle_memory.take<float>(count * size);
      float* const inner = inner_memory.take<float>(count * down->inputs);
      linear(pool, middle, mixed + first * width, count, output, hidden + first * size);
      layer_norm(pool, middle, middle, nullptr, count, size, &attention_norm);
      activated_linear(pool, inner, middle, count, up, nullptr, nonlinearity);
      linear(pool, sums + first * size, inner, count, down, middle);
    });
    layer_norm(pool, hidden, sums, nullptr, rows, size, &mlp_norm);
  }
};

// Takes `hidden` through the layers from `*next` up to `end`. Only a finished layer changes either of them.
inline void run_encoder(Pool* pool, float* hidden, const EncoderLayer* layers, const int64_t* row_starts,
                        int64_t inputs, int64_t* next, int64_t end) {
  for (; *next < end; ++*next) layers[*next].apply(pool, hidden, row_starts, inputs);
}
