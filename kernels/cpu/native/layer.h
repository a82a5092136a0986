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

// A layer runs in stages, so that a large model's step can give way well within one.
enum Stage { kAttention, kGate, kDown, kStages };

inline void run_stage(Pool* pool, float* x, float* residual, Float16Block* cache, const Layer& layer,
                      const Batch* batch, Stage stage) {
  const int64_t rows = batch->rows, hidden = layer.qkv.depth;
  static thread_local Scratch qkv_memory, inner_memory;
  float* qkv = qkv_memory.take<float>(rows * layer.qkv.columns);
  float* inner = inner_memory.take<float>(rows * std::max(layer.output.depth, layer.down.depth));

  if (stage == kAttention) {
    add_rms_norm(pool, x, residual, rows, hidden, layer.attention_norm, layer.epsilon);
    linear(pool, qkv, x, rows, &layer.qkv);
    rotate_and_cache(pool, qkv, cache, &layer.attention, batch);
    attend(pool, inner, qkv, cache, &layer.attention, batch);
    linear(pool, x, inner, rows, &layer.output);
  } else if (stage == kGate) {
    add_rms_norm(pool, x, residual, rows, hidden, layer.mlp_norm, layer.epsilon);
    gated_linear(pool, inner, x, rows, &layer.gate_up);
  } else {
    linear(pool, x, inner, rows, &layer.down);  // the same size gives the same memory, so `inner` is still there
  }
}

// Runs `count` layers from the stage `next` on, until `seconds` have passed. Returns the next stage, or 0 at the end.
inline int64_t run_layers(Pool* pool, float* x, float* residual, Float16Block* const* caches, const Layer* layers,
                          const Batch* batch, int64_t next, int64_t count, double seconds) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::duration<double>(seconds);
  do run_stage(pool, x, residual, caches[next / kStages], layers[next / kStages], batch, Stage(next % kStages));
  while (++next < count * kStages && std::chrono::steady_clock::now() < deadline);
  return next % (count * kStages);
}
