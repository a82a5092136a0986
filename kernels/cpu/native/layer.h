// Whole decoder layers in one call: the same kernels in the same order as the models' `DecoderBlock.forward`.
#pragma once

#include "attention.h"
#include "kv_cache.h"
#include "linear.h"
#include "lora.h"
#include "norm.h"

struct Projection {
  const Matrix* matrix;
  const LowRank* adapters;  // by slot, or null

  // What the rows' adapters add to its `outputs` sums, or null.
  const float* addend(Pool* pool, const float* x, const Batch* batch, int64_t outputs) const {
    static thread_local Scratch memory;
    if (!adapters || !batch->lora_slots) return nullptr;
    float* const updates = memory.take<float>(batch->rows * outputs);
    return apply_lora(pool, updates, x, batch->rows, adapters, batch->lora_slots) ? updates : nullptr;
  }

  void apply(Pool* pool, float* out, const float* x, const Batch* batch) const {
    linear(pool, out, x, batch->rows, matrix, addend(pool, x, batch, matrix->outputs()));
  }

  void apply_gated(Pool* pool, float* out, const float* x, const Batch* batch) const {
    gated_linear(pool, out, x, batch->rows, matrix, addend(pool, x, batch, 2 * matrix->columns));
  }
};

struct Layer {
  Projection qkv, output, gate_up, down;
  Attention attention;
  const float *attention_norm, *mlp_norm;
  float epsilon;
};

// Takes `hidden`, the residual stream, through the layers from `*next` up to `end`. Only a finished layer changes
// either of them, so a call that was interrupted can be repeated, and loses at most one layer's work.
inline void run_layers(Pool* pool, float* hidden, KvBlock* const* caches, const Layer* layers, const Batch* batch,
                       int64_t* next, int64_t end) {
  const int64_t rows = batch->rows, size = layers->qkv.matrix->inputs;
  static thread_local Scratch x_memory, middle_memory, qkv_memory, inner_memory;
  float *x = x_memory.take<float>(rows * size), *middle = middle_memory.take<float>(rows * size);

  const auto begin_layer = [&](int64_t row) {
    if (*next == end) return;
    normalise(x + row * size, hidden + row * size, layers[*next].attention_norm, size, layers[*next].epsilon);
  };
  pool->for_each_row(rows, begin_layer);
  while (*next < end) {
    const Layer& layer = layers[*next];
    float* qkv = qkv_memory.take<float>(rows * layer.qkv.matrix->outputs());
    float* inner = inner_memory.take<float>(rows * std::max(layer.output.matrix->inputs, layer.down.matrix->inputs));
    layer.qkv.apply(pool, qkv, x, batch);
    rotate_and_cache(pool, qkv, caches[*next], &layer.attention, batch);
    attend(pool, inner, qkv, caches[*next], &layer.attention, batch);
    layer.output.apply(pool, x, inner, batch);
    add_rms_norm(pool, x, hidden, middle, rows, size, layer.mlp_norm, layer.epsilon);
    layer.gate_up.apply_gated(pool, inner, x, batch);
    layer.down.apply(pool, x, inner, batch);
    ++*next;
    pool->for_each_row(rows, [&](int64_t row) {
      for (int64_t i = row * size; i < (row + 1) * size; i++) hidden[i] = middle[i] + x[i];
      begin_layer(row);
    });
  }
}
