// Products with packed weights: a sequence of panels (panel.h), padded with zeros to whole pairs.
#pragma once

#include "panel.h"
#include "pool.h"

// Calls `function` with the weights as their own type. The numbers are those of WEIGHT_TYPES in packing.py.
template <class Function>
void with_stripes(int64_t type, const void* weights, Function function) {
  if (type == 0) return function(static_cast<const BFloat16Stripe*>(weights));
  if (type == 1) return function(static_cast<const Float16Stripe*>(weights));
  return function(static_cast<const Float32Stripe*>(weights));
}

// Multiplies `Rows` rows by one pair of panels.
template <int Rows, class Stripe>
__attribute__((noinline)) void multiply_pair(const float* x, const Stripe* pair, int64_t depth, int64_t ahead,
                                             Vec (*sums)[2]) {
  // Few rows make too few independent sums to keep the multipliers busy, so they take both panels at once.
  constexpr int kPanels = Rows * 3 <= kTileRows ? 2 : 1;
  if (ahead == 0) __builtin_unreachable();
  for (int first = 0; first < 2; first += kPanels) {
    Tile<Rows, kPanels> tile;
    tile.accumulate(x, depth, pair + first * depth, depth, ahead);
    UNROLL for (int row = 0; row < Rows; row++)
      UNROLL for (int panel = 0; panel < kPanels; panel++) sums[row][first + panel] = tile.sums[row][panel];
  }
}

// Calls finish(row, pair, left, right) with the sums of each row for each pair of panels.
template <class Stripe, class Finish>
void multiply(Pool* pool, const float* x, const Stripe* weights, int64_t rows, int64_t depth, int64_t pairs,
              Finish finish) {
  constexpr int64_t kBandRows = 96;  // few enough to stay in cache while all the weights pass by
  const int64_t ahead = rows > 2 ? 2 * depth : 64;
  pool->run(divide_up(rows, kBandRows) * pairs, [&](int64_t task) {
    const int64_t pair = task % pairs, first = task / pairs * kBandRows, end = std::min(rows, first + kBandRows);
    for (int64_t row = first; row < end; row += kTileRows) {
      with_tile_rows(end - row, [&](auto count) {
        Vec sums[count()][2];
        multiply_pair<count()>(x + row * depth, weights + 2 * pair * depth, depth, ahead, sums);
        for (int i = 0; i < count(); i++) finish(row + i, pair, sums[i][0], sums[i][1]);
      });
    }
  });
}

// out = x W' + bias. The bias may be null, and is padded like the weights.
inline void linear(Pool* pool, float* out, const float* x, int64_t rows, const void* weights, int64_t type,
                   int64_t depth, int64_t columns, const float* bias) {
  const auto finish = [&](int64_t row, int64_t pair, Vec left, Vec right) {
    int64_t column = pair * 2 * kWidth;
    for (const Vec& sums : {left, right}) {
      store_up_to(columns - column, out + row * columns + column, bias ? sums + load(bias + column) : sums);
      column += kWidth;
    }
  };
  with_stripes(type, weights, [&](auto* stripes) {
    multiply(pool, x, stripes, rows, depth, divide_up(columns, 2 * kWidth), finish);
  });
}

// out = silu(x G') * (x U'), where each pair is a panel of G and the same panel of U.
inline void gated_linear(Pool* pool, float* out, const float* x, int64_t rows, const void* weights, int64_t type,
                         int64_t depth, int64_t columns) {
  const auto finish = [&](int64_t row, int64_t pair, Vec gate, Vec up) {
    const int64_t column = pair * kWidth;
    const Vec silu = gate / (broadcast(1) + exponential(broadcast(0) - gate));
    store_up_to(columns - column, out + row * columns + column, silu * up);
  };
  with_stripes(type, weights, [&](auto* stripes) {
    multiply(pool, x, stripes, rows, depth, divide_up(columns, kWidth), finish);
  });
}

// Reads embeddings out of packed weights, so that a tied output head needs no second copy.
inline void embed(Pool* pool, float* out, const int64_t* token_ids, int64_t rows, const void* weights, int64_t type,
                  int64_t depth) {
  with_stripes(type, weights, [&](auto* stripes) {
    pool->run(rows, [&](int64_t row) {
      const auto* panel = stripes + token_ids[row] / kWidth * depth;
      for (int64_t step = 0; step < depth; step++) {
        float columns[kWidth];
        store(columns, panel[step].widen());
        out[row * depth + step] = columns[token_ids[row] % kWidth];
      }
    });
  });
}
