// The steps of a product with packed weights: rounding a row into its tile, and multiplying tiles by a pair of panels.
// linear.h and stack.h share these steps among threads.
#pragma once

#include "../rows/nonlinearity.h"
#include "matrix.h"

// Copies a row into its tile, where its inputs are `stride` apart. Returns what its products must be multiplied by.
template <class Layout>
float place_row(typename Layout::Inputs* at, int64_t stride, const float* x, const Matrix& matrix, const Layout*) {
  for (int64_t i = 0; i < matrix.depth; i += kWidth, at += stride) at->set(matrix.scaled_inputs(x, i));
  return 1;
}

template <class Codes, bool HasScales>
float place_row(ByteInputs<Codes::kTerms>* at, int64_t stride, const float* x, const Matrix& matrix,
                const Grouped<Codes, HasScales>*) {
  for (int64_t term = 0; term < matrix.depth; term += Codes::kTerms, at += stride) {
    Vec values[Codes::kTerms / kWidth];
    UNROLL for (int i = 0; i < Codes::kTerms / kWidth; i++) values[i] = matrix.scaled_inputs(x, term + i * kWidth);
    at->set(values, Codes::kZeroPoint + matrix.zero_point);
  }
  return 1;
}

// The integers are as fine as they can be without any sum overflowing 32 bits.
inline float place_row(Int16Inputs* at, int64_t stride, const float* x, const Matrix& matrix,
                       const BlockPair<Int8Block>*) {
  Vec largest = broadcast(1e-30f), total = broadcast(0);
  for (int64_t i = 0; i < matrix.depth; i += kWidth) {
    const Vec magnitudes = magnitude(matrix.scaled_inputs(x, i));
    largest = larger(magnitudes, largest);
    total = total + magnitudes;
  }
  const float most_in_all = 0.999f * (INT32_MAX / 128) - matrix.depth / 2;  // less what rounding may add
  const float unit = std::max(sum_of(total) / most_in_all, largest_of(largest) / INT16_MAX);
  for (int64_t i = 0; i < matrix.depth; i += kWidth, at += stride)
    store_rounded(reinterpret_cast<int16_t*>(at->steps), matrix.scaled_inputs(x, i), 1 / unit);
  return unit;
}

#ifdef INT16_DOTS
inline float place_row(Int16Inputs* at, int64_t stride, const float* x, const Matrix& matrix, const Int16Pair*) {
  return Int16Pair::round_row(at, stride, x, matrix.depth);
}
#endif

// How a product of few rows asks for its weights.
struct Lookahead {
  int64_t bytes;
  bool into_first_cache;
};

// Each was the quickest where it was measured: on Zen 3 by 4%, and for unquantised weights on Zen 4 by up to 10%.
inline Lookahead lookahead_for([[maybe_unused]] const Matrix& matrix) {
#ifdef __x86_64__
  if (__builtin_cpu_is("amd") && kLanes == 8) return {1536, true};
  if (__builtin_cpu_is("amd") && !matrix.column_scales) return {4096, true};
#endif
  return {8192, false};
}

// Where a matrix's results go. The addend, which may be null, has a number for each of its sums.
struct Outputs {
  float* values;
  int64_t stride;
  const float* addend = nullptr;
  int64_t addend_stride = 0;
  Nonlinearity nonlinearity = Nonlinearity::kNone;  // for plain parts

  // Takes a tile's finished sums for one pair of a part's panels. It works on copies, which its stores can't change.
  __attribute__((noinline)) void finish(const Matrix& part, int64_t first_row, int64_t rows, int64_t pair,
                                        Vec (*sums)[2]) const {
    const Activation activation = part.activation;
    const int64_t step = stride;
    float* const out = values + first_row * step;
    if (part.role == Matrix::kGatesAndUps) {
      const int64_t column = pair * kWidth, left = part.columns - column;
      for (int panel : {0, 1}) add(sums, panel, part.bias, first_row, rows, panel * part.columns + column, left);
      for (int64_t i = 0; i < rows; i++) store_up_to(left, out + i * step + column, activation(sums[i][0], sums[i][1]));
      return;
    }
    for (int panel : {0, 1}) {
      const int64_t column = (2 * pair + panel) * kWidth, left = part.columns - column, sum = part.first_sum + column;
      if (left <= 0) return;
      add(sums, panel, part.bias, first_row, rows, sum, left);
      if (part.role == Matrix::kPlain) {
        with_nonlinearity(nonlinearity, [&](auto apply) {
          for (int64_t i = 0; i < rows; i++) store_up_to(left, out + i * step + sum, apply(sums[i][panel]));
        });
        continue;
      }
      float* gates = out + column;  // the part before has left them where the outputs go
      for (int64_t i = 0; i < rows; i++, gates += step)
        store_up_to(left, gates, activation(load_up_to(left, gates), sums[i][panel]));
    }
  }

  // Asks for the lines that `finish` will touch. Rows are too far apart for the processor to foresee them.
  INLINE void fetch(const Matrix& part, int64_t first_row, int64_t rows, int64_t pair) const {
    for (int64_t row = first_row; row < first_row + rows; row++) {
      UNROLL for (int panel : {0, 1}) {
        const int64_t sum = part.first_sum + (2 * pair + panel) * kWidth;
        __builtin_prefetch(values + row * stride + sum, 1);
        if (addend) __builtin_prefetch(addend + row * addend_stride + sum);
      }
    }
  }

 private:
  // Adds the bias and the addend to one panel, which has `count` of the matrix's sums from `first` on.
  INLINE void add(Vec (*sums)[2], int panel, const float* bias, int64_t first_row, int64_t rows, int64_t first,
                  int64_t count) const {
    for (int64_t i = 0; bias && i < rows; i++) sums[i][panel] = sums[i][panel] + load_up_to(count, bias + first);
    for (int64_t i = 0; addend && i < rows; i++)
      sums[i][panel] = sums[i][panel] + load_up_to(count, addend + (first_row + i) * addend_stride + first);
  }
};

// The most tiles in a band, which stays in cache while all of a part's weights pass by.
inline int tiles_in_a_band(const Matrix& part) {
  constexpr int kBandBytesForEachTerm = 384;
  int tiles = 1;
  part.with_weights([&](auto* weights) {
    using Layout = std::remove_pointer_t<decltype(weights)>;
    tiles = kBandBytesForEachTerm * Layout::kTerms / sizeof(typename Layout::Inputs) / kTileRows;
  });
  return tiles;
}

// Some rows' product with one part of a matrix. It holds their rounded inputs, in tiles.
class Product {
 public:
  Product() = default;

  Product(const Matrix& part, int64_t rows, Scratch& input_memory, Scratch& unit_memory)
      : part_(&part), tiling_{int(rows)}, units_(unit_memory.take<float>(rows)) {
    part.with_weights([&](auto* weights) {
      using Layout = std::remove_pointer_t<decltype(weights)>;
      length_ = divide_up(part.depth, Layout::kTerms);
      inputs_ = input_memory.take<typename Layout::Inputs>(rows * length_);
    });
  }

  int tiles() const { return tiling_.tiles; }

  __attribute__((noinline)) void place(int row, const float* x) const {
    const Place to = place_of(row);
    const float* const terms = part_->in_order(x);
    part_->with_weights([&](auto* weights) {
      units_[row] = place_row(inputs_for(weights) + to.first, to.stride, terms, *part_, weights);
    });
  }

  // The same as `place`, for a row that another product has already rounded in this one's way.
  void copy(int row, const Product& other, int other_row) const {
    const Place to = place_of(row), from = other.place_of(other_row);
    units_[row] = other.units_[other_row];
    part_->with_weights([&](auto* weights) {
      auto *const own = inputs_for(weights) + to.first, *const others = other.inputs_for(weights) + from.first;
      for (int64_t i = 0; i < length_; i++) own[i * to.stride] = others[i * from.stride];
    });
  }

  // `later` are the weights that this thread is likely to take next, unless it is null and they are the next pair.
  __attribute__((noinline)) void multiply(int first_tile, int tiles, int pair, const Outputs& outputs,
                                          const void* later = nullptr) const {
    part_->with_weights([&](auto* weights) { multiply(weights, first_tile, tiles, pair, outputs, later); });
  }

 private:
  struct Place {
    int64_t first, stride;
  };

  Place place_of(int row) const {
    const int tile = tiling_.tile_of(row), first = tiling_.first_row(tile);
    return {first * length_ + (row - first), tiling_.rows_in(tile)};
  }

  template <class Layout>
  typename Layout::Inputs* inputs_for(const Layout*) const {
    return static_cast<typename Layout::Inputs*>(inputs_);
  }

  template <class Layout>
  void multiply(const Layout* weights, int first_tile, int tiles, int pair, const Outputs& outputs,
                const void* later) const {
    constexpr int kTilesToWiden = 2;
    const Matrix& part = *part_;
    const int64_t length = length_, lines = length * sizeof(Layout) / kLineBytes;
    const Layout* const own = weights + pair * length;
    const Decoded decoded = Layout::kHasScales ? part.decoded(pair) : Decoded{};
    const auto* const wide = [&] {
      if constexpr (std::is_same_v<Layout, Float8Pair>) return tiles > kTilesToWiden ? widened(own, length) : nullptr;
      else return static_cast<const Layout*>(nullptr);
    }();
    // The tiles share the fetching of the next pair.
    const Lookahead near = lookahead_for(part);
    const char* ahead = (const char*)(later ? later : own + length);
    if (tiling_.rows <= kFewRows) ahead = (const char*)own + near.bytes;
    const int64_t pace = (kLineBytes + tiles - 1) / tiles;
    for (int tile = first_tile; tile < first_tile + tiles; tile++, ahead += pace * lines) {
      const int64_t first = tiling_.first_row(tile), count = tiling_.rows_in(tile);
      Vec sums[kTileRows][2];
      const Fetcher fetcher{ahead, pace, near.into_first_cache};
      if (tiles > 1 && part.role == Matrix::kPlain) outputs.fetch(part, first, count, pair);
      with_rows(count, [&](auto tile_rows) {
        const auto* const x = inputs_for(weights) + first * length;
        if (wide) wide->template multiply<tile_rows>(sums, x, wide, length, decoded, fetcher);
        else own->template multiply<tile_rows>(sums, x, own, length, decoded, fetcher);
      });
      if (part.column_scales) scale(sums, first, count, pair);
      outputs.finish(part, first, count, pair, sums);
    }
  }

  __attribute__((noinline)) void scale(Vec (*sums)[2], int64_t first_row, int64_t rows, int pair) const {
    const float* const units = units_ + first_row;
    for (int panel = 0; panel < 2; panel++) {
      const Vec scales = load(part_->column_scales + (2 * pair + panel) * kWidth);
      for (int64_t i = 0; i < rows; i++) sums[i][panel] = sums[i][panel] * (scales * broadcast(units[i]));
    }
  }

  const Matrix* part_ = nullptr;
  Tiling tiling_{0};
  float* units_ = nullptr;  // what each row's sums must be multiplied by
  void* inputs_ = nullptr;
  int64_t length_ = 0;  // of a pair of panels in its layout, and of a row of inputs
};
