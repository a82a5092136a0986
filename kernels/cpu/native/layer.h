// Whole decoder layers in one call: the same kernels in the same order as the models' `DecoderBlock.forward`.
#pragma once

#include "mixers/attention.h"
#include "mixers/delta.h"
#include "products/experts.h"
#include "products/linear.h"
#include "products/lora.h"
#include "rows/norm.h"

struct Projection {
  const Matrix* matrix;
  const LowRank* adapters;  // by slot, or null

  void apply(Pool* pool, float* out, const float* x, const Batch* batch) const {
    linear(pool, out, x, batch->rows, matrix, addend(pool, x, batch));
  }

 private:
  // What the rows' adapters add to its sums, or null.
  const float* addend(Pool* pool, const float* x, const Batch* batch) const {
    static thread_local Scratch memory;
    if (!adapters || !batch->lora_slots) return nullptr;
    float* const updates = memory.take<float>(batch->rows * matrix->sums());
    return apply_lora(pool, updates, x, batch->rows, adapters, batch->lora_slots) ? updates : nullptr;
  }
};

struct Norm {
  const float* weight;
  float epsilon;
};

// Attention, or a gated delta layer if that has heads. Like the next two, `apply` overwrites x with the result.
struct Mixer {
  Projection inputs, output;
  Attention attention;
  GatedDelta delta;

  void apply(Pool* pool, float* x, const LayerCache* cache, const Batch* batch) const {
    static thread_local Scratch projected_memory, mixed_memory;
    float* const projected = projected_memory.take<float>(batch->rows * inputs.matrix->outputs());
    float* const mixed = mixed_memory.take<float>(batch->rows * output.matrix->inputs);
    inputs.apply(pool, projected, x, batch);
    if (delta.value_heads) {
      gated_delta(pool, mixed, projected, cache, &delta, batch);
    } else {
      rotate_and_cache(pool, projected, cache, &attention, batch);
      attend(pool, mixed, projected, cache, &attention, batch);
    }
    output.apply(pool, x, mixed, batch);
  }
};

struct GatedMlp {
  Projection gate_up, down;

  void apply(Pool* pool, float* x, const Batch* batch) const {
    static thread_local Scratch memory;
    float* const inner = memory.take<float>(batch->rows * down.matrix->inputs);
    gate_up.apply(pool, inner, x, batch);
    down.apply(pool, x, inner, batch);
  }
};

struct Mixture {
  const Matrix* router;
  Routing routing;
  Stack gate_up, down;
  GatedMlp shared;  // its matrices may be null, as may its gate
  const Matrix* shared_gate;

  void apply(Pool* pool, float* x, const Batch* batch) const {
    static thread_local Scratch expert_memory, weight_memory, routed_memory, gate_memory;
    const int64_t rows = batch->rows, size = router->inputs, top_k = routing.top_k;
    int64_t* const experts = expert_memory.take<int64_t>(rows * top_k);
    float *const weights = weight_memory.take<float>(rows * top_k), *const gates = gate_memory.take<float>(rows);
    float* const routed = shared.down.matrix ? routed_memory.take<float>(rows * size) : x;
    route(pool, experts, weights, x, rows, router, &routing);
    mix_experts(pool, routed, x, rows, &gate_up, &down, experts, weights, top_k);
    if (!shared.down.matrix) return;
    if (shared_gate) linear(pool, gates, x, rows, shared_gate, nullptr);
    shared.apply(pool, x, batch);
    if (shared_gate) apply_gate(pool, x, rows, size, gates, 1, &kSigmoid);
    pool->for_each_row(rows, [&](int64_t row) {
      for (int64_t i = row * size; i < (row + 1) * size; i++) x[i] += routed[i];
    });
  }
};

struct Layer {
  Norm mixer_norm, mlp_norm;
  Mixer mixer;
  GatedMlp mlp;
  Mixture mixture;  // it takes the MLP's place, if it has a router
};

// Takes `hidden`, the residual stream, through the layers from `*next` up to `end`. Only a finished layer changes
// either of them, so a call that was interrupted can be repeated, and loses at most one layer's work.
// There is a batch for each block table.
inline void run_layers(Pool* pool, float* hidden, const LayerCache* caches, const Layer* layers, const Batch* batches,
                       int64_t* next, int64_t end) {
  const int64_t rows = batches->rows, size = layers->mixer.inputs.matrix->inputs;
  static thread_local Scratch x_memory, middle_memory;
  float *x = x_memory.take<float>(rows * size), *middle = middle_memory.take<float>(rows * size);

  const auto begin_layer = [&](int64_t row) {
    if (*next == end) return;
    const Norm& norm = layers[*next].mixer_norm;
    normalise(x + row * size, hidden + row * size, norm.weight, size, norm.epsilon);
  };
  pool->for_each_row(rows, begin_layer);
  while (*next < end) {
    const Layer& layer = layers[*next];
    const Batch* const batch = batches + caches[*next].table;
    layer.mixer.apply(pool, x, caches + *next, batch);
    add_rms_norm(pool, x, hidden, middle, rows, size, layer.mlp_norm.weight, layer.mlp_norm.epsilon);
    if (layer.mixture.router) layer.mixture.apply(pool, x, batch);
    else layer.mlp.apply(pool, x, batch);
    ++*next;
    pool->for_each_row(rows, [&](int64_t row) {
      for (int64_t i = row * size; i < (row + 1) * size; i++) hidden[i] = middle[i] + x[i];
      begin_layer(row);
    });
  }
}
