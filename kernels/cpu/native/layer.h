// Whole decoder layers in one call: the same kernels in the same order as the models' `DecoderBlock.forward`.
#pragma once

#include "attention.h"
#include "kv_cache.h"
#include "linear.h"
#include "norm.h"

struct Layer {
  Matrix qkv, output, gate_up, down;
  Attention attention;
  const float *attention_norm, *mlp_norm;
  float epsilon;
};

// Takes `hidden`, the residual stream, through the layers from `*next` up to `end`. Only a finished layer changes
// either of them, so a call that was interrupted can be repeated, and loses at most one layer's work.
inline void run_layers(Pool* pool, float* hidden, KvBlock* const* caches, const Layer* layers, const Batch* batch,
                       int64_t* next, int64_t end) {
  const int64_t rows = batch->rows, size = layers->qkv.depth;
  static thread_local Scratch x_memory, middle_memory, qkv_memory, inner_memory;
  float *x = x_memory.take<float>(rows * size), *middle = middle_memory.take<float>(rows * size);

  const auto begin_layer = [&](int64_t row) {
    if (*next == end) return;
    normalise(x + row * size, hidden + row * size, layers[*next].attention_norm, size, layers[*next].epsilon);
  };
  pool->for_each_row(rows, begin_layer);
  while (*next < end) {
    const Layer& layer = layers[*next];
    float* qkv = qkv_memory.take<float>(rows * layer.qkv.columns);
    float* inner = inner_memory.take<float>(rows * std::max(layer.output.depth, layer.down.depth));
    linear(pool, qkv, x, rows, &layer.qkv);
    rotate_and_cache(pool, qkv, caches[*next], &layer.attention, batch);
    attend(pool, inner, qkv, caches[*next], &layer.attention, batch);
    linear(pool, x, inner, rows, &layer.output);
    add_rms_norm(pool, x, hidden, middle, rows, size, layer.mlp_norm, layer.epsilon);
    gated_linear(pool, inner, x, rows, &layer.gate_up);
    linear(pool, x, inner, rows, &layer.down);
    ++*next;
    pool->for_each_row(rows, [&](int64_t row) {
      for (int64_t i = row * size; i < (row + 1) * size; i++) hidden[i] = middle[i] + x[i];
      begin_layer(row);
    });
  }
}
