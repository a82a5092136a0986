// The inner loop for weights without groups, and for attention's scores and outputs.
//
// A panel is 16 columns of a matrix, stored as one block for every 16 terms of the sum. Every output is summed in the
// terms' order in an accumulator of its own, so its bits don't depend on the tile's shape or its other rows.
#pragma once

#include "../base/tile.h"
#include "scales.h"

// One row's 16 inputs for a block, in the steps in which they are multiplied.
struct FloatInputs {
  using Sums = Vec;
  float steps[kWidth];

  INLINE void set(Vec values) { store(steps, values); }
};

struct Int16Inputs {
  using Sums = IntVec;
  int32_t steps[kWidth / 2];
};

// A block's `weights(pair, odd)` are those for its step 2 * pair + odd.
struct Float32Block {
  using Inputs = FloatInputs;
  float values[kWidth][kWidth];

  INLINE Vec weights(size_t pair, size_t odd) const { return load(values[2 * pair + odd]); }
  INLINE Vec term(size_t index) const { return load(values[index]); }
};

// Interleaves the two halves of `Count` 16-bit numbers. Compilers know which shuffles do that.
template <int Count>
INLINE void riffle(void* __restrict to, const void* __restrict from) {
  uint16_t* const out = static_cast<uint16_t*>(to);
  const uint16_t* const in = static_cast<const uint16_t*>(from);
  for (int i = 0; i < Count / 2; i++) out[2 * i] = in[i], out[2 * i + 1] = in[Count / 2 + i];
}

struct Float16Block {
  using Inputs = FloatInputs;
  static constexpr float kLargest = 65504;
  uint16_t values[kWidth][kWidth];

  INLINE Vec weights(size_t pair, size_t odd) const { return term(2 * pair + odd); }
  INLINE Vec term(size_t index) const { return load_halves(values[index]); }
  INLINE uint16_t& at(size_t term, size_t column) { return values[term][column]; }
  INLINE void clear_from(size_t term) { std::memset(values[term], 0, (kWidth - term) * sizeof values[0]); }

  // Each riffle turns the bits of an index by one place, so four of them swap its term and its column.
  Float16Block transposed() const {
    Float16Block one, other;
    riffle<kWidth * kWidth>(one.values, values);
    riffle<kWidth * kWidth>(other.values, one.values);
    riffle<kWidth * kWidth>(one.values, other.values);
    riffle<kWidth * kWidth>(other.values, one.values);
    return other;
  }

  static INLINE void round(uint16_t* halves, Vec floats) {
    UNROLL for (int i = 0; i < kParts; i++) store_halves(halves + i * kLanes, floats.part[i]);
  }
};

// A word holds two terms of a column.
struct BFloat16Block {
  uint16_t values[kWidth / 2][kWidth][2];

  INLINE WordVec terms(size_t pair) const { return load_as<Words>(values[pair]); }
  INLINE Vec widen(size_t pair, size_t odd) const {
    return each([=](Words both) { return (Floats)(odd ? both & 0xffff0000u : both << 16); }, terms(pair));
  }
  INLINE Vec term(size_t index) const { return widen(index / 2, index % 2); }

#ifdef BFLOAT16_DOTS
  struct Inputs {
    using Sums = Vec;
    uint32_t steps[kWidth / 2];

    INLINE void set(Vec values) { round(reinterpret_cast<uint16_t*>(steps), values); }
  };
  static constexpr float kLargest = 0x1.fep127f;

  INLINE WordVec weights(size_t pair, size_t odd) const { return terms(2 * pair + odd); }
  INLINE uint16_t& at(size_t term, size_t column) { return values[term / 2][column][term % 2]; }

  INLINE void clear_from(size_t term) {
    if (term % 2)
      for (auto& both : values[term / 2]) both[1] = 0;
    std::memset(values + (term + 1) / 2, 0, (kWidth - term) / 2 * sizeof values[0]);
  }

  BFloat16Block transposed() const {
    Float16Block plain;  // it only moves the bits
    for (int pair = 0; pair < kWidth / 2; pair++)
      for (int column = 0; column < kWidth; column++)
        UNROLL for (int odd = 0; odd < 2; odd++) plain.at(2 * pair + odd, column) = values[pair][column][odd];
    plain = plain.transposed();
    BFloat16Block result;
    for (int pair = 0; pair < kWidth / 2; pair++) riffle<2 * kWidth>(result.values[pair], plain.values + 2 * pair);
    return result;
  }

  static INLINE void round(uint16_t* halves, Vec floats) {
    UNROLL for (int i = 0; i < kParts; i++) store_bfloat16s(halves + i * kLanes, floats.part[i]);
  }
#else
  using Inputs = FloatInputs;

  INLINE Vec weights(size_t pair, size_t odd) const { return widen(pair, odd); }
#endif
};

// A word holds two terms of a column. The bits of an FP8 code, moved into a float16, give 2^-8 times its value.
struct Float8Block {
  using Inputs = FloatInputs;
  uint16_t values[kWidth / 2][kWidth];

  INLINE Vec weights(size_t pair, size_t odd) const {
    typedef int16_t Shorts __attribute__((vector_size(2 * kWidth)));
    Shorts halves;
    std::memcpy(&halves, values[pair], sizeof halves);
    halves = (odd ? halves : halves << 8) >> 1 & int16_t(0xbf80);
    return load_halves(reinterpret_cast<const uint16_t*>(&halves));
  }
  INLINE Vec term(size_t index) const { return weights(index / 2, index % 2); }
};

// The same numbers as bfloat16s, which are quicker to widen.
struct WideFloat8Block {
  using Inputs = FloatInputs;
  BFloat16Block block;

  INLINE Vec weights(size_t pair, size_t odd) const { return block.widen(pair, odd); }

  INLINE void set(const Float8Block& codes) {
    const auto join = [](Floats even, Floats odd) { return (Words)even >> 16 | (Words)odd; };
    for (size_t pair = 0; pair < kWidth / 2; pair++) {
      const WordVec both = each(join, codes.weights(pair, 0), codes.weights(pair, 1));
      store(reinterpret_cast<uint32_t*>(block.values[pair]), both);
    }
  }
};

// For processors without dot products of bytes. There, 16-bit inputs cost no more than 8-bit ones would.
struct Int8Block {
  using Inputs = Int16Inputs;
  int8_t values[kWidth / 2][kWidth][2];

  INLINE IntVec weights(size_t pair, size_t odd) const {
    IntVec result;
    UNROLL for (int i = 0; i < kParts; i++) result.part[i] = widen_pairs(values[2 * pair + odd][i * kLanes]);
    return result;
  }

  INLINE Vec term(size_t index) const {
    float columns[kWidth];
    for (int column = 0; column < kWidth; column++) columns[column] = values[index / 2][column][index % 2];
    return load(columns);
  }
};

// A build may have a quicker overload, with the same result.
template <class Register>
INLINE Register multiply_add_input(int /* row */, const float& input, Register weights, Register sums) {
  return multiply_add(splat(input), weights, sums);
}

INLINE Vec add_step(int row, const float& input, Vec weights, Vec sums) {
  return each([&](Floats some, Floats part) { return multiply_add_input(row, input, some, part); }, weights, sums);
}

INLINE IntVec add_step(int, int32_t pair, IntVec weights, IntVec sums) {
  return each([=](Ints pairs, Ints part) { return multiply_add_pairs(pair, pairs, part); }, weights, sums);
}

#ifdef BFLOAT16_DOTS
INLINE Vec add_step(int, uint32_t pair, WordVec weights, Vec sums) {
  return each([=](Words pairs, Floats part) { return multiply_add_bfloat16s(pair, pairs, part); }, weights, sums);
}
#endif

template <class Block>
constexpr int kStepsIn = std::extent_v<decltype(Block::Inputs::steps)>;

// Multiplies x, which is [blocks][Rows], by two panels, or one. `block_at(panel, index)` finds a block.
// Returns the fetcher, which has advanced once for each cache line of the panels.
template <int Rows, class Block, int Panels = 2, class BlockAt, class AnyFetcher>
__attribute__((noinline)) AnyFetcher multiply_panels(Vec (*sums)[2], const typename Block::Inputs* x, int64_t blocks,
                                                     BlockAt block_at, const AnyFetcher& start) {
  constexpr int kPairBytes = 2 * sizeof(Block) / kStepsIn<Block>;
  AnyFetcher fetcher = start;
  constexpr int kPanels = Rows <= kPairedRows ? Panels : 1;
  for (int first = 0; first < Panels; first += kPanels) {
    typename Block::Inputs::Sums held[Rows][kPanels];
    UNROLL for (int row = 0; row < Rows; row++)
      UNROLL for (int panel = 0; panel < kPanels; panel++) held[row][panel] = {};

    for (int64_t index = 0; index < blocks; index++) {
      const Block* block[kPanels];
      UNROLL for (int panel = 0; panel < kPanels; panel++) block[panel] = block_at(first + panel, index);
      const auto* inputs = x + index * Rows;
      _Pragma("GCC unroll 1") for (size_t pair = 0; pair < kStepsIn<Block> / 2; pair++) {
        UNROLL for (int panel = 0; panel < kPanels; panel++) {
          UNROLL for (int line = 0; line < kPairBytes / kLineBytes; line++) fetcher.template advance<Rows>();
          if (kPairBytes < kLineBytes && pair % 2) fetcher.template advance<Rows>();
          if (Rows > kFewRows)  // the panel's next block of weights, from the second cache into the first
            __builtin_prefetch((const char*)(block[panel] + 2) + pair * kPairBytes);
        }
        UNROLL for (int odd = 0; odd < 2; odd++) {
          decltype(block[0]->weights(0, 0)) weights[kPanels];
          UNROLL for (int panel = 0; panel < kPanels; panel++) weights[panel] = block[panel]->weights(pair, odd);
          UNROLL for (int row = 0; row < Rows; row++) {
            const auto& input = inputs[row].steps[2 * pair + odd];
            UNROLL for (int panel = 0; panel < kPanels; panel++)
              held[row][panel] = add_step(row, input, weights[panel], held[row][panel]);
          }
        }
      }
    }

    UNROLL for (int row = 0; row < Rows; row++)
      UNROLL for (int panel = 0; panel < kPanels; panel++) sums[row][first + panel] = to_floats(held[row][panel]);
  }
  return fetcher;
}

// 16 terms of 32 columns of weights. It is one of the layouts that product.h multiplies by.
template <class Block>
struct BlockPair {
  using Inputs = typename Block::Inputs;
  static constexpr int kTerms = kWidth;
  static constexpr bool kHasScales = false;
  Block panels[2];

  INLINE Vec term(int panel, size_t index, const Decoded&) const { return panels[panel].term(index); }

  template <int Rows>
  static INLINE Fetcher multiply(Vec (*sums)[2], const Inputs* x, const BlockPair* pairs, int64_t count, const Decoded&,
                                 Fetcher fetcher) {
    const auto block_at = [=](int panel, int64_t index) { return pairs[index].panels + panel; };
    return multiply_panels<Rows, Block>(sums, x, count, block_at, fetcher);
  }
};

// The layout for FP8, whose groups are runs of whole blocks.
template <class Block>
struct ScaledPair : BlockPair<Block> {
  using Base = BlockPair<Block>;
  static constexpr bool kHasScales = true;

  template <int Rows>
  static INLINE void multiply(Vec (*sums)[2], const FloatInputs* x, const ScaledPair* pairs, int64_t count,
                              const Decoded& decoded, Fetcher fetcher) {
    UNROLL for (int row = 0; row < Rows; row++) sums[row][0] = sums[row][1] = broadcast(0);
    const int64_t blocks = decoded.group_terms / kWidth;
    const ColumnNumbers* scales = decoded.scales;
    for (int64_t first = 0; first < count; first += blocks, scales++) {
      Vec own[Rows][2];
      const int64_t length = std::min(blocks, count - first);
      fetcher = Base::template multiply<Rows>(own, x + first * Rows, pairs + first, length, decoded, fetcher);
      for (int row = 0; row < Rows; row++)
        UNROLL for (int panel = 0; panel < 2; panel++)
          sums[row][panel] = multiply_add(own[row][panel], scales->panels[panel], sums[row][panel]);
    }
  }
};

using Float8Pair = ScaledPair<Float8Block>;

// A copy for many tiles to share, which lasts until this thread's next call. Their sums have the same bits with either.
inline const ScaledPair<WideFloat8Block>* widened(const Float8Pair* pairs, int64_t count) {
  static thread_local Scratch memory;
  auto* const wide = memory.take<ScaledPair<WideFloat8Block>>(count);
  for (int64_t index = 0; index < count; index++)
    for (int panel = 0; panel < 2; panel++) wide[index].panels[panel].set(pairs[index].panels[panel]);
  return wide;
}
