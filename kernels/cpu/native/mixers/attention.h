// Attention over the paged cache, for any mix of prompt chunks and single tokens.
//
// Keys are taken in spans of fixed absolute positions. Each span gets a softmax of its own, and those are merged in
// order, so it doesn't matter which thread computed one. Keys that only a query's neighbours may see weigh exactly 0
// and change nothing. So its bits depend on its own sequence alone.
#pragma once

#include <cmath>
#include <vector>

#include "../base/pool.h"
#include "../products/panel.h"
#include "../rows/activation.h"
#include "kv_cache.h"

constexpr int64_t kSpanPages = 16, kSpanKeys = kSpanPages * kWidth;  // a tile's scores for a span fit into L1
constexpr int64_t kMostRunQueries = divide_up(48, kTileRows) * kTileRows;  // that share one reading of the KV
constexpr int64_t kTasksForBalance = 8;  // a run is split unless there is so many times its work for each other thread
constexpr float kNoScore = -1e30f;  // finite, so that a span that is all hidden gives no NaN

// For each of some queries, the softmax over some of its keys. It has yet to be divided by the total weight.
class Softmaxes {
 public:
  static int64_t vecs_for(int64_t queries, int64_t blocks) { return queries * (blocks + 2); }

  Softmaxes(Vec* memory, int64_t blocks) : memory_(memory), blocks_(blocks) {}

  Softmaxes from(int64_t query) const { return {memory_ + vecs_for(query, blocks_), blocks_}; }
  Vec& peak(int64_t query) const { return *from(query).memory_; }  // the same in all lanes
  Vec& total(int64_t query) const { return from(query).memory_[1]; }  // in parts, one for each lane
  Vec* sums(int64_t query) const { return from(query).memory_ + 2; }  // of the weighted values

  void clear(int64_t queries) const {
    std::fill_n(memory_, vecs_for(queries, blocks_), broadcast(0));
    for (int64_t query = 0; query < queries; query++) peak(query) = broadcast(kNoScore);
  }

  void merge(const Softmaxes& later, int64_t queries) const {
    for (int64_t query = 0; query < queries; query++) {
      const Vec highest = larger(peak(query), later.peak(query));
      const Vec own = exponential(peak(query) - highest), other = exponential(later.peak(query) - highest);
      peak(query) = highest;
      total(query) = multiply_add(total(query), own, later.total(query) * other);
      for (int64_t i = 0; i < blocks_; i++)
        sums(query)[i] = multiply_add(sums(query)[i], own, later.sums(query)[i] * other);
    }
  }

 private:
  Vec* memory_;
  int64_t blocks_;
};

// Queries of one sequence that share a KV head, and the spans of their keys that one task takes.
// The queries are numbered token by token, and head by head within a token.
struct QueryRun {
  const int64_t* block_table;
  int kv_head, first, count;
  int first_span, end_span, end_key;
  int64_t part = -1;  // if it has only one of its spans, where the result is kept

  int spans() const { return end_span - first_span; }
};

// Asks for a span's pages from start to end, a cache line at a time. After the last, it repeats that.
struct PageFetcher {
  const KvBlock *const *page, *const *last;
  size_t page_bytes, offset = 0;

  template <int Rows>
  INLINE void advance() {
    __builtin_prefetch((const char*)*page + offset, 0, 2);
    if (__builtin_expect((offset += kLineBytes) < page_bytes, 1)) return;
    offset = 0;
    page += page < last;
    __builtin_prefetch(*std::min(page + 2, last), 0, 2);  // so that its address is translated by then
  }
};

// The blocks of two panels in a list of pages.
template <bool PagesArePanels>  // as for keys. For values, each page has one block of every panel
struct PagedPanels {
  const KvBlock* const* pages;
  int64_t offset;

  INLINE const KvBlock* operator()(int panel, int64_t index) const {
    return (PagesArePanels ? pages[panel] + index : pages[index] + panel) + offset;
  }
};

class RunAttention {
 public:
  RunAttention(const KvCache& cache, const Attention& layer, const Batch& batch, const QueryRun& run)
      : cache_(cache), layer_(layer), batch_(batch), run_(run), tiling_{run.count} {}

  // The softmaxes over the run's spans. `next` is the run that this thread is likely to take next.
  void attend(const Softmaxes& result, const float* qkv, const QueryRun& next) {
    static thread_local Scratch query_memory, span_memory, value_memory;
    queries_ = query_memory.take<Inputs>(run_.count * key_blocks_);
    const Softmaxes of_span(span_memory.take<Vec>(Softmaxes::vecs_for(kTileRows, value_blocks_)), value_blocks_);
    KvBlock* const spare = value_memory.take<KvBlock>(kSpanPages * value_blocks_);
    read_queries(qkv);
    result.clear(run_.count);
    find_pages(later_pages_, run_, run_.first_span);
    for (int span = run_.first_span; span < run_.end_span; span++) {
      std::copy_n(later_pages_, kSpanPages + 1, pages_);
      if (span + 1 < run_.end_span) find_pages(later_pages_, run_, span + 1);
      else find_pages(later_pages_, next, next.first_span);
      find_values(span, spare);
      PageFetcher fetcher{later_pages_, later_pages_ + kSpanPages - 1, cache_.page_blocks * sizeof(KvBlock)};
      for (int tile = 0; tile < tiling_.tiles; tile++)
        if (attend_span(of_span, tile, span * kSpanKeys, fetcher))
          result.from(tiling_.first_row(tile)).merge(of_span, tiling_.rows_in(tile));
    }
  }

  void write_outputs(float* out, const float* qkv, const Softmaxes& result) const {
    const int64_t size = layer_.value_size();
    for (int query = 0; query < run_.count; query++) {
      float* const at = out + (token(query) * layer_.heads + head(query)) * size;
      const float* const sums = reinterpret_cast<const float*>(result.sums(query)) + cache_.surplus_values;
      const float* const gates = qkv + token(query) * layer_.qkv_width + head(query) * size;
      const Vec scale = final_scale(result, query);
      for (int64_t i = 0; i < size; i += kWidth) {
        const Vec output = load_up_to(size - i, sums + i) * scale;
        store_up_to(size - i, at + i, layer_.gates_width ? output * sigmoid(load_up_to(size - i, gates + i)) : output);
      }
    }
  }

 private:
  using Inputs = KvBlock::Inputs;

  int64_t token(int query) const { return (run_.first + query) / group_; }
  int64_t head(int query) const { return run_.kv_head * group_ + (run_.first + query) % group_; }

  // One over the total weight, of which a sink takes its share.
  Vec final_scale(const Softmaxes& result, int query) const {
    const float total = sum_of(result.total(query));
    if (!layer_.sinks) return broadcast(1 / total);
    const Vec sink = broadcast(layer_.sinks[head(query)]), highest = larger(result.peak(query), sink);
    const Vec own = exponential(result.peak(query) - highest);
    return own / multiply_add(broadcast(total), own, exponential(sink - highest));
  }

  void read_queries(const float* qkv) {
    const int64_t size = layer_.head_size;
    const Vec scale = broadcast(layer_.scale);
    for (int tile = 0; tile < tiling_.tiles; tile++) {
      const int first = tiling_.first_row(tile), rows = tiling_.rows_in(tile);
      for (int row = 0; row < rows; row++) {
        first_keys_[first + row] = layer_.first_visible(batch_.positions[token(first + row)]);
        last_keys_[first + row] = layer_.last_visible(batch_, token(first + row));
        const float* at = qkv + layer_.offset_of(token(first + row), head(first + row));
        for (int64_t block = 0, i = 0; block < key_blocks_; block++, i += kWidth)
          queries_[first * key_blocks_ + block * rows + row].set(load_up_to(size - i, at + i) * scale);
      }
    }
  }

  // Past the end, the last page stands in.
  void find_pages(const KvBlock** pages, const QueryRun& run, int span) const {
    const uint32_t block_size = batch_.block_size;
    for (int i = 0; i <= kSpanPages; i++) {
      const uint32_t key = std::min<int>(span * kSpanKeys + i * kWidth, run.end_key - 1);
      pages[i] = cache_.page(run.block_table[key / block_size], key % block_size, run.kv_head);
    }
  }

  int64_t first_page_for(int query, int64_t first_key) const {
    return std::max<int64_t>(0, first_keys_[query] - first_key) / kWidth;
  }

  // For the span's pages that any of the queries sees. All of their slots before the run's end have been written.
  void find_values(int span, KvBlock* spare) {
    const int64_t first_key = span * kSpanKeys, keys = std::min(run_.end_key - first_key, kSpanKeys);
    for (int64_t i = first_page_for(0, first_key); i * kWidth < keys; i++)
      values_[i] = cache_.values(pages_[i], keys - i * kWidth, spare + i * value_blocks_);
  }

  // Returns false if the tile sees none of the span's keys.
  bool attend_span(const Softmaxes& result, int tile, int64_t first_key, PageFetcher& fetcher) const {
    const int64_t first = tiling_.first_row(tile), rows = tiling_.rows_in(tile);
    const int64_t first_page = first_page_for(first, first_key);
    const int64_t end_page = divide_up(last_keys_[first + rows - 1] + 1 - first_key, kWidth);
    const int64_t pages = std::min(kSpanPages, end_page) - first_page;
    if (pages <= 0) return false;
    const KvBlock* const* page = pages_ + first_page;

    Vec sums[kTileRows][2], scores[(kSpanPages + 1) * kTileRows];  // [pages][rows]
    for (int64_t i = 0; i < pages; i += 2) {
      multiply(sums, rows, queries_ + first * key_blocks_, key_blocks_, PagedPanels<true>{page + i, 0}, fetcher);
      for (int64_t row = 0; row < rows; row++)
        for (int panel : {0, 1}) scores[(i + panel) * rows + row] = sums[row][panel];
    }
    if (layer_.softcap) cap(scores, pages * rows);

    Inputs weights[kSpanPages * kTileRows];
    for (int64_t row = 0; row < rows; row++) {
      hide(scores + row, rows, pages, first_key + first_page * kWidth, first + row);
      exponentiate(weights + row, scores + row, rows, pages, result.peak(row), result.total(row));
    }
    for (int64_t block = 0; block < value_blocks_; block += 2) {
      multiply(sums, rows, weights, pages, PagedPanels<false>{values_ + first_page, block}, fetcher);
      for (int64_t row = 0; row < rows; row++) std::copy_n(sums[row], 2, result.sums(row) + block);
    }
    return true;
  }

  template <class BlockAt>
  static INLINE void multiply(Vec (*sums)[2], int64_t rows, const Inputs* x, int64_t blocks, BlockAt block_at,
                              PageFetcher& fetcher) {
    with_rows(rows, [&](auto count) { fetcher = multiply_panels<count, KvBlock>(sums, x, blocks, block_at, fetcher); });
  }

  // x becomes softcap * tanh(x / softcap).
  void cap(Vec* scores, int64_t count) const {
    const float limit = layer_.softcap;
    for (int64_t i = 0; i < count; i++) {
      const Vec growth = exponential(scores[i] * broadcast(2 / limit));
      scores[i] = broadcast(limit) - broadcast(2 * limit) / (growth + broadcast(1));
    }
  }

  // Scores become -infinity for the keys that the query doesn't see.
  INLINE void hide(Vec* scores, int64_t stride, int64_t pages, int64_t first_key, int query) const {
    static constexpr float kOffsets[kWidth] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const Vec offsets = load(kOffsets), hidden = broadcast(-INFINITY);
    const int64_t first = first_keys_[query] - first_key, last = last_keys_[query] - first_key;
    for (int64_t i = 0; i < pages && i * kWidth < first; i++)
      scores[i * stride] = where_at_least(offsets, broadcast(first - i * kWidth), scores[i * stride], hidden);
    for (int64_t i = std::max<int64_t>(0, last + 1) / kWidth; i < pages; i++)
      scores[i * stride] = where_at_least(broadcast(last - i * kWidth), offsets, scores[i * stride], hidden);
  }

  // Turns a query's scores into weights, of which the largest is 1.
  static INLINE void exponentiate(Inputs* weights, const Vec* scores, int64_t stride, int64_t pages, Vec& peak,
                                  Vec& total) {
    Vec largest = broadcast(kNoScore), sum = broadcast(0);
    for (int64_t i = 0; i < pages; i++) largest = larger(largest, scores[i * stride]);
    largest = broadcast(largest_of(largest));
    for (int64_t i = 0; i < pages; i++) {
      const Vec weight = exponential(scores[i * stride] - largest);
      weights[i * stride].set(weight);
      sum = sum + weight;
    }
    peak = largest;
    total = sum;
  }

  const KvCache cache_;
  const Attention& layer_;
  const Batch& batch_;
  const QueryRun run_;
  const Tiling tiling_;
  const int group_ = layer_.group();
  const int64_t key_blocks_ = cache_.key_blocks, value_blocks_ = cache_.value_blocks;
  Inputs* queries_;
  const KvBlock *pages_[kSpanPages + 1], *later_pages_[kSpanPages + 1], *values_[kSpanPages];
  int64_t first_keys_[kMostRunQueries], last_keys_[kMostRunQueries];  // that each query sees. Neither ever falls
};

// Cuts each sequence's queries into runs, short enough to give every thread several, but no shorter than a token's.
inline std::vector<QueryRun> find_runs(const Attention& layer, const Batch& batch, int64_t threads) {
  const int64_t group = layer.group(), tiles_each = batch.rows * layer.heads / (4 * threads * kTileRows);
  const int64_t run_size = std::min(std::max(tiles_each, divide_up(group, kTileRows)) * kTileRows, kMostRunQueries);
  std::vector<QueryRun> runs;
  for (int kv_head = 0; kv_head < layer.kv_heads; kv_head++)
    for (int64_t i = 0; i < batch.sequences; i++) {
      const int64_t end = batch.row_starts[i + 1] * group;
      for (int64_t first = batch.row_starts[i] * group; first < end; first += run_size) {
        const int count = std::min(run_size, end - first);
        const int end_key = layer.last_visible(batch, (first + count - 1) / group) + 1;
        const int first_span = layer.first_visible(batch.positions[first / group]) / kSpanKeys;
        runs.push_back({batch.block_tables + i * batch.table_size, kv_head, int(first), count, first_span,
                        int(divide_up(end_key, kSpanKeys)), end_key});
      }
    }
  return runs;
}

// A run that would hold up the other threads, as a lone stream's do, becomes one task for each of its spans.
struct AttentionTasks {
  std::vector<QueryRun> tasks, split;  // a split run's `part` is that of its first span
  int64_t part_queries = 0;

  AttentionTasks(const std::vector<QueryRun>& runs, int64_t group, int64_t threads) {
    const auto work_of = [](const QueryRun& run) { return divide_up(run.count, kTileRows) * run.spans(); };
    int64_t all_work = 0;
    for (const QueryRun& run : runs) all_work += work_of(run);
    for (QueryRun run : runs) {
      const bool is_large = kTasksForBalance * (threads - 1) * work_of(run) > all_work;
      if (!is_large || run.spans() == 1 || run.count > std::max<int64_t>(kTileRows, group)) {
        tasks.push_back(run);
        continue;
      }
      run.part = part_queries;
      split.push_back(run);
      for (int span = run.first_span; span < split.back().end_span; span++, part_queries += run.count) {
        run.first_span = span, run.end_span = span + 1, run.part = part_queries;
        tasks.push_back(run);
      }
    }
  }
};

inline void attend(Pool* pool, float* out, const float* qkv, const LayerCache* memory, const Attention* layer,
                   const Batch* batch) {
  const KvCache cache{*memory, *layer};
  const AttentionTasks plan(find_runs(*layer, *batch, pool->threads()), layer->group(), pool->threads());
  static thread_local Scratch part_memory, result_memory;
  const auto softmaxes_in = [&](Scratch& scratch, int64_t queries) {
    return Softmaxes(scratch.take<Vec>(Softmaxes::vecs_for(queries, cache.value_blocks)), cache.value_blocks);
  };
  const Softmaxes parts = softmaxes_in(part_memory, plan.part_queries);

  pool->run_watched(plan.tasks.size(), [&](size_t task) {
    const QueryRun& run = plan.tasks[task];
    const Softmaxes result = run.part < 0 ? softmaxes_in(result_memory, run.count) : parts.from(run.part);
    RunAttention attention(cache, *layer, *batch, run);
    attention.attend(result, qkv, plan.tasks[std::min(task + 1, plan.tasks.size() - 1)]);
    if (run.part < 0) attention.write_outputs(out, qkv, result);
  });
  if (plan.split.empty()) return;
  pool->run(plan.split.size(), [&](size_t task) {
    const QueryRun& run = plan.split[task];
    const Softmaxes result = parts.from(run.part);
    for (int span = 1; span < run.spans(); span++) result.merge(result.from(span * run.count), run.count);
    RunAttention(cache, *layer, *batch, run).write_outputs(out, qkv, result);
  });
}
