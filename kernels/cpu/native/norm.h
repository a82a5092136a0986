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

// total = residual + x, and then x = norm(total). `total` may be `residual` itself.
inline void add_rms_norm(Pool* pool, float* x, const float* residual, float* total, int64_t rows, int64_t size,
                         const float* weight, float epsilon) {
  pool->for_each_row(rows, [&](int64_t row) {
    const int64_t start = row * size;
    for (int64_t i = start; i < start + size; i++) total[i] = residual[i] + x[i];
    normalise(x + start, total + start, weight, size, epsilon);
  });
}
