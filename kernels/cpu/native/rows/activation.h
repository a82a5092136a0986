// What a gate makes of a value.
#pragma once

#include "../base/pool.h"
#include "../base/vec.h"

// As in kernels/layers.py.
struct Activation {
  float slope, cubic, offset, limit;
  int32_t only_sigmoid;

  INLINE Vec operator()(Vec gate, Vec up) const {
    gate = smaller(broadcast(limit), gate);  // in this order, NaN stays NaN
    up = larger(broadcast(-limit), smaller(broadcast(limit), up));
    const Vec exponent = gate * (broadcast(-slope) - broadcast(cubic) * gate * gate);
    return (only_sigmoid ? broadcast(1) : gate) / (broadcast(1) + exponential(exponent)) * (up + broadcast(offset));
  }
};

constexpr Activation kSigmoid{1, 0, 0, __builtin_inff(), true};

INLINE Vec sigmoid(Vec x) { return broadcast(1) / (broadcast(1) + exponential(broadcast(0) - x)); }
INLINE Vec silu(Vec x) { return x / (broadcast(1) + exponential(broadcast(0) - x)); }

// x = activation(gates, x). A row has `gate_width` gates: one for each element, or one for all.
inline void apply_gate(Pool* pool, float* x, int64_t rows, int64_t width, const float* gates, int64_t gate_width,
                       const Activation* activation) {
  pool->for_each_row(rows, [&](int64_t row) {
    for (int64_t i = 0, at = row * width; i < width; i += kWidth, at += kWidth) {
      const Vec gate = gate_width == 1 ? broadcast(gates[row]) : load_up_to(width - i, gates + at);
      store_up_to(width - i, x + at, (*activation)(gate, load_up_to(width - i, x + at)));
    }
  });
}
