// Causal attention over the paged cache, for any mix of prompt chunks and single tokens.
//
// A query's scores are all computed before its softmax, and are summed in the order of their absolute positions.
// Keys that only its neighbours in the tile may see weigh exactly 0. So its bits depend on its own sequence alone.
#pragma once

#include <cmath>
#include <vector>

#include "kv_cache.h"
#include "panel.h"
#include "pool.h"

// Turns the scores in [first, end) into unnormalised weights and the rest into zeros. Returns the weights' sum.
inline float exponentiate(float* scores, int64_t first, int64_t end, int64_t padded_size) {
  std::fill(scores, scores + first, -INFINITY);
  std::fill(scores + end, scores + padded_size, -INFINITY);
  Vec largest = broadcast(-INFINITY);
  for (int64_t i = 0; i < padded_size; i += kWidth) largest = larger(largest, load(scores + i));
  const Vec peak = broadcast(largest_of(largest));
  Vec total = broadcast(0);
  for (int64_t i = 0; i < padded_size; i += kWidth) {
    const Vec weights = exponential(load(scores + i) - peak);
    store(scores + i, weights);
    total = total + weights;
  }
  return sum_of(total);
}

// x becomes limit * tanh(x / limit).
inline void cap(float* scores, int64_t padded_size, float limit) {
  for (int64_t i = 0; i < padded_size; i += kWidth) {
    const Vec growth = exponential(load(scores + i) * broadcast(2 / limit));
    store(scores + i, broadcast(limit) - broadcast(2 * limit) / (growth + broadcast(1)));
  }
}

// Queries of one sequence that share a KV head. They are numbered token by token, and head by head within a token.
struct QueryRun {
  const int64_t* block_table;
  int64_t first, count;
  bool reads_first;  // no earlier run has brought this sequence's pages into the processor's cache
};

struct Attention {
  float* out;
  const float* qkv;
  const int64_t* positions;
  KvCache cache;
  int64_t heads, block_size, window;
  float softcap;

  int64_t group() const { return heads / cache.heads; }
  int64_t first_visible(int64_t position) const { return window ? std::max<int64_t>(0, position + 1 - window) : 0; }

  template <int Rows>
  void attend(const QueryRun& run, int64_t kv_head) const {
    const int64_t size = cache.head_size;
    const auto token = [&](int row) { return (run.first + row) / group(); };
    const auto head = [&](int row) { return kv_head * group() + (run.first + row) % group(); };
    const int64_t first_key = first_visible(positions[token(0)]) / kWidth * kWidth;
    const int64_t keys = positions[token(Rows - 1)] + 1 - first_key;
    const int64_t page_count = divide_up(keys, kWidth), stride = page_count * kWidth;

    thread_local std::vector<float> scratch;
    if (scratch.size() < size_t(Rows * (size + stride))) scratch.resize(Rows * (size + stride));
    float* queries = scratch.data();
    float* scores = queries + Rows * size;
    const Float16Stripe* const* pages = find_pages(run, kv_head, first_key, page_count);

    const float scale = 1 / std::sqrt(float(size));
    for (int row = 0; row < Rows; row++) {
      const float* query = qkv + (token(row) * (heads + 2 * cache.heads) + head(row)) * size;
      for (int64_t i = 0; i < size; i++) queries[row * size + i] = query[i] * scale;
    }

    for (int64_t page = 0; page < page_count; page++) {
      if (run.reads_first && page + 1 < page_count) prefetch(pages[page + 1]);
      Tile<Rows> tile;
      tile.accumulate(queries, size, pages[page], size);
      UNROLL for (int row = 0; row < Rows; row++) store(scores + row * stride + page * kWidth, tile.sums[row][0]);
    }

    if (softcap) cap(scores, Rows * stride, softcap);

    float totals[Rows];
    for (int row = 0; row < Rows; row++) {
      const int64_t position = positions[token(row)];
      totals[row] =
          exponentiate(scores + row * stride, first_visible(position) - first_key, position + 1 - first_key, stride);
    }

    for (int64_t column = 0; column < size; column += kWidth) {
      Tile<Rows> tile;
      for (int64_t page = 0; page < page_count; page++) {
        const int64_t written = std::min<int64_t>(kWidth, keys - page * kWidth);  // later slots may hold anything
        tile.accumulate(scores + page * kWidth, stride, pages[page] + cache.padded_head_size() + column, written);
      }
      UNROLL for (int row = 0; row < Rows; row++)
        store_up_to(size - column, out + (token(row) * heads + head(row)) * size + column,
                    tile.sums[row][0] / broadcast(totals[row]));
    }
  }

  const Float16Stripe* const* find_pages(const QueryRun& run, int64_t kv_head, int64_t first_key, int64_t count) const {
    thread_local std::vector<const Float16Stripe*> pages;
    pages.resize(count);
    int64_t key = first_key;
    for (const Float16Stripe*& page : pages) {
      page = cache.page(run.block_table[key / block_size] * block_size + key % block_size, kv_head);
      key += kWidth;
    }
    return pages.data();
  }

  INLINE void prefetch(const Float16Stripe* page) const {
    for (int64_t i = 0; i < cache.page_stripes(); i += 64 / sizeof *page) __builtin_prefetch(page + i, 0, 2);
  }
};

// `block_size` is a multiple of 16. A `window` or `softcap` of 0 means none.
inline void attend(Pool* pool, float* out, const float* qkv, const int64_t* positions, const int64_t* row_starts,
                   int64_t sequences, const int64_t* block_tables, int64_t table_size, int64_t block_size,
                   Float16Stripe* stripes, int64_t heads, int64_t kv_heads, int64_t head_size, int64_t window,
                   float softcap) {
  const Attention attention{out, qkv, positions, {stripes, kv_heads, head_size}, heads, block_size, window, softcap};
  std::vector<QueryRun> runs;
  for (int64_t i = 0; i < sequences; i++) {
    const int64_t start = row_starts[i] * attention.group(), end = row_starts[i + 1] * attention.group();
    for (int64_t first = start; first < end; first += kTileRows)
      runs.push_back({block_tables + i * table_size, first, end - first, first == start});
  }
  pool->run(kv_heads * runs.size(), [&](int64_t task) {
    const QueryRun& run = runs[task % runs.size()];
    with_tile_rows(run.count, [&](auto rows) { attention.attend<rows()>(run, task / runs.size()); });
  });
}
