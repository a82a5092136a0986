// The inner loop for integer weights and 8-bit inputs, which have a scale for each group of terms.
//
// A group's sum is an exact integer. The groups are scaled and added in their order, so an output's bits don't depend
// on the tile's shape or its other rows.
//
// docs/kernels.md says how to add a layout.
#pragma once

#include "tile.h"

constexpr int kGroupTerms = 32, kGroupSteps = kGroupTerms / 4;

#ifdef SHORT_SUMS
INLINE Ints add_widened(Ints shorts, Ints sums) { return multiply_add_pairs(0x00010001, shorts, sums); }
INLINE Ints multiply_add_quads(int32_t quad, Ints codes, Ints sums) {
  return add_widened(multiply_quads_to_shorts(quad, codes), sums);
}
#endif

// One row's inputs for a group. An input is its byte times `scale`.
struct ByteInputs {
  int32_t quads[kGroupSteps];
  float scale;
  int32_t start;  // of each sum. It cancels the zero point, which makes the weights' codes unsigned

  INLINE void set(const Vec (&values)[kGroupTerms / kWidth], int zero_point) {
    Vec largest = broadcast(1e-30f), total = broadcast(0);
    UNROLL for (const Vec& some : values) largest = larger(magnitude(some), largest);
    const float peak = largest_of(largest);
    UNROLL for (int i = 0; i < kGroupTerms / kWidth; i++)
      total = total + store_rounded(reinterpret_cast<int8_t*>(quads) + i * kWidth, values[i], 127 / peak);
    scale = peak * (1.0f / 127);
    start = -zero_point * int32_t(std::min(std::max(-1e6f, sum_of(total)), 1e6f));  // even if an input is NaN
  }
};

// Each layout below is one group of 32 columns. `codes(panel, step)` has the four terms from 4 * step on.

// Codes of 4 or 6 bits, and a float16 scale for each column.
template <int Bits>
struct NibbleGroup {
  static constexpr int kZeroPoint = 1 << (Bits - 1);
  static constexpr bool kSumsFitShorts = Bits == 4;

  uint16_t scales[2][kWidth];
  // For each panel, the low four bits of two steps in each of four lines. Any further lines have two more bits of four
  // steps each.
  uint32_t lines[2][Bits][kWidth];

  INLINE Vec scales_of(int panel) const { return load_halves(scales[panel]); }

  INLINE IntVec codes(int panel, int step) const {
    const WordVec nibbles = load_as<Words>(lines[panel][step / 2]);
    const IntVec low = each([=](Words both) { return (Ints)(both >> step % 2 * 4 & 0x0f0f0f0fu); }, nibbles);
    if constexpr (Bits == 4) {
      return low;
    } else {
      const int shift = 4 - step % 4 * 2;
      const auto join = [=](Ints own, Words four) {
        return own | (Ints)((shift < 0 ? four >> -shift : four << shift) & 0x30303030u);
      };
      return each(join, low, load_as<Words>(lines[panel][4 + step / 4]));
    }
  }
};

// Signed bytes. Their only scales are those of the whole matrix, so only the inputs' groups matter.
struct ByteGroup {
#ifdef SIGNED_CODES
  static constexpr int kZeroPoint = 0;
#else
  static constexpr int kZeroPoint = 128;
#endif
  static constexpr bool kSumsFitShorts = false;

  uint32_t lines[2][kGroupSteps][kWidth];

  INLINE Vec scales_of(int) const { return broadcast(1); }

  INLINE IntVec codes(int panel, int step) const {
    const auto from_zero_point = [](Words bytes) { return (Ints)(bytes ^ kZeroPoint * 0x01010101u); };
    return each(from_zero_point, load_as<Words>(lines[panel][step]));
  }
};

// One group's exact sums, for a tile's rows and some panels.
template <int Rows, int Panels, class Group>
struct GroupSums {
  const ByteInputs* x;
  const Group& group;
  int first_panel;
  IntVec sums[Rows][Panels];

  INLINE void compute() {
#if defined(SHORT_SUMS)
    if constexpr (Group::kSumsFitShorts) return compute_in_shorts();
#elif defined(ROW_PAIRS)
    return compute_in_row_pairs();
#endif
    compute_rows(0);
  }

  INLINE void compute_rows(int first_row) {
    for_each_sum(first_row, Rows, [](Ints& sum, Ints start) { sum = start; });
    for_each_product(first_row, [](Ints& sum, int32_t quad, Ints codes, int) {
      sum = multiply_add_quads(quad, codes, sum);
    });
  }

#if defined(SHORT_SUMS)
  // Two instructions for a step, where widening each product takes three.
  INLINE void compute_in_shorts() {
    for_each_product(0, [](Ints& shorts, int32_t quad, Ints codes, int step) {
      const Ints products = multiply_quads_to_shorts(quad, codes);
      shorts = step ? add_shorts(shorts, products) : products;
    });
    for_each_sum(0, Rows, [](Ints& shorts, Ints start) { shorts = add_widened(shorts, start); });
  }
#elif defined(ROW_PAIRS)
  INLINE void compute_in_row_pairs() {
    constexpr int kPaired = Rows / 2 * 2;
    for_each_sum(0, kPaired, [](Ints& sum, Ints) { sum = Ints{}; });
    UNROLL for (int panel = 0; panel < Panels; panel++) {
      UNROLL for (int step = 0; step < kGroupSteps; step += 2) {
        const IntVec codes = group.codes(first_panel + panel, step), next = group.codes(first_panel + panel, step + 1);
        UNROLL for (int i = 0; i < kParts; i++)
          UNROLL for (int row = 0; row < kPaired; row += 2)
            multiply_add_row_pair(x[row].quads + step, x[row + 1].quads + step, codes.part[i], next.part[i],
                                  sums[row][panel].part[i], sums[row + 1][panel].part[i]);
      }
      UNROLL for (int row = 0; row < kPaired; row += 2)
        UNROLL for (int i = 0; i < kParts; i++)
          separate_row_pair(sums[row][panel].part[i], sums[row + 1][panel].part[i]);
    }
    for_each_sum(0, kPaired, [](Ints& sum, Ints start) { sum += start; });
    compute_rows(kPaired);
  }
#endif

  template <class Function>
  INLINE void for_each_product(int first_row, Function add) {
    UNROLL for (int step = 0; step < kGroupSteps; step++) {
      IntVec codes[Panels];
      UNROLL for (int panel = 0; panel < Panels; panel++) codes[panel] = group.codes(first_panel + panel, step);
      UNROLL for (int row = first_row; row < Rows; row++)
        UNROLL for (int panel = 0; panel < Panels; panel++)
          UNROLL for (int i = 0; i < kParts; i++)
            add(sums[row][panel].part[i], x[row].quads[step], codes[panel].part[i], step);
    }
  }

  template <class Function>
  INLINE void for_each_sum(int first_row, int end_row, Function change) {
    UNROLL for (int row = first_row; row < end_row; row++)
      UNROLL for (IntVec& some : sums[row])
        UNROLL for (Ints& part : some.part) change(part, Ints{} + x[row].start);
  }
};

// A group as one of the layouts that linear.h multiplies by.
template <class Group>
struct Grouped : Group {
  using Inputs = ByteInputs;
  static constexpr int kTerms = kGroupTerms;

  INLINE Vec term(int panel, size_t index) const {
    const auto pick = [=](Ints four) {
      const Ints in_top_byte = (Ints)((Words)four << (24 - index % 4 * 8));
      return (Group::kZeroPoint ? (Ints)((Words)in_top_byte >> 24) : in_top_byte >> 24) - Group::kZeroPoint;
    };
    return to_floats(each(pick, this->codes(panel, index / 4))) * this->scales_of(panel);
  }

  // Multiplies x, which is [count][Rows], by these groups. The integer sums take the registers, so `sums` stay in
  // memory.
  template <int Rows>
  static __attribute__((noinline)) void multiply(Vec (*sums)[2], const Inputs* x, const Grouped* groups,
                                                 int64_t count, Fetcher fetcher) {
    constexpr int kPanels = Rows <= kPairedRows ? 2 : 1;
    UNROLL for (int row = 0; row < Rows; row++) sums[row][0] = sums[row][1] = broadcast(0);
    for (const Grouped* group = groups; group < groups + count; group++, x += Rows) {
      UNROLL for (size_t line = 0; line < sizeof(Group) / kLineBytes; line++) fetcher.advance<Rows>();
      _Pragma("GCC unroll 1") for (int first = 0; first < 2; first += kPanels) {
        asm volatile("" : "+r"(x));  // or the compiler spreads every input once for both panels, and spills them
        GroupSums<Rows, kPanels, Group> exact{x, *group, first};
        exact.compute();
        UNROLL for (int panel = 0; panel < kPanels; panel++) {
          const Vec scales = group->scales_of(first + panel);
          UNROLL for (int row = 0; row < Rows; row++) {
            Vec& total = sums[row][first + panel];
            total = multiply_add(to_floats(exact.sums[row][panel]), scales * broadcast(x[row].scale), total);
          }
        }
      }
    }
  }
};
