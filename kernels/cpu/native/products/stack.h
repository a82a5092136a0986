// Grouped products: several matrices of one shape, each with rows of its own, in one job.
#pragma once

#include <atomic>
#include <vector>

#include "linear.h"

struct Stack {
  const Matrix* const* matrices;
  int64_t count;
  int64_t rounds_alike;  // each is one part, and a row that was rounded for one will do for all

  int64_t outputs() const { return matrices[0]->outputs(); }
};

// One matrix, or one part of it, and the rows of x that it takes.
struct RowGroup {
  const Matrix* matrix;
  const int* sources;
  int rows;
  Outputs outputs;
};

// Cuts groups into bands. A task is one band by one pair of panels, and they are numbered band by band.
struct Bands {
  std::vector<RowGroup> bands;
  std::vector<int> first_tasks{0};

  Bands(const std::vector<RowGroup>& groups, int64_t threads) {
    const int for_threads = divide_up(kTasksForEachThread * threads, groups.size() * groups[0].matrix->pairs());
    for (const RowGroup& group : groups) {
      const Tiling tiling{group.rows};
      const int for_cache = divide_up(tiling.tiles, tiles_in_a_band(*group.matrix));
      const int count = std::max(for_cache, std::min(tiling.tiles, for_threads));
      for (int band = 0; band < count; band++) {
        const int first = tiling.first_row(band * tiling.tiles / count);
        const int end = tiling.first_row((band + 1) * tiling.tiles / count);
        const Outputs outputs{group.outputs.values + first * group.outputs.stride, group.outputs.stride};
        bands.push_back({group.matrix, group.sources + first, end - first, outputs});
        first_tasks.push_back(first_tasks.back() + group.matrix->pairs());
      }
    }
  }

  size_t band_of(int task) const {
    return std::upper_bound(first_tasks.begin(), first_tasks.end(), task) - first_tasks.begin() - 1;
  }
};

// Multiplies each group by the part that it names. If `rounded` isn't null, it has all rows of x.
//
// A thread gathers a band's rows when it comes to that band. So they are in its own cache, and most bands, which only
// one thread comes to, are gathered once.
inline void multiply_parts(Pool* pool, const std::vector<RowGroup>& groups, const float* x, const Product* rounded) {
  static std::atomic<uint64_t> bands_so_far{1};
  const Bands plan(groups, pool->threads());
  const uint64_t first_serial = bands_so_far.fetch_add(plan.bands.size());
  pool->run_watched(plan.first_tasks.back(), [&](int task) {
    static thread_local Scratch input_memory, unit_memory;
    static thread_local Product product;
    static thread_local uint64_t serial = 0;  // of the band that `product` has
    const size_t index = plan.band_of(task);
    const RowGroup& band = plan.bands[index];
    if (serial != first_serial + index) {
      serial = 0;  // in case memory runs out
      product = Product(*band.matrix, band.rows, input_memory, unit_memory);
      for (int row = 0; row < band.rows; row++) {
        if (rounded) product.copy(row, *rounded, band.sources[row]);
        else product.place(row, x + band.sources[row] * band.matrix->inputs);
      }
      serial = first_serial + index;
    }
    const bool ends_band = task + 1 == plan.first_tasks[index + 1] && index + 1 < plan.bands.size();
    const void* const later = ends_band ? plan.bands[index + 1].matrix->weights : nullptr;
    product.multiply(0, product.tiles(), task - plan.first_tasks[index], band.outputs, later);
  });
}

// Each row has the bits that `linear` gives it. It takes one job, and another for matrices with a second part.
inline void multiply_groups(Pool* pool, std::vector<RowGroup> groups, const float* x, const Product* rounded) {
  while (!groups.empty()) {
    multiply_parts(pool, groups, x, rounded);
    for (RowGroup& group : groups) group.matrix = group.matrix->next;
    groups.erase(std::remove_if(groups.begin(), groups.end(), [](auto& group) { return !group.matrix; }), groups.end());
  }
}

// Cuts each row into a head for each matrix, multiplies each head by its own, and joins the results.
inline void linear_by_head(Pool* pool, float* out, const float* x, int64_t rows, const Stack* stack) {
  const int64_t heads = stack->count, width = stack->outputs();
  std::vector<int> sources(heads * rows);
  std::vector<RowGroup> groups;
  for (int64_t head = 0; head < heads && rows; head++) {
    for (int64_t row = 0; row < rows; row++) sources[head * rows + row] = row * heads + head;
    groups.push_back({stack->matrices[head], &sources[head * rows], int(rows), {out + head * width, heads * width}});
  }
  multiply_groups(pool, groups, x, nullptr);
}
