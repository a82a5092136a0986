// Attention in both directions within each of some packed inputs, without a cache.
//
// A vector's lanes are 16 queries, and keys and values are multiplied into them one number at a time. So neither is
// padded or transposed, a softmax never crosses lanes, and a query's bits can't depend on which others are beside it.
#pragma once

#include <cmath>

#include "../base/pool.h"
#include "../base/tile.h"

// As in kernels/encoder_layers.py.
struct FullAttention {
  int64_t heads, head_size, reach;
  const float* distance_bias;  // it may be null
  float scale;

  int64_t width() const { return heads * head_size; }
};

INLINE float* numbers_of(Vec* vectors) { return reinterpret_cast<float*>(vectors); }

// Transposes 16 by 16 numbers. Each pass interleaves four parts, for which compilers know the shuffles, and so turns
// the bits of an index by two places.
inline void transpose(float* __restrict to, const float* __restrict from) {
  constexpr int kQuarter = kWidth * kWidth / 4;
  alignas(64) float halfway[kWidth * kWidth];
  for (int i = 0; i < kQuarter; i++)
    UNROLL for (int part = 0; part < 4; part++) halfway[4 * i + part] = from[part * kQuarter + i];
  for (int i = 0; i < kQuarter; i++)
    UNROLL for (int part = 0; part < 4; part++) to[4 * i + part] = halfway[part * kQuarter + i];
}

// The softmax is brought up to date after each span of keys. Spans count from their input's first row.
constexpr int kKeySpan = 96;

// One head's keys and values of a span, copied together: in `qkv`, rows are so far apart that they evict each other.
class KeySpan {
 public:
  explicit KeySpan(int64_t head_size) : size_(head_size), blocks_(divide_up(head_size, kWidth)) {
    static thread_local Scratch memory;
    keys_ = memory.take<float>(2 * blocks_ * kKeySpan * kWidth);
    values_ = keys_ + blocks_ * kKeySpan * kWidth;
  }

  int count() const { return count_; }

  // `keys` is in a row of `qkv`, whose three parts have this width.
  void read(const float* keys, int64_t width, int count) {
    count_ = count;
    for (int key = 0; key < count; key++, keys += 3 * width) {
      for (int64_t block = 0, i = 0; block < blocks_; block++, i += kWidth) {
        store(keys_ + (block * kKeySpan + key) * kWidth, load_up_to(size_ - i, keys + i));
        store(values_ + (key * blocks_ + block) * kWidth, load_up_to(size_ - i, keys + width + i));
      }
    }
  }

  // A vector of scores for each key, from one of queries for each of the head's numbers.
  void score(Vec* scores, const Vec* queries) const {
    const Tiling tiling{count_};
    for (int tile = 0; tile < tiling.tiles; tile++)
      with_rows(tiling.rows_in(tile), [&](auto rows) { score_tile<rows>(scores, queries, tiling.first_row(tile)); });
  }

  // outputs = outputs * kept + the values by their weights.
  void mix(Vec* outputs, const Vec& kept, const Vec* weights) const {
    const Tiling tiling{int(size_)};
    for (int tile = 0; tile < tiling.tiles; tile++) {
      const int first = tiling.first_row(tile);
      with_rows(tiling.rows_in(tile), [&](auto rows) { mix_tile<rows>(outputs, kept, weights, first); });
    }
  }

 private:
  // Adds `count` terms to each sum. A row's inputs are `step` apart, and those of the next begin `RowStride` later.
  template <int RowStride, int Rows>
  static INLINE void add_terms(Vec (&sums)[Rows], const float* inputs, int64_t step, const Vec* lanes, int64_t count) {
    _Pragma("GCC unroll 1") for (const Vec* const end = lanes + count; lanes < end; lanes++, inputs += step) {
      const Vec factors = each([](Floats part) { return part; }, *lanes);  // by registers, and not as bytes
      UNROLL for (int row = 0; row < Rows; row++)
        sums[row] = multiply_add(broadcast(inputs[row * RowStride]), factors, sums[row]);
    }
  }

  template <int Rows>
  INLINE void score_tile(Vec* scores, const Vec* queries, int first) const {
    Vec sums[Rows];
    UNROLL for (int row = 0; row < Rows; row++) sums[row] = broadcast(0);
    const float* keys = keys_ + first * kWidth;
    for (int64_t i = 0; i < size_; i += kWidth, keys += kKeySpan * kWidth)
      add_terms<kWidth>(sums, keys, 1, queries + i, std::min<int64_t>(kWidth, size_ - i));
    UNROLL for (int row = 0; row < Rows; row++) store(numbers_of(scores + first + row), sums[row]);
  }

  template <int Rows>
  INLINE void mix_tile(Vec* outputs, const Vec& kept, const Vec* weights, int first) const {
    Vec sums[Rows];
    UNROLL for (int row = 0; row < Rows; row++) sums[row] = outputs[first + row] * kept;
    add_terms<1>(sums, values_ + first, blocks_ * kWidth, weights, count_);
    UNROLL for (int row = 0; row < Rows; row++) store(numbers_of(outputs + first + row), sums[row]);
  }

  int64_t size_, blocks_;
  int count_ = 0;
  float* keys_;  // [blocks][kKeySpan][kWidth]
  float* values_;  // [kKeySpan][blocks * kWidth]
};

// A softmax for each lane, over all the scores that it has taken so far.
struct RunningSoftmax {
  Vec largest = broadcast(-INFINITY), total = broadcast(0);

  // Turns scores into weights. Returns what the earlier weights must be multiplied by.
  Vec take(Vec* scores, int count) {
    Vec peak = largest, sum = broadcast(0);
    for (int key = 0; key < count; key++) peak = larger(scores[key], peak);
    for (int key = 0; key < count; key++) {
      const Vec weights = exponential(scores[key] - peak);
      store(numbers_of(scores + key), weights);
      sum = sum + weights;
    }
    const Vec kept = exponential(largest - peak);
    largest = peak, total = multiply_add(total, kept, sum);
    return kept;
  }
};

// Some neighbouring queries of one input, and one of their heads: a thread's task.
struct HeadRun {
  static constexpr int64_t kMostRows = 256;
  int64_t head, first, end;
  int64_t first_key, end_key;

  void attend(float* out, const float* qkv, const FullAttention& layer) const {
    static thread_local Scratch memory;
    const int64_t size = layer.head_size, width = layer.width(), panels = divide_up(end - first, kWidth);
    const int64_t padded = divide_up(size, kWidth) * kWidth;
    Vec *const queries = memory.take<Vec>(2 * panels * padded), *const outputs = queries + panels * padded;
    qkv += head * size, out += head * size;
    for_each_square(size, [&](int64_t row, int64_t rows, int64_t column, int64_t index) {
      const float* const from = qkv + row * 3 * width + column;
      alignas(64) float square[kWidth * kWidth];
      for (int i = 0; i < kWidth; i++) {
        const Vec query = i < rows ? load_up_to(size - column, from + i * 3 * width) : broadcast(0);
        store(square + i * kWidth, query * broadcast(layer.scale));
      }
      transpose(numbers_of(queries + index), square);
    });
    std::fill_n(numbers_of(outputs), panels * padded * kWidth, 0);

    RunningSoftmax softmaxes[kMostRows / kWidth];
    KeySpan span(size);
    for (int64_t key = first_key; key < end_key; key += kKeySpan) {
      span.read(qkv + key * 3 * width + width, width, std::min<int64_t>(kKeySpan, end_key - key));
      for (int64_t panel = 0; panel < panels; panel++) {
        Vec scores[kKeySpan];
        span.score(scores, queries + panel * padded);
        if (layer.distance_bias) add_bias(scores, span.count(), first + panel * kWidth - key, layer);
        span.mix(outputs + panel * padded, softmaxes[panel].take(scores, span.count()), scores);
      }
    }

    for_each_square(size, [&](int64_t row, int64_t rows, int64_t column, int64_t index) {
      float shares[kWidth];
      store(shares, broadcast(1) / softmaxes[index / padded].total);
      alignas(64) float square[kWidth * kWidth];
      transpose(square, numbers_of(outputs + index));
      float* const to = out + row * width + column;
      for (int i = 0; i < rows; i++)
        store_up_to(size - column, to + i * width, load(square + i * kWidth) * broadcast(shares[i]));
    });
  }

 private:
  // Cuts its rows of one head into squares. `index` counts the vectors of the squares before.
  template <class Function>
  INLINE void for_each_square(int64_t size, Function function) const {
    for (int64_t row = first, index = 0; row < end; row += kWidth)
      for (int64_t column = 0; column < size; column += kWidth, index += kWidth)
        function(row, std::min<int64_t>(kWidth, end - row), column, index);
  }

  // The first lane's query comes `distance` rows after the first key.
  void add_bias(Vec* scores, int count, int64_t distance, const FullAttention& layer) const {
    const int64_t reach = layer.reach, least = distance - (count - 1);
    const float* const by_distance = layer.distance_bias + head * (2 * reach + 1) + reach;
    float biases[kKeySpan + kWidth];
    for (int i = 0; i < count - 1 + kWidth; i++) biases[i] = by_distance[std::clamp(least + i, -reach, reach)];
    for (int key = 0; key < count; key++) scores[key] = scores[key] + load(biases + count - 1 - key);
  }
};

// How many of an input's queries a task takes. More of them share the copying of its keys, but there must be a task
// for each thread, and a long one would keep a `Watch` waiting.
inline int64_t rows_in_a_run(int64_t keys, int64_t head_size, int64_t rows_for_each_thread) {
  constexpr int64_t kProductsInATask = 1 << 24, kLeastToShare = 64;
  const int64_t for_time = std::clamp(kProductsInATask / (2 * keys * head_size), kLeastToShare, HeadRun::kMostRows);
  return divide_up(std::min(for_time, rows_for_each_thread), kWidth) * kWidth;
}

// Writes the heads from `first_head` up to `end_head`, of the rows from `first_row` up to `end_row`.
inline void attend_fully(Pool* pool, float* out, const float* qkv, const FullAttention* layer,
                         const int64_t* row_starts, int64_t inputs, int64_t first_row, int64_t end_row,
                         int64_t first_head, int64_t end_head) {
  if (first_head >= end_head) return;
  const int64_t rows_for_each_thread = divide_up((end_row - first_row) * (end_head - first_head), pool->threads());
  std::vector<HeadRun> runs;
  for (int64_t input = 0; input < inputs; input++) {
    const int64_t first_key = row_starts[input], end_key = row_starts[input + 1];
    const int64_t first = std::max(first_key, first_row), end = std::min(end_key, end_row);
    if (first >= end) continue;
    const int64_t rows = rows_in_a_run(end_key - first_key, layer->head_size, rows_for_each_thread);
    for (int64_t head = first_head; head < end_head; head++)
      for (int64_t row = first; row < end; row += rows)
        runs.push_back({head, row, std::min(row + rows, end), first_key, end_key});
  }
  pool->run_watched(runs.size(), [&](int64_t task) { runs[task].attend(out, qkv, *layer); });
}
