// The one inner loop behind every product: weights, attention scores and attention outputs.
//
// A panel is 16 columns of a matrix, stored as one block for every 16 terms of the sum. Every output is summed in the
// terms' order in an accumulator of its own, so its bits don't depend on the tile's shape or its other rows.
#pragma once

#include <type_traits>

#include "vec.h"

// A block says how it is multiplied: in `kSteps` steps, each an `Input` of a row times the weights that `widen`
// gives. Steps go two by two: `widen(pair, odd)` is for step 2 * pair + odd.
struct FloatSteps {
  using Input = float;
  using Sums = Vec;
  static constexpr int kSteps = kWidth;
};

struct Float32Block : FloatSteps {
  float values[kWidth][kWidth];

  INLINE Vec widen(size_t pair, size_t odd) const { return load(values[2 * pair + odd]); }
};

struct Float16Block : FloatSteps {
  uint16_t values[kWidth][kWidth];

  INLINE Vec widen(size_t pair, size_t odd) const {
    Vec result;
    UNROLL for (int i = 0; i < kParts; i++) result.part[i] = widen_halves(values[2 * pair + odd] + i * kLanes);
    return result;
  }
};

// A word holds two terms of a column: a shift or a mask widens either.
struct BFloat16Block : FloatSteps {
  uint32_t pairs[kWidth / 2][kWidth];

  INLINE Vec widen(size_t pair, size_t odd) const {
    Vec result;
    UNROLL for (int i = 0; i < kParts; i++) {
      const Words both = load_register<Words>(pairs[pair] + i * kLanes);
      result.part[i] = (Floats)(odd ? both & 0xffff0000u : both << 16);
    }
    return result;
  }
};

// A step takes two terms at once, as 16-bit integers.
struct Int8Block {
  using Input = int32_t;
  using Sums = IntVec;
  static constexpr int kSteps = kWidth / 2;

  int8_t values[kSteps][kWidth][2];

  INLINE IntVec widen(size_t pair, size_t odd) const {
    IntVec result;
    UNROLL for (int i = 0; i < kParts; i++) result.part[i] = widen_pairs(values[2 * pair + odd][i * kLanes]);
    return result;
  }
};

// An instruction set's file may have a quicker overload, with the same result.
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

constexpr int kFewRows = 2;  // so few that a product only waits for memory

// Asks for memory a little at a time, so that it arrives while the multipliers are busy with something else.
struct Fetcher {
  const char* at;
  int64_t bytes_each_time;
  bool into_first_cache = false;  // only for tiles of few rows

  template <int Rows>
  INLINE void advance() {
    if (Rows <= kFewRows && into_first_cache) __builtin_prefetch(at, 0, 3);
    else __builtin_prefetch(at, 0, 2);
    at += bytes_each_time;
  }
};

enum class Start { kFromZero, kFromSums };

// Multiplies x by two panels. x is [blocks][Rows][Block::kSteps], and block_at(panel, index) finds a block.
// Up to kPairedRows rows leave registers for both panels at once. The fetcher advances twice for each pair of steps.
template <int Rows, class Block, class BlockAt>
__attribute__((noinline)) void multiply_tile(typename Block::Sums (*sums)[2], Start start,
                                             const typename Block::Input* x, int64_t blocks, BlockAt block_at,
                                             Fetcher fetcher) {
  constexpr int kPanels = Rows <= kPairedRows ? 2 : 1;
  for (int first = 0; first < 2; first += kPanels) {
    typename Block::Sums held[Rows][kPanels];
    UNROLL for (int row = 0; row < Rows; row++)
      UNROLL for (int panel = 0; panel < kPanels; panel++)
        held[row][panel] = start == Start::kFromSums ? sums[row][first + panel] : typename Block::Sums{};

    for (int64_t index = 0; index < blocks; index++) {
      const Block* block[kPanels];
      UNROLL for (int panel = 0; panel < kPanels; panel++) block[panel] = block_at(first + panel, index);
      const auto* inputs = x + index * Rows * Block::kSteps;
      _Pragma("GCC unroll 1") for (size_t pair = 0; pair < Block::kSteps / 2; pair++) {
        UNROLL for (int panel = 0; panel < kPanels; panel++) {
          fetcher.advance<Rows>();
          if (Rows > kFewRows)  // the panel's next block of weights, from the second cache into the first
            __builtin_prefetch((const char*)(block[panel] + 2) + 2 * pair * sizeof(Block) / Block::kSteps);
        }
        UNROLL for (int odd = 0; odd < 2; odd++) {
          typename Block::Sums weights[kPanels];
          UNROLL for (int panel = 0; panel < kPanels; panel++) weights[panel] = block[panel]->widen(pair, odd);
          UNROLL for (int row = 0; row < Rows; row++) {
            const auto& input = inputs[row * Block::kSteps + 2 * pair + odd];
            UNROLL for (int panel = 0; panel < kPanels; panel++)
              held[row][panel] = add_step(row, input, weights[panel], held[row][panel]);
          }
        }
      }
    }

    UNROLL for (int row = 0; row < Rows; row++)
      UNROLL for (int panel = 0; panel < kPanels; panel++) sums[row][first + panel] = held[row][panel];
  }
}

// The same, for 1 to kTileRows rows.
template <class Block, int Rows = kTileRows, class... Arguments>
INLINE void multiply_rows(int64_t rows, Arguments... arguments) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return multiply_rows<Block, Rows - 1>(rows, arguments...);
  }
  multiply_tile<Rows, Block>(arguments...);
}

// Rows, shared out evenly among as few tiles as will hold them: a tile of few rows spends its time on widening.
struct Tiling {
  int rows, tiles = divide_up(rows, kTileRows), least = rows / std::max(tiles, 1), longer = rows - least * tiles;

  int first_row(int tile) const { return tile * least + std::min(tile, longer); }
  int rows_in(int tile) const { return least + (tile < longer); }
  int tile_of(int row) const { return std::max(row / (least + 1), (row - longer) / least); }
};
