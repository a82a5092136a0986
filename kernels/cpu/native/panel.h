// The one inner loop behind every product: weights, attention scores and attention outputs.
//
// A panel is 16 columns of a matrix, stored as one stripe of 16 numbers for each step of the sum. Every output is
// summed in step order in an accumulator of its own, so its bits don't depend on the tile's shape or its other rows.
#pragma once

#include <type_traits>

#include "vec.h"

struct Float32Stripe {
  float values[kWidth];

  INLINE Vec widen() const { return load(values); }
};

struct Float16Stripe {
  uint16_t values[kWidth];

  INLINE Vec widen() const {
    Vec result;
    UNROLL for (int i = 0; i < kParts; i++) result.part[i] = widen_halves(values + i * kLanes);
    return result;
  }
};

// Word j holds column j in its low half and column j + 8 in its high half: a shift or a mask widens either.
struct BFloat16Stripe {
  uint32_t pairs[kWidth / 2];

  INLINE Vec widen() const {
    Vec result;
    UNROLL for (int i = 0; i < kParts / 2; i++) {
      const Words both = load_register<Words>(pairs + i * kLanes);
      result.part[i] = (Floats)(both << 16);
      result.part[i + kParts / 2] = (Floats)(both & 0xffff0000u);
    }
    return result;
  }
};

// Sums for `Rows` rows of input times `Panels` panels, held in registers.
template <int Rows, int Panels = 1>
struct Tile {
  Vec sums[Rows][Panels];

  INLINE Tile() {
    UNROLL for (int row = 0; row < Rows; row++)
      UNROLL for (int panel = 0; panel < Panels; panel++) sums[row][panel] = broadcast(0);
  }

  // The panels lie one after another. Memory `ahead` stripes further on is fetched meanwhile, if that isn't 0.
  template <class Stripe>
  INLINE void accumulate(const float* x, int64_t row_stride, const Stripe* panels, int64_t depth, int64_t ahead = 0) {
    _Pragma("GCC unroll 2") for (int64_t step = 0; step < depth; step++) {
      UNROLL for (int panel = 0; panel < Panels; panel++) {
        const Stripe* stripe = panels + panel * depth + step;
        if (ahead) __builtin_prefetch(stripe + ahead, 0, 2);
        const Vec weights = stripe->widen();
        UNROLL for (int row = 0; row < Rows; row++)
          sums[row][panel] = multiply_add(broadcast(x[row * row_stride + step]), weights, sums[row][panel]);
      }
    }
  }
};

// Calls `function` with min(rows, kTileRows) as a compile-time constant.
template <int Rows = kTileRows, class Function>
INLINE void with_tile_rows(int64_t rows, Function function) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return with_tile_rows<Rows - 1>(rows, function);
  }
  function(std::integral_constant<int, Rows>());
}
