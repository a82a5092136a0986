// One layer's KV cache, and the kernel that fills it.
#pragma once

#include "norm.h"
#include "panel.h"
#include "pool.h"

#ifdef BFLOAT16_DOTS
using KvBlock = BFloat16Block;
#else
using KvBlock = Float16Block;
#endif

// These two are filled in by descriptors.py.
struct Attention {
  int64_t heads, kv_heads, head_size, window;    // a window of 0 means none, as does a softcap
  const float *angles, *query_norm, *key_norm;  // the norms may be null
  float epsilon, softcap;

  int64_t group() const { return int(heads) / int(kv_heads); }
  int64_t qkv_size() const { return (heads + 2 * kv_heads) * head_size; }
  int64_t first_visible(int64_t position) const { return window ? std::max<int64_t>(0, position + 1 - window) : 0; }
};

struct Batch {
  int64_t rows, sequences, table_size, block_size;  // the block size is a multiple of 16
  const int64_t *positions, *slots, *row_starts, *block_tables;
  const int64_t* lora_slots;  // may be null
};

// A page is one head's keys and values for 16 consecutive slots, already laid out as panels (panel.h), so attention
// multiplies by them where they lie. The keys are one panel whose columns are the slots. The values are one block
// for every 16 dimensions, whose terms are the slots. Every slot holds finite numbers, written or not.
struct KvCache {
  KvBlock* blocks;
  int64_t heads, head_size;
  int64_t head_blocks = 2 * divide_up(head_size, 2 * kWidth);  // panels are multiplied in pairs

  KvBlock* page(int64_t slot, int64_t head) const {
    return blocks + (slot / kWidth * heads + head) * 2 * head_blocks;
  }

  void write(int64_t slot, int64_t head, const float* key, const float* value) const {
    KvBlock* keys = page(slot, head);
    const int64_t lane = slot % kWidth;
    for (int64_t i = 0; i < head_size; i += kWidth, keys++) {
      uint16_t halves[kWidth];
      saturate(halves, load_up_to(head_size - i, key + i));
      for (int term = 0; term < kWidth; term++) keys->at(term, lane) = halves[term];
      saturate(halves, load_up_to(head_size - i, value + i));
      for (int column = 0; column < kWidth; column++) keys[head_blocks].at(lane, column) = halves[column];
    }
  }

  static INLINE void saturate(uint16_t* halves, Vec values) {
    const Vec above = larger(values, broadcast(-KvBlock::kLargest));  // NaN too
    KvBlock::round(halves, smaller(above, broadcast(KvBlock::kLargest)));
  }
};

// `angles` holds the cosines for the head's first half, and then the sines.
inline void rotate(float* head, const float* angles, int64_t size) {
  const int64_t half = size / 2;
  for (int64_t i = 0; i < half; i++) {
    const float low = head[i], high = head[half + i], cosine = angles[i], sine = angles[half + i];
    head[i] = low * cosine - high * sine;
    head[half + i] = high * cosine + low * sine;
  }
}

// Normalises and rotates queries and keys in place, and caches keys and values.
inline void rotate_and_cache(Pool* pool, float* qkv, KvBlock* blocks, const Attention* layer, const Batch* batch) {
  const int64_t size = layer->head_size;
  const KvCache cache{blocks, layer->kv_heads, size};
  // Neighbouring slots share cache lines, so the rows of one head go to one thread as far as they can.
  pool->for_each_row(layer->kv_heads * batch->rows, [&](int task) {
    const int row = task % int(batch->rows), kv_head = task / int(batch->rows);
    const auto prepare = [&](int64_t head, const float* norm) {
      float* at = qkv + row * layer->qkv_size() + head * size;
      if (norm) normalise(at, at, norm, size, layer->epsilon);
      rotate(at, layer->angles + batch->positions[row] * size, size);
      return at;
    };
    for (int64_t i = 0; i < layer->group(); i++) prepare(kv_head * layer->group() + i, layer->query_norm);
    const float* key = prepare(layer->heads + kv_head, layer->key_norm);
    cache.write(batch->slots[row], kv_head, key, key + layer->kv_heads * size);
  });
}
