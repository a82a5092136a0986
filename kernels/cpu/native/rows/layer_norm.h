// Layer normalisation, which subtracts a row's mean first.
#pragma once

#include "norm.h"

// As in kernels/encoder_layers.py.
struct LayerNorm {
  const float *weight, *bias;  // the bias may be null
  float epsilon;

  // `out` may be x. The variance is taken after the mean is gone, since a large mean would swamp it.
  void apply(float* out, const float* x, int64_t size) const {
    Vec total = broadcast(0);
    for (int64_t i = 0; i < size; i += kWidth) total = total + load_up_to(size - i, x + i);
    const float mean = sum_of(total) / size;
    for (int64_t i = 0; i < size; i++) out[i] = x[i] - mean;
    normalise(out, out, weight, size, epsilon);
    if (const float* const shifts = bias)  // a copy, which the stores can't change
      for (int64_t i = 0; i < size; i++) out[i] += shifts[i];
  }
};

// out = norm(x + residual). The residual may be null, and `out` may be either.
inline void layer_norm(Pool* pool, float* out, const float* x, const float* residual, int64_t rows, int64_t size,
                       const LayerNorm* norm) {
  pool->for_each_row(rows, [&](int64_t row) {
    const int64_t start = row * size;
    if (!residual) return norm->apply(out + start, x + start, size);
    for (int64_t i = start; i < start + size; i++) out[i] = x[i] + residual[i];
    norm->apply(out + start, out + start, size);
  });
}
