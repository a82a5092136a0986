// Causal attention over the paged cache, for any mix of prompt chunks and single tokens.
//
// Keys are taken in spans of fixed absolute positions, in order, and a running softmax merges the spans. Keys that only
// a query's neighbours may see weigh exactly 0 and change nothing. So its bits depend on its own sequence alone.
#pragma once

#include <cmath>
#include <vector>

#include "kv_cache.h"
#include "panel.h"
#include "pool.h"

constexpr int64_t kSpanPages = 16, kSpanKeys = kSpanPages * kWidth;  // a tile's scores for them fit the first cache
constexpr int64_t kMostRunQueries = divide_up(48, kTileRows) * kTileRows;  // they all use a span while it is in cache

// Queries of one sequence that share a KV head. They are numbered token by token, and head by head within a token.
struct QueryRun {
  const int64_t* block_table;
  int first, count;
};

// Block `index` of two panels, in a list of pages.
struct BlockInPages {
  const Float16Block* const* pages;
  int64_t offset;
  bool pages_are_panels;  // as for keys. For values, each page has one block of every panel

  INLINE const Float16Block* operator()(int panel, int64_t index) const {
    return pages_are_panels ? pages[panel] + offset + index : pages[index] + offset + panel;
  }
};

class RunAttention {
 public:
  RunAttention(const KvCache& cache, const Attention& layer, const Batch& batch, const QueryRun& run, int64_t kv_head)
      : cache_(cache), layer_(layer), batch_(batch), run_(run), kv_head_(kv_head), tiling_{run.count} {
    static thread_local Scratch memory;
    queries_ = memory.take<Vec>(2 * run.count * cache.head_blocks);
    outputs_ = queries_ + run.count * cache.head_blocks;
    for (int64_t i = 0; i < run.count; i++) {
      positions_[i] = batch.positions[token(i)];
      peaks_[i] = -1e30f;  // finite, so that a span that is all hidden gives no NaN
      totals_[i] = broadcast(0);
    }
    std::fill_n(outputs_, run.count * cache.head_blocks, broadcast(0));
  }

  void attend(float* out, const float* qkv) {
    read_queries(qkv);
    const int64_t first = layer_.first_visible(positions_[0]), end = positions_[run_.count - 1] + 1;
    for (int64_t span = first / kSpanKeys * kSpanKeys; span < end; span += kSpanKeys) {
      find_pages(span, end);
      for (int64_t tile = 0; tile < tiling_.tiles; tile++) add_span(tile, span);
    }
    write_outputs(out);
  }

 private:
  using Sums = Vec (*)[2];

  int64_t token(int query) const { return (run_.first + query) / group_; }
  int64_t head(int query) const { return kv_head_ * group_ + (run_.first + query) % group_; }

  // Calls function(query, block, its query's place, its output's place), in the layouts of `multiply_tile`.
  template <class Function>
  INLINE void for_each_block(Function function) {
    for (int64_t tile = 0; tile < tiling_.tiles; tile++) {
      const int64_t first = tiling_.first_row(tile), rows = tiling_.rows_in(tile), start = first * cache_.head_blocks;
      for (int64_t row = 0; row < rows; row++) {
        const auto of_block = function(first + row);
        for (int64_t block = 0; block < cache_.head_blocks; block++)
          of_block(block * kWidth, queries_[start + block * rows + row],
                   outputs_[start + (block / 2 * rows + row) * 2 + block % 2]);
      }
    }
  }

  void read_queries(const float* qkv) {
    const int64_t size = layer_.head_size;
    const Vec scale = broadcast(1 / std::sqrt(float(size)));
    for_each_block([&](int64_t query) {
      const float* at = qkv + token(query) * layer_.qkv_size() + head(query) * size;
      return [=](int64_t i, Vec& place, Vec&) { place = load_up_to(size - i, at + i) * scale; };
    });
  }

  void write_outputs(float* out) {
    const int64_t size = layer_.head_size;
    for_each_block([&](int64_t query) {
      float* at = out + (token(query) * layer_.heads + head(query)) * size;
      const Vec scale = broadcast(1 / sum_of(totals_[query]));
      return [=](int64_t i, Vec&, Vec& sums) { store_up_to(size - i, at + i, sums * scale); };
    });
  }

  // Past the end, the last page stands in.
  void find_pages(int64_t span, int64_t end) {
    const uint32_t block_size = batch_.block_size;
    for (int64_t i = 0; i < kSpanPages + 2; i++) {
      const uint32_t key = std::min(span + i * kWidth, end - 1);
      pages_[i] = cache_.page(run_.block_table[key / block_size] * block_size + key % block_size, kv_head_);
    }
  }

  void add_span(int64_t tile, int64_t span) {
    const int64_t first = tiling_.first_row(tile), rows = tiling_.rows_in(tile), blocks = cache_.head_blocks;
    const int64_t first_page = std::max<int64_t>(0, layer_.first_visible(positions_[first]) - span) / kWidth;
    const int64_t pages = std::min(kSpanPages, divide_up(positions_[first + rows - 1] + 1 - span, kWidth)) - first_page;
    if (pages <= 0) return;
    const Float16Block* const* page = pages_ + first_page;
    const Fetcher idle{reinterpret_cast<const char*>(queries_), 0};

    Vec scores[(kSpanPages + 1) * kTileRows];  // [pages][rows]
    for (int64_t i = 0; i < pages; i += 2) {
      if (tile == 0 && first_page + i + 3 < kSpanPages + 2) prefetch(page[i + 2]), prefetch(page[i + 3]);
      Vec sums[kTileRows][2];
      multiply_rows<Float16Block>(rows, Sums(sums), Start::kFromZero, floats(queries_ + first * blocks), blocks,
                                  BlockInPages{page + i, 0, true}, idle);
      for (int64_t row = 0; row < rows; row++)
        for (int panel : {0, 1}) scores[(i + panel) * rows + row] = sums[row][panel];
    }
    if (layer_.softcap) cap(scores, pages * rows);

    const Sums outputs = reinterpret_cast<Sums>(outputs_ + first * blocks);
    for (int64_t row = 0; row < rows; row++) {
      hide(scores + row, rows, pages, span + first_page * kWidth, positions_[first + row]);
      const Vec fading = exponentiate(scores + row, rows, pages, first + row);
      for (int64_t pair = 0; pair < blocks / 2; pair++)
        for (Vec& sums : outputs[pair * rows + row]) sums = sums * fading;
    }
    for (int64_t pair = 0; pair < blocks / 2; pair++)
      multiply_rows<Float16Block>(rows, outputs + pair * rows, Start::kFromSums, floats(scores), pages,
                                  BlockInPages{page, blocks + 2 * pair, false}, idle);
  }

  // x becomes softcap * tanh(x / softcap).
  void cap(Vec* scores, int64_t count) const {
    const float limit = layer_.softcap;
    for (int64_t i = 0; i < count; i++) {
      const Vec growth = exponential(scores[i] * broadcast(2 / limit));
      scores[i] = broadcast(limit) - broadcast(2 * limit) / (growth + broadcast(1));
    }
  }

  // Scores become -infinity for the keys that a query at `position` doesn't see.
  INLINE void hide(Vec* scores, int64_t stride, int64_t pages, int64_t first_key, int64_t position) const {
    static constexpr float kOffsets[kWidth] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const Vec offsets = load(kOffsets), hidden = broadcast(-INFINITY);
    const int64_t first = layer_.first_visible(position) - first_key, last = position - first_key;
    for (int64_t i = 0; i < pages && i * kWidth < first; i++)
      scores[i * stride] = where_at_least(offsets, broadcast(first - i * kWidth), scores[i * stride], hidden);
    for (int64_t i = std::max<int64_t>(0, last + 1) / kWidth; i < pages; i++)
      scores[i * stride] = where_at_least(broadcast(last - i * kWidth), offsets, scores[i * stride], hidden);
  }

  // Turns a query's scores into weights. Returns the factor that puts its earlier sums on the same scale.
  INLINE Vec exponentiate(Vec* scores, int64_t stride, int64_t pages, int64_t query) {
    Vec largest = broadcast(peaks_[query]);
    for (int64_t i = 0; i < pages; i++) largest = larger(largest, scores[i * stride]);
    const float peak = largest_of(largest);
    const Vec fading = exponential(broadcast(peaks_[query] - peak));
    Vec total = totals_[query] * fading;
    for (int64_t i = 0; i < pages; i++) {
      scores[i * stride] = exponential(scores[i * stride] - broadcast(peak));
      total = total + scores[i * stride];
    }
    peaks_[query] = peak;
    totals_[query] = total;
    return fading;
  }

  INLINE void prefetch(const Float16Block* page) const {
    const size_t bytes = 2 * cache_.head_blocks * sizeof *page;
    for (size_t i = 0; i < bytes; i += 64) __builtin_prefetch((const char*)page + i, 0, 2);
  }

  static const float* floats(const Vec* vecs) { return reinterpret_cast<const float*>(vecs); }

  const KvCache cache_;
  const Attention& layer_;
  const Batch& batch_;
  const QueryRun run_;
  const int64_t kv_head_;
  const Tiling tiling_;
  const int group_ = layer_.group();
  Vec *queries_, *outputs_;
  const Float16Block* pages_[kSpanPages + 2];
  int64_t positions_[kMostRunQueries];
  float peaks_[kMostRunQueries];
  Vec totals_[kMostRunQueries];
};

inline void attend(Pool* pool, float* out, const float* qkv, Float16Block* blocks, const Attention* layer,
                   const Batch* batch) {
  const KvCache cache{blocks, layer->kv_heads, layer->head_size};
  const int64_t tiles_each = batch->rows * layer->heads / (4 * pool->threads() * kTileRows);
  const int64_t run_size = std::clamp<int64_t>(tiles_each, 1, kMostRunQueries / kTileRows) * kTileRows;
  std::vector<QueryRun> runs;
  for (int64_t i = 0; i < batch->sequences; i++) {
    const int64_t end = batch->row_starts[i + 1] * layer->group();
    for (int64_t first = batch->row_starts[i] * layer->group(); first < end; first += run_size)
      runs.push_back({batch->block_tables + i * batch->table_size, int(first), int(std::min(run_size, end - first))});
  }
  pool->run(layer->kv_heads * runs.size(), [&](int64_t task) {
    RunAttention(cache, *layer, *batch, runs[task % runs.size()], task / runs.size()).attend(out, qkv);
  });
}
