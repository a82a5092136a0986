// One layer's KV cache, and the kernel that fills it.
#pragma once

#include "norm.h"
#include "panel.h"
#include "pool.h"

// A page is one head's keys and values for 16 consecutive slots, already laid out as panels (panel.h), so attention
// multiplies by them where they lie. The keys are one panel whose columns are the slots. The values are one panel
// for every 16 dimensions, whose steps are the slots.
struct KvCache {
  Float16Stripe* stripes;
  int64_t heads, head_size;

  int64_t padded_head_size() const { return divide_up(head_size, kWidth) * kWidth; }
  int64_t page_stripes() const { return 2 * padded_head_size(); }
  Float16Stripe* page(int64_t slot, int64_t head) const {
    return stripes + (slot / kWidth * heads + head) * page_stripes();
  }

  void write(int64_t slot, int64_t head, const float* key, const float* value) const {
    const auto saturate = [](float x) { return round_to_half(std::min(std::max(-65504.0f, x), 65504.0f)); };
    Float16Stripe* keys = page(slot, head);
    Float16Stripe* values = keys + padded_head_size();
    const size_t lane = slot % kWidth;
    for (size_t i = 0; i < size_t(head_size); i++) {
      keys[i].values[lane] = saturate(key[i]);
      values[i / kWidth * kWidth + lane].values[i % kWidth] = saturate(value[i]);
    }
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

// Normalises (where the weights aren't null) and rotates queries and keys in place, and caches keys and values.
inline void rotate_and_cache(Pool* pool, float* qkv, int64_t rows, const int64_t* positions, const int64_t* slots,
                             Float16Stripe* stripes, int64_t heads, int64_t kv_heads, int64_t head_size,
                             const float* angles, const float* query_norm, const float* key_norm, float epsilon) {
  const KvCache cache{stripes, kv_heads, head_size};
  // Neighbouring slots share cache lines, so a task takes a run of rows.
  pool->run(divide_up(rows, kWidth), [&](int64_t task) {
    for (int64_t row = task * kWidth; row < std::min(rows, (task + 1) * kWidth); row++) {
      for (int64_t head = 0; head < heads + kv_heads; head++) {
        float* at = qkv + (row * (heads + 2 * kv_heads) + head) * head_size;
        if (const float* weight = head < heads ? query_norm : key_norm) normalise(at, at, weight, head_size, epsilon);
        rotate(at, angles + positions[row] * head_size, head_size);
        if (head >= heads) cache.write(slots[row], head - heads, at, at + kv_heads * head_size);
      }
    }
  });
}
