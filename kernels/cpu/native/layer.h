// Whole decoder layers in one call: the same kernels in the same order as the models' `DecoderBlock.forward`.
#pragma once

#include <chrono>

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

inline void run_layer(Pool* pool, float* x, float* residual, Float16Block* cache, const Layer& layer,
                      const Batch* batch) {
  const int64_t rows = batch->rows, hidden = layer.qkv.depth;
  static thread_local Scratch qkv_memory, inner_memory;
  float* qkv = qkv_memory.take<float>(rows * layer.qkv.columns);
  float* inner = inner_memory.take<float>(rows * std::max(layer.output.depth, layer.down.depth));

  add_rms_norm(pool, x, residual, rows, hidden, layer.attention_norm, layer.epsilon);
  linear(pool, qkv, x, rows, &layer.qkv);
  rotate_and_cache(pool, qkv, cache, &layer.attention, batch);
  attend(pool, inner, qkv, cache, &layer.attention, batch);
  linear(pool, x, inner, rows, &layer.output);
  add_rms_norm(pool, x, residual, rows, hidden, layer.mlp_norm, layer.epsilon);
  gated_linear(pool, inner, x, rows, &layer.gate_up);
  linear(pool, x, inner, rows, &layer.down);
}

// Runs the layers from `next` on, until all are done or `seconds` have passed. Returns the one that is next then.
inline int64_t run_layers(Pool* pool, float* x, float* residual, Float16Block* const* caches, const Layer* layers,
                          const Batch* batch, int64_t next, int64_t count, double seconds) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::duration<double>(seconds);
  do run_layer(pool, x, residual, caches[next], layers[next], batch);
  while (++next < count && std::chrono::steady_clock::now() < deadline);
  return next;
}
