// A packed matrix, as packing.py writes it and descriptors.py describes it.
//
// A layout is `kTerms` terms of a pair of panels. It names the `Inputs` that it takes, can `multiply` a tile of them,
// and can read back a `term`. panel.h and groups.h have the layouts.
#pragma once

#include "../rows/activation.h"
#include "groups.h"
#include "int16.h"
#include "panel.h"
#include "scales.h"

#ifdef BYTE_DOTS
using Int8Layout = Grouped<ByteCodes, /* HasScales = */ false>;
#else
using Int8Layout = BlockPair<Int8Block>;
#endif

// The weights are [pairs of panels][terms / kTerms] of their layout, padded with zeros.
struct Matrix {
  // What a part's sums are. A gated matrix is one part whose pairs are a panel of gates and the same panel of ups. Or,
  // if those differ in layout, it is a plain part with the gates, and then the ups.
  enum Role : int64_t { kPlain, kGatesAndUps, kUps };

  const void* weights;
  const Matrix* next;  // more outputs of the same inputs, in another layout. It may be null, as may all that follow
  const float* bias;  // for the sums of all parts
  const int32_t* order;  // the input that each term takes, or -1 for none
  const float *term_scales, *column_scales;
  int64_t layout, inputs, depth, columns;  // `depth` counts the terms
  int64_t group_terms, zero_point;
  int64_t first_sum;  // how many the earlier parts have
  Role role;
  Factor scales[2], offsets[2];
  int8_t table[16];
  Activation activation;

  // Calls `function` with the weights in their layout. The numbers are those of `Layout` in descriptors.py.
  template <class Function>
  void with_weights(Function function) const {
    switch (layout) {
      case 3: return function(static_cast<const Float8Pair*>(weights));
      case 4: return function(static_cast<const Int8Layout*>(weights));
      case 5: return function(static_cast<const Grouped<NarrowCodes<4, 32>>*>(weights));
      case 6: return function(static_cast<const Grouped<NarrowCodes<5, 32>>*>(weights));
      case 7: return function(static_cast<const Grouped<NarrowCodes<6, 32>>*>(weights));
      case 8: return function(static_cast<const Grouped<NarrowCodes<6, 16>>*>(weights));
      case 9: return function(static_cast<const Grouped<ByteCodes>*>(weights));
      case 10: return function(static_cast<const Grouped<TableCodes<32>>*>(weights));
      case 11: return function(static_cast<const Grouped<TableCodes<16>>*>(weights));
#ifdef INT16_DOTS
      case 12: return function(static_cast<const Int16Pair*>(weights));
#endif
      default: return with_plain_weights(function);
    }
  }

  template <class Function>
  void with_plain_weights(Function function) const {
    switch (layout) {
      case 0: return function(static_cast<const BlockPair<BFloat16Block>*>(weights));
      case 1: return function(static_cast<const BlockPair<Float16Block>*>(weights));
      case 2: return function(static_cast<const BlockPair<Float32Block>*>(weights));
    }
  }

  int64_t sums() const { return next ? next->sums() : first_sum + (role == kGatesAndUps ? 2 : 1) * columns; }
  int64_t outputs() const { return next ? next->outputs() : role == kPlain ? first_sum + columns : columns; }
  int pairs() const { return role == kGatesAndUps ? divide_up(columns, kWidth) : divide_up(columns, 2 * kWidth); }

  // A row of inputs in the terms' order. Like the next, the result lasts until this thread's next call.
  const float* in_order(const float* x) const {
    if (!order) return x;
    static thread_local Scratch memory;
    float* const terms = memory.take<float>(depth);
    for (int64_t term = 0; term < depth; term++) terms[term] = order[term] < 0 ? 0 : x[order[term]];
    return terms;
  }

  Decoded decoded(int64_t pair) const {
    static thread_local Scratch memory;
    const int64_t groups = divide_up(depth, group_terms);
    ColumnNumbers* const numbers = memory.take<ColumnNumbers>(2 * groups);
    decode(numbers, groups, scales, pair);
    if (offsets[0].values) decode(numbers + groups, groups, offsets, pair);
    return {numbers, offsets[0].values ? numbers + groups : nullptr, group_terms, table};
  }

  INLINE Vec scaled_inputs(const float* x, int64_t term) const {
    const Vec values = load_up_to(depth - term, x + term);
    return term_scales ? values * load(term_scales + term) : values;
  }
};
