// Root-mean-square normalisation.
#pragma once

#include <cmath>

#include "../base/pool.h"
#include "../base/vec.h"

inline float sum_of_squares(const float* x, int64_t size) {
  Vec squares = broadcast(0);
  for (int64_t i = 0; i < size; i += kWidth) {
    const Vec values = load_up_to(size - i, x + i);
    squares = multiply_add(values, values, squares);
  }
  return sum_of(squares);
}

inline void scale_by(float factor, float* x, int64_t size) {
  for (int64_t i = 0; i < size; i++) x[i] *= factor;
}

inline float inverse_rms(const float* x, int64_t size, float epsilon) {
  return 1 / std::sqrt(sum_of_squares(x, size) / size + epsilon);
}

inline void normalise(float* out, const float* x, const float* weight, int64_t size, float epsilon) {
  const float scale = inverse_rms(x, size, epsilon);
  for (int64_t i = 0; i < size; i++) out[i] = x[i] * scale * weight[i];
}

// total = residual + x, and then x = norm(total). `total` may be `residual` itself. If both are null, x = norm(x).
inline void add_rms_norm(Pool* pool, float* x, const float* residual, float* total, int64_t rows, int64_t size,
                         const float* weight, float epsilon) {
  pool->for_each_row(rows, [&](int64_t row) {
    const int64_t start = row * size;
    if (!residual) return normalise(x + start, x + start, weight, size, epsilon);
    for (int64_t i = start; i < start + size; i++) total[i] = residual[i] + x[i];
    normalise(x + start, total + start, weight, size, epsilon);
  });
}
