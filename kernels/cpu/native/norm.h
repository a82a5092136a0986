// Root-mean-square normalisation.
#pragma once

#include <cmath>

#include "pool.h"
#include "vec.h"

inline void normalise(float* out, const float* x, const float* weight, int64_t size, float epsilon) {
  Vec squares = broadcast(0);
  for (int64_t i = 0; i < size; i += kWidth) {
    const Vec values = load_up_to(size - i, x + i);
    squares = multiply_add(values, values, squares);
  }
  const float scale = 1 / std::sqrt(sum_of(squares) / size + epsilon);
  for (int64_t i = 0; i < size; i++) out[i] = x[i] * scale * weight[i];
}

// residual += x, and then x = norm(residual).
inline void add_rms_norm(Pool* pool, float* x, float* residual, int64_t rows, int64_t size, const float* weight,
                         float epsilon) {
  pool->for_each_row(rows, [&](int64_t row) {
    float* update = x + row * size;
    float* total = residual + row * size;
    for (int64_t i = 0; i < size; i++) total[i] += update[i];
    normalise(update, total, weight, size, epsilon);
  });
}
