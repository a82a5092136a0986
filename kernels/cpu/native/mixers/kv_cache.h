// One layer's KV cache, and the kernel that fills it.
#pragma once

#include "../base/pool.h"
#include "../products/panel.h"
#include "../rows/norm.h"
#include "batch.h"

#ifdef BFLOAT16_DOTS
using KvBlock = BFloat16Block;
#else
using KvBlock = Float16Block;
#endif

// As in kernels/layers.py. A window, a latent size or a softcap of 0 means none.
struct Attention {
  int64_t heads, kv_heads, head_size, latent, window, rotated;
  int64_t gates_width, qkv_width;  // the gates come first in a row
  int64_t value_norm, shares_kv, both_ways;
  int64_t sections[2];
  const float *angles, *query_norm, *key_norm, *query_scales, *sinks;  // all but the first may be null
  float epsilon, softcap, scale;

  int64_t group() const { return int(heads) / int(kv_heads); }
  int64_t value_size() const { return latent ? latent : head_size; }
  int64_t first_visible(int64_t position) const { return window ? std::max<int64_t>(0, position + 1 - window) : 0; }
  int64_t last_visible(const Batch& batch, int64_t row) const {
    return (both_ways && batch.last_keys ? batch.last_keys : batch.positions)[row];
  }
  // In `qkv`. The heads of keys and values are numbered on from those of the queries.
  int64_t offset_of(int64_t row, int64_t head) const { return row * qkv_width + gates_width + head * head_size; }
};

// A page is one head's keys and values for 16 consecutive slots, already laid out as panels (panel.h), so attention
// multiplies by them where they lie. The keys are one panel whose columns are the slots. The values are one block
// for every 16 dimensions, whose terms are the slots. A latent head's page has only the keys.
//
// A slot that was written holds finite numbers. The others may hold anything, and no write touches them: they may be
// another sequence's, which is further along in the same block.
struct KvCache {
  LayerCache cache;
  const Attention& layer;
  int64_t key_blocks = 2 * divide_up(layer.head_size, 2 * kWidth);  // panels are multiplied in pairs
  int64_t page_blocks = layer.latent ? key_blocks : 2 * key_blocks;
  // A latent head's values are taken from the start of a pair, so they may begin with a few numbers too many.
  int64_t value_blocks = key_blocks - (layer.head_size - layer.value_size()) / (2 * kWidth) * 2;
  int64_t surplus_values = (layer.head_size - layer.value_size()) % (2 * kWidth);

  KvBlock* page(int64_t block, uint32_t offset, int64_t head) const {
    return reinterpret_cast<KvBlock*>(cache.block(block)) + (offset / kWidth * layer.kv_heads + head) * page_blocks;
  }

  void write(int64_t block, uint32_t offset, int64_t head, const float* key, const float* value) const {
    KvBlock* keys = page(block, offset, head);
    const int64_t lane = offset % kWidth, size = layer.head_size, blocks = key_blocks;
    for (int64_t i = 0; i < blocks * kWidth; i += kWidth, keys++) {
      uint16_t halves[kWidth];
      saturate(halves, load_up_to(size - i, key + i));
      for (int term = 0; term < kWidth; term++) keys->at(term, lane) = halves[term];
      if (layer.latent) continue;
      saturate(halves, load_up_to(size - i, value + i));
      for (int column = 0; column < kWidth; column++) keys[blocks].at(lane, column) = halves[column];
    }
  }

  // The values of a page's first `slots`, and zeros for the others: even a weight of 0 wouldn't hide a NaN.
  // `spare` has room for them, in case they can't be used where they lie.
  const KvBlock* values(const KvBlock* page, int64_t slots, KvBlock* spare) const {
    const KvBlock* const own = page + page_blocks - value_blocks;
    if (!layer.latent && slots >= kWidth) return own;
    for (int64_t i = 0; i < value_blocks; i++) {
      if (layer.latent) spare[i] = own[i].transposed();
      else spare[i] = own[i];
      if (slots < kWidth) spare[i].clear_from(slots);
    }
    return spare;
  }

  static INLINE void saturate(uint16_t* halves, Vec values) {
    const Vec above = larger(values, broadcast(-KvBlock::kLargest));  // NaN too
    KvBlock::round(halves, smaller(above, broadcast(KvBlock::kLargest)));
  }
};

// Rotates a head's first `size` numbers. `angles` holds size / 2 cosines, and then the sines.
inline void rotate(float* head, const float* angles, int64_t size) {
  const int64_t half = size / 2;
  for (int64_t i = 0; i < half; i++) {
    const float low = head[i], high = head[half + i], cosine = angles[i], sine = angles[half + i];
    head[i] = low * cosine - high * sine;
    head[half + i] = high * cosine + low * sine;
  }
}

// A row's angles. Where its axes differ, each pair takes them from its own axis's row of the layer's table.
inline const float* angles_of(const Attention& layer, const Batch& batch, int64_t row) {
  const float* const plain = layer.angles + batch.positions[row] * layer.rotated;
  if (!batch.rotary_shifts || !(layer.sections[0] || layer.sections[1])) return plain;
  static thread_local Scratch memory;
  float* const mixed = memory.take<float>(layer.rotated);
  const int64_t half = layer.rotated / 2, *const shifts = batch.rotary_shifts + 3 * row;
  for (int64_t i = 0; i < half; i++) {
    const int64_t axis = i % 3 && i / 3 < layer.sections[i % 3 - 1] ? i % 3 : 0;
    const float* const own = plain + shifts[axis] * layer.rotated;
    mixed[i] = own[i], mixed[half + i] = own[half + i];
  }
  return mixed;
}

// Normalises and rotates queries and keys in place, and caches keys and values.
inline void rotate_and_cache(Pool* pool, float* qkv, const LayerCache* memory, const Attention* layer,
                             const Batch* batch) {
  const int64_t size = layer->head_size;
  const KvCache cache{*memory, *layer};
  // Neighbouring slots share cache lines, so the rows of one head go to one thread as far as they can.
  pool->for_each_row(layer->kv_heads * batch->rows, [&](int task) {
    const int row = task % int(batch->rows), kv_head = task / int(batch->rows);
    const int64_t position = batch->positions[row];
    const float* const angles = angles_of(*layer, *batch, row);
    const auto prepare = [&](int64_t head, const float* norm) {
      float* at = qkv + layer->offset_of(row, head);
      if (norm) normalise(at, at, norm, size, layer->epsilon);
      rotate(at, angles, layer->rotated);
      return at;
    };
    for (int64_t i = 0; i < layer->group(); i++) {
      float* const query = prepare(kv_head * layer->group() + i, layer->query_norm);
      if (layer->query_scales) scale_by(layer->query_scales[position], query, size);
    }
    if (layer->shares_kv) return;
    float *const key = prepare(layer->heads + kv_head, layer->key_norm), *const value = key + layer->kv_heads * size;
    if (layer->value_norm && !layer->latent) scale_by(inverse_rms(value, size, layer->epsilon), value, size);
    const uint32_t slot = batch->slots[row], block_size = batch->block_size;
    cache.write(slot / block_size, slot % block_size, kv_head, key, value);
  });
}
