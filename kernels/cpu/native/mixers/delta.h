// The gated delta layer: a short convolution, and then a recurrence whose state is a matrix for each value head.
//
// It goes token by token in float32, with the same arithmetic whether a state comes from a block or from the token
// before. So the bits don't depend on where a chunk ends.
#pragma once

#include <cmath>
#include <vector>

#include "../base/pool.h"
#include "../base/processor.h"
#include "../rows/activation.h"
#include "../rows/norm.h"
#include "batch.h"

// As in kernels/layers.py.
struct GatedDelta {
  int64_t key_heads, value_heads, key_size, value_size, taps, first_row;
  const float *convolution, *decay_rates, *decay_biases, *norm;
  float epsilon, unit_epsilon;

  int64_t keys_width() const { return key_heads * key_size; }
  int64_t values_width() const { return value_heads * value_size; }
  int64_t channels() const { return 2 * keys_width() + values_width(); }
  int64_t row_width() const { return channels() + values_width() + 2 * value_heads; }
};

// One layer's part of a recurrent state, where it lies in the cache's blocks.
class StoredState {
 public:
  StoredState(const LayerCache& cache, const GatedDelta& layer, const Batch& batch, int64_t number)
      : cache_(cache), layer_(layer), blocks_(batch.state_blocks + number * batch.blocks_in_a_state) {}

  void find_rows(float** rows, int64_t head) const {
    const int64_t size = layer_.value_size;
    for_each_run(head * layer_.key_size * size, layer_.key_size * size, [&](float* at, int64_t, int64_t count) {
      for (int64_t i = 0; i < count; i += size) *rows++ = at + i;
    });
  }

  // Some channels of one of the convolution's last inputs, of which the oldest is the first.
  void read_input(float* to, int64_t input, int64_t channel, int64_t channels) const {
    const auto read = [=](float* at, int64_t done, int64_t count) { std::copy_n(at, count, to + done); };
    for_each_run(offset_of(input, channel), channels, read);
  }

  void write_input(const float* from, int64_t input, int64_t channel, int64_t channels) const {
    const auto write = [=](float* at, int64_t done, int64_t count) { std::copy_n(from + done, count, at); };
    for_each_run(offset_of(input, channel), channels, write);
  }

 private:
  int64_t offset_of(int64_t input, int64_t channel) const {
    return layer_.key_size * layer_.values_width() + input * layer_.channels() + channel;
  }

  // Cuts a range of the layer's numbers where its blocks end, which is always between two rows.
  template <class Function>
  void for_each_run(int64_t offset, int64_t count, Function take) const {
    const int64_t in_block = cache_.bytes / (sizeof(float) * layer_.value_size) * layer_.value_size;
    const int64_t first = layer_.first_row * layer_.value_size + offset;
    for (int64_t done = 0, index = first / in_block, at = first % in_block; done < count; index++, at = 0) {
      const int64_t length = std::min(count - done, in_block - at);
      take(reinterpret_cast<float*>(cache_.block(blocks_[index])) + at, done, length);
      done += length;
    }
  }

  const LayerCache& cache_;
  const GatedDelta& layer_;
  const int64_t* blocks_;
};

// What one token does to one head's matrix. The columns are independent, so it takes a strip of them at a time, whose
// sums fit into registers.
struct DeltaUpdate {
  static constexpr int kStripVecs = 2, kStripColumns = kStripVecs * kWidth;

  const float *query, *key, *value;
  float decay, strength;
  int64_t key_size, value_size;

  // `from` and `to` list the matrix's rows, and may be the same.
  void apply(float* out, float* const* from, float* const* to) const {
    int64_t column = 0;
    for (; column + kStripColumns <= value_size; column += kStripColumns) apply<true>(out, from, to, column);
    if (column < value_size) apply<false>(out, from, to, column);
  }

 private:
  template <bool IsWhole>
  __attribute__((noinline)) void apply(float* out, float* const* from, float* const* to, int64_t column) const {
    const DeltaUpdate own = *this;  // the stores can't change a copy
    const auto left = [&](int i) { return IsWhole ? kWidth : own.value_size - column - i * kWidth; };
    const auto read = [&](const float* row, int i) { return load_up_to(left(i), row + column + i * kWidth); };
    Vec recalled[kStripVecs] = {}, change[kStripVecs], output[kStripVecs] = {};
    for (int64_t row = 0; row < own.key_size; row++)
      UNROLL for (int i = 0; i < kStripVecs; i++)
        recalled[i] = multiply_add(broadcast(own.key[row]), read(from[row], i), recalled[i]);
    const Vec kept = broadcast(decay);
    UNROLL for (int i = 0; i < kStripVecs; i++) change[i] = broadcast(strength) * (read(value, i) - kept * recalled[i]);
    for (int64_t row = 0; row < own.key_size; row++) {
      const Vec key_part = broadcast(own.key[row]), query_part = broadcast(own.query[row]);
      float *const before = from[row], *const after = to[row];
      UNROLL for (int i = 0; i < kStripVecs; i++) {
        const Vec state = multiply_add(key_part, change[i], kept * read(before, i));
        store_up_to(left(i), after + column + i * kWidth, state);
        output[i] = multiply_add(query_part, state, output[i]);
      }
    }
    UNROLL for (int i = 0; i < kStripVecs; i++) store_up_to(left(i), out + column + i * kWidth, output[i]);
  }
};

// One layer's work in one step.
struct DeltaStep {
  const LayerCache& cache;
  const GatedDelta& layer;
  const Batch& batch;
  const float* projected;
  float* convolved;  // [rows][channels]

  // For one head of one row. The heads of queries come first, then those of keys, and then those of values.
  void convolve(int64_t sequence, int64_t row, int64_t head) const {
    const bool is_value = head >= 2 * layer.key_heads;
    const int64_t size = is_value ? layer.value_size : layer.key_size, channels = layer.channels();
    const int64_t first = is_value ? 2 * layer.keys_width() + (head - 2 * layer.key_heads) * size : head * size;
    float* const out = convolved + row * channels + first;
    std::fill_n(out, size, 0.0f);
    for (int64_t tap = 0; tap < layer.taps; tap++) {
      const float* const input = input_at(sequence, row + 1 - layer.taps + tap, first, size);
      const float* const weights = layer.convolution + tap * channels + first;
      for (int64_t i = 0; i < size; i++) out[i] += input[i] * weights[i];
      if (tap && batch.state_writes[row] >= 0) state(batch.state_writes[row]).write_input(input, tap - 1, first, size);
    }
    for (int64_t i = 0; i < size; i += kWidth) store_up_to(size - i, out + i, silu(load_up_to(size - i, out + i)));
    if (is_value) return;
    const float length = std::sqrt(sum_of_squares(out, size) + layer.unit_epsilon);
    scale_by(1 / (head < layer.key_heads ? length * std::sqrt(float(size)) : length), out, size);
  }

  // Takes one value head through a sequence's rows. A row reads the matrix wherever the row before has left it: in
  // the blocks of a state that is saved, or else in this thread's cache.
  void recur(float* out, int64_t sequence, int64_t head) const {
    static thread_local Scratch list_memory, matrix_memory;
    const WithoutSubnormals while_states_decay;
    const int64_t rows = layer.key_size, size = layer.value_size;
    const int64_t stride = (divide_up(size, kWidth) | 1) * kWidth;  // so that a strip spreads over the cache's sets
    float **from = list_memory.take<float*>(2 * rows), **to = from + rows;
    float* const working = matrix_memory.take<float>(rows * stride);
    const auto find = [&](float** list, int64_t number) {
      if (number >= 0) return state(number).find_rows(list, head);
      for (int64_t row = 0; row < rows; row++) list[row] = working + row * stride;
    };
    find(from, batch.state_reads[sequence]);
    if (batch.state_reads[sequence] < 0) std::fill_n(working, rows * stride, 0.0f);
    for (int64_t row = batch.row_starts[sequence]; row < batch.row_starts[sequence + 1]; row++) {
      float* const output = out + row * layer.values_width() + head * size;
      find(to, batch.state_writes[row]);
      update_by(row, head).apply(output, from, to);
      std::swap(from, to);
      normalise_and_gate(output, projected + row * layer.row_width() + layer.channels() + head * size);
    }
  }

 private:
  StoredState state(int64_t number) const { return {cache, layer, batch, number}; }

  // Some channels of a row, which may lie before the sequence's first. They last until this thread's next call.
  const float* input_at(int64_t sequence, int64_t row, int64_t channel, int64_t count) const {
    const int64_t missing = batch.row_starts[sequence] - row, number = batch.state_reads[sequence];
    if (missing <= 0) return projected + row * layer.row_width() + channel;
    static thread_local Scratch memory;
    float* const input = memory.take<float>(count);
    if (number < 0) std::fill_n(input, count, 0.0f);
    else state(number).read_input(input, layer.taps - 1 - missing, channel, count);
    return input;
  }

  DeltaUpdate update_by(int64_t row, int64_t head) const {
    const float* const own = convolved + row * layer.channels();
    const float* const query = own + head / (layer.value_heads / layer.key_heads) * layer.key_size;
    const float* const value = own + 2 * layer.keys_width() + head * layer.value_size;
    const float* const b = projected + row * layer.row_width() + layer.channels() + layer.values_width() + head;
    const float a = b[layer.value_heads] + layer.decay_biases[head];
    const float softplus = std::max(a, 0.0f) + std::log1p(std::exp(-std::fabs(a)));
    const float decay = std::exp(layer.decay_rates[head] * softplus), strength = 1 / (1 + std::exp(-*b));
    return {query, query + layer.keys_width(), value, decay, strength, layer.key_size, layer.value_size};
  }

  void normalise_and_gate(float* x, const float* gates) const {
    const int64_t size = layer.value_size;
    normalise(x, x, layer.norm, size, layer.epsilon);
    for (int64_t i = 0; i < size; i += kWidth)
      store_up_to(size - i, x + i, load_up_to(size - i, x + i) * silu(load_up_to(size - i, gates + i)));
  }
};

inline void gated_delta(Pool* pool, float* out, const float* projected, const LayerCache* cache,
                        const GatedDelta* layer, const Batch* batch) {
  static thread_local Scratch memory;
  const DeltaStep step{*cache, *layer, *batch, projected, memory.take<float>(batch->rows * layer->channels())};
  std::vector<int> sequence_of(batch->rows);
  for (int i = 0; i < batch->sequences; i++)
    std::fill(sequence_of.begin() + batch->row_starts[i], sequence_of.begin() + batch->row_starts[i + 1], i);

  const int heads = 2 * layer->key_heads + layer->value_heads;
  pool->for_each_row(batch->rows * heads, [&](int task) {
    step.convolve(sequence_of[task / heads], task / heads, task % heads);
  });
  // Head by head, so that the threads' shares are even when one sequence has most of the rows.
  const int sequences = batch->sequences;
  pool->run_watched(layer->value_heads * sequences, [&](int task) {
    step.recur(out, task % sequences, task / sequences);
  });
}
