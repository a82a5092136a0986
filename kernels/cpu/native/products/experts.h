// A mixture of experts: the router, and the experts' gated MLPs as two grouped products.
#pragma once

#include <numeric>
#include <stdexcept>
#include <vector>

#include "../rows/routing.h"
#include "stack.h"

// `experts` and `weights` are [rows][top_k].
inline void route(Pool* pool, int64_t* experts, float* weights, const float* x, int64_t rows, const Matrix* router,
                  const Routing* routing) {
  static thread_local Scratch memory;
  const int64_t count = router->outputs(), top_k = routing->top_k;
  float* const logits = memory.take<float>(rows * count);
  linear(pool, logits, x, rows, router, nullptr);
  pool->for_each_row(rows, [&](int64_t row) {
    routing->choose(experts + row * top_k, weights + row * top_k, logits + row * count, count);
  });
}

// A step's routes, each of which is a token and one of its experts, sorted by expert.
struct SortedRoutes {
  std::vector<int> starts;  // of each expert's, and then the end
  std::vector<int> tokens;  // in the sorted order
  std::vector<int> places;  // where each route has gone

  SortedRoutes(const int64_t* experts, int64_t rows, int64_t top_k, int64_t count)
      : starts(count + 1), tokens(rows * top_k), places(rows * top_k) {
    for (int64_t route = 0; route < rows * top_k; route++) {
      if (uint64_t(experts[route]) >= uint64_t(count)) throw std::out_of_range("A route names an unknown expert.");
      starts[experts[route]]++;
    }
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    for (int route = rows * top_k - 1; route >= 0; route--)
      tokens[places[route] = --starts[experts[route]]] = route / int(top_k);
  }

  // For the experts that have any routes. `sources` and the rows of `out` are in the sorted order.
  std::vector<RowGroup> groups(const Stack& stack, const int* sources, float* out) const {
    std::vector<RowGroup> result;
    const int64_t width = stack.outputs();
    for (int64_t expert = 0; expert < stack.count; expert++) {
      const int first = starts[expert], rows = starts[expert + 1] - first;
      if (rows) result.push_back({stack.matrices[expert], sources + first, rows, {out + first * width, width}});
    }
    return result;
  }
};

// The weighted sum of each row's experts' outputs, added in the routes' order. `out` may be x itself.
inline void mix_experts(Pool* pool, float* out, const float* x, int64_t rows, const Stack* gate_up, const Stack* down,
                        const int64_t* experts, const float* weights, int64_t top_k) {
  static thread_local Scratch inner_memory, result_memory;
  const int64_t size = down->outputs();
  float* const inner = inner_memory.take<float>(rows * top_k * gate_up->outputs());
  float* const results = result_memory.take<float>(rows * top_k * size);
  const SortedRoutes routes(experts, rows, top_k, gate_up->count);
  std::vector<int> in_turn(rows * top_k);
  std::iota(in_turn.begin(), in_turn.end(), 0);

  const Product rounded = gate_up->rounds_alike ? rounded_for(pool, *gate_up->matrices[0], x, rows) : Product();
  const Product* const shared = gate_up->rounds_alike ? &rounded : nullptr;
  multiply_groups(pool, routes.groups(*gate_up, routes.tokens.data(), inner), x, shared);
  multiply_groups(pool, routes.groups(*down, in_turn.data(), results), inner, nullptr);
  pool->for_each_row(rows, [&](int64_t row) {
    for (int64_t i = 0; i < size; i += kWidth) {
      Vec sum = broadcast(0);
      for (int64_t route = row * top_k; route < (row + 1) * top_k; route++) {
        const Vec result = load_up_to(size - i, results + routes.places[route] * size + i);
        sum = multiply_add(result, broadcast(weights[route]), sum);
      }
      store_up_to(size - i, out + row * size + i, sum);
    }
  });
}
