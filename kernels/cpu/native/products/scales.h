// The scales and offsets of groups of weights: stored as their checkpoint has them, and decoded just before use.
#pragma once

#include "../base/tile.h"

// One number for each column of a pair of panels.
struct ColumnNumbers {
  Vec panels[2];
};

// Numbers as [pairs of panels][count][32 columns], each of which holds for a run of groups.
struct Factor {
  enum Type : int64_t { kInt8, kFloat16, kBFloat16, kFloat32 };  // as FACTOR_TYPES in descriptors.py

  const void* values;  // null for a factor of 1
  Type type;
  int64_t count, run;

  INLINE ColumnNumbers at(int64_t pair, int64_t index) const {
    if (!values) return {broadcast(1), broadcast(1)};
    if (type == kInt8) return {load_bytes(find<int8_t>(pair, index)), load_bytes(find<int8_t>(pair, index) + kWidth)};
    if (type == kFloat32) return {load(find<float>(pair, index)), load(find<float>(pair, index) + kWidth)};
    const uint16_t* const halves = find<uint16_t>(pair, index);
    if (type == kFloat16) return {load_halves(halves), load_halves(halves + kWidth)};
    const WordVec both = load_as<Words>(reinterpret_cast<const uint32_t*>(halves));
    return {each([](Words word) { return (Floats)(word << 16); }, both),
            each([](Words word) { return (Floats)(word & 0xffff0000u); }, both)};
  }

 private:
  template <class Number>
  INLINE const Number* find(int64_t pair, int64_t index) const {
    const Number* const own = static_cast<const Number*>(values) + (pair * count + index) * 2 * kWidth;
    __builtin_prefetch(own + count * 2 * kWidth, 0, 2);  // the next pair's
    return own;
  }
};

// Writes the product of both factors for each of a pair's groups. The second's runs consist of the first's.
inline void decode(ColumnNumbers* out, int64_t groups, const Factor (&factors)[2], int64_t pair) {
  const Factor fine = factors[0], coarse = factors[1];
  for (int64_t group = 0, i = 0, j = 0; group < groups; j++) {
    const ColumnNumbers outer = coarse.at(pair, j);
    for (const int64_t end = std::min(groups, group + coarse.run); group < end; i++) {
      const ColumnNumbers inner = fine.at(pair, i);
      const Vec left = inner.panels[0] * outer.panels[0], right = inner.panels[1] * outer.panels[1];
      for (const int64_t last = std::min(end, group + fine.run); group < last; group++) out[group] = {left, right};
    }
  }
}

// All that a layout needs besides its codes, for one pair of panels.
struct Decoded {
  const ColumnNumbers *scales, *offsets;  // for each group. Offsets may be null
  int64_t group_terms;
  const int8_t* table;
};
