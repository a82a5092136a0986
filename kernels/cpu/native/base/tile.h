// Tiles: the few rows whose sums fit into registers, and which an inner loop therefore multiplies together.
#pragma once

#include <type_traits>

#include "vec.h"

constexpr int kFewRows = 2;  // so few that a product only waits for memory
constexpr int kLineBytes = 64;

// Rows, shared out evenly among as few tiles as will hold them: a tile of few rows spends its time on widening.
struct Tiling {
  int rows;
  int tiles = divide_up(rows, kTileRows);
  int least = rows / std::max(tiles, 1);  // rows in a tile
  int longer = rows - least * tiles;  // so many tiles, the first ones, have one more

  int first_row(int tile) const { return tile * least + std::min(tile, longer); }
  int rows_in(int tile) const { return least + (tile < longer); }
  // The first term is right within the longer tiles, and the second after them. The wrong one is never larger.
  int tile_of(int row) const { return std::max(row / (least + 1), (row - longer) / least); }
};

// Calls `function` with a tile's number of rows as a constant.
template <int Rows = kTileRows, class Function>
INLINE void with_rows(int64_t rows, Function function) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return with_rows<Rows - 1>(rows, function);
  }
  function(std::integral_constant<int, Rows>());
}

// Asks for memory a little at a time, so that it arrives while the multipliers are busy with something else.
// An inner loop advances it once for each cache line of weights that it reads.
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

  // The same for several lines at once. When many tiles share the fetching, that takes a single instruction.
  INLINE void advance_by(int lines) {
    const char* const end = at + lines * bytes_each_time;
    for (; at < end; at += kLineBytes) __builtin_prefetch(at, 0, 2);
    at = end;
  }
};
