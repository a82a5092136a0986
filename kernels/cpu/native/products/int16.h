// The layout for encoders' plain weights: 16-bit integers with a scale for each column. Rows are rounded alike.
//
// No sum exceeds the length of its row times that of its column, as vectors. packing.py keeps a column's below 2^16,
// so a row's may come up to 2^15. Then each of its numbers fits into 16 bits, and each sum into 32.
#pragma once

#include "../rows/norm.h"
#include "panel.h"

#ifdef INT16_DOTS
struct Int16Pair {
  using Inputs = Int16Inputs;
  static constexpr int kTerms = kWidth, kSteps = kTerms / 2;
  static constexpr bool kHasScales = false;
  int32_t panels[2][kSteps][kWidth];  // a word holds two terms of a column

  // Returns what one of its integers stands for.
  static float round_row(Inputs* at, int64_t stride, const float* x, int64_t depth) {
    const float longest = 0.999f * INT16_MAX - std::sqrt(float(depth)) / 2;  // less what rounding may add
    const float unit = std::sqrt(sum_of_squares(x, depth) + 1e-30f) / longest;
    for (int64_t i = 0; i < depth; i += kWidth, at += stride) {
      const Vec shifted = multiply_add(load_up_to(depth - i, x + i), broadcast(1 / unit), broadcast(kRounder));
      UNROLL for (int part = 0; part < kParts; part++)
        store_shorts(at->steps + part * kLanes / 2, (Ints)((Words)shifted.part[part] - (Words)splat(kRounder)));
    }
    return unit;
  }

  INLINE Vec term(int panel, size_t index, const Decoded&) const {
    const auto half = [=](Ints both) { return (index % 2 ? both : (Ints)((Words)both << 16)) >> 16; };
    return to_floats(each(half, load_as<Ints>(panels[panel][index / 2])));
  }

  // Unlike `multiply_panels`, it is bound by the number of its instructions, so it spends few on fetching.
  template <int Rows>
  static __attribute__((noinline)) void multiply(Vec (*sums)[2], const Inputs* x, const Int16Pair* pairs, int64_t count,
                                                 const Decoded&, Fetcher fetcher) {
    constexpr int kPanels = Rows <= kPairedRows ? 2 : 1;
    for (int first = 0; first < 2; first += kPanels) {
      IntVec held[Rows][kPanels];
      UNROLL for (int row = 0; row < Rows; row++)
        UNROLL for (int panel = 0; panel < kPanels; panel++) held[row][panel] = {};

      for (int64_t index = 0; index < count; index++) {
        fetcher.advance_by(kPanels * kSteps);
        _Pragma("GCC unroll 8") for (int step = 0; step < kSteps; step++) {
          IntVec weights[kPanels];
          UNROLL for (int panel = 0; panel < kPanels; panel++) {
            weights[panel] = load_as<Ints>(pairs[index].panels[first + panel][step]);
          }
          UNROLL for (int row = 0; row < Rows; row++)
            UNROLL for (int panel = 0; panel < kPanels; panel++)
              held[row][panel] = add_step(row, x[index * Rows + row].steps[step], weights[panel], held[row][panel]);
        }
      }

      UNROLL for (int row = 0; row < Rows; row++)
        UNROLL for (int panel = 0; panel < kPanels; panel++) sums[row][first + panel] = to_floats(held[row][panel]);
    }
  }
};
#endif
