// The inner loop for integer weights and 8-bit inputs, which have a scale for each group of terms.
//
// A group's sum is an exact integer. The groups are scaled and added in their order, so an output's bits don't depend
// on the tile's shape or its other rows.
//
// docs/kernels.md says how to add a layout.
#pragma once

#include "../base/tile.h"
#include "scales.h"

#ifdef SHORT_SUMS
INLINE Ints add_widened(Ints shorts, Ints sums) { return multiply_add_pairs(0x00010001, shorts, sums); }
#endif

// What is added to a signed byte, to make it the kind of code that the build multiplies.
#if defined(SIGNED_CODES) || defined(SHORT_SUMS)
constexpr int kByteZeroPoint = 0;
#else
constexpr int kByteZeroPoint = 128;
#endif

// One row's inputs for a group. An input is its byte times `scale`.
template <int Terms>
struct ByteInputs {
  int32_t quads[Terms / 4];
  float scale;
  int32_t start;  // of each sum. It cancels the zero point, which makes the weights' codes unsigned
  float total;  // of the inputs, by which an offset is multiplied

  INLINE void set(const Vec (&values)[Terms / kWidth], int zero_point) {
    Vec largest = broadcast(1e-30f), bytes = broadcast(0);
    UNROLL for (const Vec& some : values) largest = larger(magnitude(some), largest);
    const float peak = largest_of(largest);
    UNROLL for (int i = 0; i < Terms / kWidth; i++)
      bytes = bytes + store_rounded(reinterpret_cast<int8_t*>(quads) + i * kWidth, values[i], 127 / peak);
    const float sum = sum_of(bytes);
    scale = peak * (1.0f / 127);
    start = -zero_point * int32_t(std::min(std::max(-1e6f, sum), 1e6f));  // even if an input is NaN
    total = sum * scale;
  }
};

// Each struct below is the codes of one group of 32 columns. `step(panel, index)` has the four terms from 4 * index on,
// as bytes of `kBits` bits, which exceed their values by `kZeroPoint`.

template <int Bits, int Terms>
struct NarrowCodes {
  static constexpr int kTerms = Terms, kBits = Bits, kZeroPoint = 0;

  // For each panel, lines with the low four bits of two steps each, and then lines with the other bits.
  uint32_t lines[2][Terms * Bits / 32][kWidth];

  INLINE IntVec step(int panel, int index, const int8_t* /* table */) const {
    const WordVec nibbles = load_as<Words>(lines[panel][index / 2]);
    const IntVec low = each([=](Words both) { return (Ints)(both >> index % 2 * 4 & 0x0f0f0f0fu); }, nibbles);
    if constexpr (Bits == 4) {
      return low;
    } else {
      constexpr int kHighBits = Bits - 4, kStepsInLine = 8 / kHighBits;
      constexpr uint32_t kMask = ((1 << kHighBits) - 1) * 0x10101010u;
      const int shift = 4 - index % kStepsInLine * kHighBits;
      const auto join = [=](Ints own, Words several) {
        return own | (Ints)((shift < 0 ? several >> -shift : several << shift) & kMask);
      };
      return each(join, low, load_as<Words>(lines[panel][Terms / 8 + index / kStepsInLine]));
    }
  }
};

INLINE Ints from_signed(Ints bytes) { return (Ints)((Words)bytes ^ kByteZeroPoint * 0x01010101u); }

// Codes of 4 bits, each of which stands for a signed byte in the matrix's table.
template <int Terms>
struct TableCodes {
  static constexpr int kTerms = Terms, kBits = 8, kZeroPoint = kByteZeroPoint;

  NarrowCodes<4, Terms> indexes;

  INLINE IntVec step(int panel, int index, const int8_t* table) const {
    return each([=](Ints some) { return from_signed(look_up(table, some)); }, indexes.step(panel, index, table));
  }
};

struct ByteCodes {
  static constexpr int kTerms = 32, kBits = 8, kZeroPoint = kByteZeroPoint;

  int32_t lines[2][kTerms / 4][kWidth];

  INLINE IntVec step(int panel, int index, const int8_t* /* table */) const {
    return each([](Ints bytes) { return from_signed(bytes); }, load_as<Ints>(lines[panel][index]));
  }
};

template <int Bits>
INLINE Ints add_products(int32_t quad, Ints codes, Ints sums) {
#ifdef SHORT_SUMS
  // Two products of whole unsigned bytes wouldn't fit into a short.
  return add_widened(Bits < 8 ? multiply_quads_to_shorts(quad, codes) : multiply_signed_quads(quad, codes), sums);
#else
  return multiply_add_quads(quad, codes, sums);
#endif
}

// One group's exact sums, for a tile's rows and some panels.
template <int Rows, int Panels, class Codes>
struct GroupSums {
  static constexpr int kSteps = Codes::kTerms / 4;

  const ByteInputs<Codes::kTerms>* x;
  const Codes& group;
  const int8_t* table;
  int first_panel;
  IntVec sums[Rows][Panels];

  INLINE void compute() {
#if defined(SHORT_SUMS)
    if constexpr (Codes::kBits == 4) return compute_in_shorts();
#elif defined(ROW_PAIRS)
    return compute_in_row_pairs();
#endif
    compute_rows(0);
  }

  INLINE void compute_rows(int first_row) {
    for_each_sum(first_row, Rows, [](Ints& sum, Ints start) { sum = start; });
    for_each_product(first_row, [](Ints& sum, int32_t quad, Ints codes, int) {
      sum = add_products<Codes::kBits>(quad, codes, sum);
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
      UNROLL for (int step = 0; step < kSteps; step += 2) {
        const IntVec codes = group.step(first_panel + panel, step, table);
        const IntVec next = group.step(first_panel + panel, step + 1, table);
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
    UNROLL for (int step = 0; step < kSteps; step++) {
      IntVec codes[Panels];
      UNROLL for (int panel = 0; panel < Panels; panel++) codes[panel] = group.step(first_panel + panel, step, table);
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

// A group as one of the layouts that product.h multiplies by.
template <class Codes, bool HasScales = true>
struct Grouped {
  using Inputs = ByteInputs<Codes::kTerms>;
  static constexpr int kTerms = Codes::kTerms;
  static constexpr bool kHasScales = HasScales;
  Codes codes;

  INLINE Vec term(int panel, size_t index, const Decoded& decoded) const {
    const auto pick = [=](Ints four) {
      return (Ints)(((Words)four ^ Codes::kZeroPoint * 0x01010101u) << (24 - index % 4 * 8)) >> 24;
    };
    return to_floats(each(pick, codes.step(panel, index / 4, decoded.table)));
  }

  // Multiplies x, which is [count][Rows], by these groups. The integer sums take the registers, so `sums` stay in
  // memory.
  template <int Rows>
  static __attribute__((noinline)) void multiply(Vec (*__restrict sums)[2], const Inputs* x, const Grouped* groups,
                                                 int64_t count, const Decoded& given, Fetcher fetcher) {
    constexpr int kPanels = Rows <= kPairedRows ? 2 : 1;
    const Decoded decoded = given;
    UNROLL for (int row = 0; row < Rows; row++) sums[row][0] = sums[row][1] = broadcast(0);
    for (int64_t group = 0; group < count; group++, x += Rows) {
      UNROLL for (size_t line = 0; line < sizeof(Codes) / kLineBytes; line++) fetcher.advance<Rows>();
      _Pragma("GCC unroll 1") for (int first = 0; first < 2; first += kPanels) {
        asm volatile("" : "+r"(x));  // or the compiler spreads every input once for both panels, and spills them
        GroupSums<Rows, kPanels, Codes> exact{x, groups[group].codes, decoded.table, first};
        exact.compute();
        UNROLL for (int panel = 0; panel < kPanels; panel++) {
          const Vec scales = HasScales ? decoded.scales[group].panels[first + panel] : broadcast(1);
          UNROLL for (int row = 0; row < Rows; row++) {
            Vec& total = sums[row][first + panel];
            total = multiply_add(to_floats(exact.sums[row][panel]), scales * broadcast(x[row].scale), total);
          }
        }
      }
    }
    if (HasScales && decoded.offsets) add_offsets<Rows>(sums, x - count * Rows, decoded.offsets, count);
  }

  template <int Rows>
  static INLINE void add_offsets(Vec (*sums)[2], const Inputs* x, const ColumnNumbers* offsets, int64_t count) {
    for (int panel = 0; panel < 2; panel++) {
      Vec held[Rows];
      UNROLL for (int row = 0; row < Rows; row++) held[row] = sums[row][panel];
      for (int64_t group = 0; group < count; group++)
        UNROLL for (int row = 0; row < Rows; row++)
          held[row] = multiply_add(offsets[group].panels[panel], broadcast(x[group * Rows + row].total), held[row]);
      UNROLL for (int row = 0; row < Rows; row++) sums[row][panel] = held[row];
    }
  }
};
