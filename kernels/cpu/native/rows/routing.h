// Turns a router's logits for one token into a choice of experts, and their weights.
#pragma once

#include <cmath>

#include "../base/vec.h"
#include "activation.h"

// Finds the `wanted` largest of `count` merits, best first. Ties go to the lower index. Even NaN gives different ones.
inline void find_best(int64_t* best, int64_t wanted, const float* merits, int64_t count) {
  for (int64_t index = 0; index < count; index++) {
    int64_t place = std::min(index, wanted);
    for (; place > 0 && merits[index] > merits[best[place - 1]]; place--)
      if (place < wanted) best[place] = best[place - 1];
    if (place < wanted) best[place] = index;
  }
}

inline void softmax(float* x, int64_t size) {
  Vec largest = broadcast(-INFINITY), total = broadcast(0);
  for (int64_t i = 0; i < size; i += kWidth) largest = larger(largest, load_up_to(size - i, x + i, -INFINITY));
  largest = broadcast(largest_of(largest));
  for (int64_t i = 0; i < size; i += kWidth) {
    const Vec weights = exponential(load_up_to(size - i, x + i, -INFINITY) - largest);
    store_up_to(size - i, x + i, weights);
    total = total + weights;
  }
  const float sum = sum_of(total);
  for (int64_t i = 0; i < size; i++) x[i] /= sum;
}

// As in kernels/layers.py.
struct Routing {
  int64_t top_k, normalise, uses_sigmoid, groups, top_groups;
  const float *bias, *scales;  // may be null

  // `scores` has the logits at first.
  void choose(int64_t* experts, float* weights, float* scores, int64_t count) const {
    static thread_local Scratch memory;
    float* const merits = memory.take<float>(count);
    score(scores, count);
    for (int64_t i = 0; i < count; i++) merits[i] = bias ? scores[i] + bias[i] : scores[i];
    if (top_groups < groups) rule_out_groups(merits, count / groups);
    find_best(experts, top_k, merits, count);
    float total = 0;
    for (int64_t rank = 0; rank < top_k; rank++) total += weights[rank] = scores[experts[rank]];
    for (int64_t rank = 0; rank < top_k; rank++) {
      if (normalise) weights[rank] /= total + 1e-20f;
      if (scales) weights[rank] *= scales[experts[rank]];
    }
  }

 private:
  void score(float* x, int64_t count) const {
    if (!uses_sigmoid) return softmax(x, count);
    for (int64_t i = 0; i < count; i += kWidth) store_up_to(count - i, x + i, sigmoid(load_up_to(count - i, x + i)));
  }

  void rule_out_groups(float* merits, int64_t size) const {
    static thread_local Scratch sum_memory, order_memory;
    float* const sums = sum_memory.take<float>(groups);
    int64_t* const order = order_memory.take<int64_t>(groups);
    for (int64_t group = 0; group < groups; group++) {
      int64_t two[2] = {};
      find_best(two, 2, merits + group * size, size);
      sums[group] = merits[group * size + two[0]] + merits[group * size + two[1]];
    }
    find_best(order, groups, sums, groups);
    for (int64_t rank = top_groups; rank < groups; rank++) std::fill_n(merits + order[rank] * size, size, -INFINITY);
  }
};
