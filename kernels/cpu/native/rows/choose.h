// Chooses each row's token by the rules of `choose_rows` in the sampler, without sorting the vocabulary.
#pragma once

#include <cmath>
#include <vector>

#include "../base/pool.h"
#include "../base/vec.h"

struct Choice {
  double temperature;  // 0 takes the likeliest token
  double least_weight, top_k, top_p, uniform;
};

class Chooser {
 public:
  Chooser(const float* logits, int64_t size) : logits_(logits), size_(size), vecs_(divide_up(size, kWidth)) {
    Vec largest = broadcast(-INFINITY);
    for (int64_t i = 0; i < vecs_; i++) largest = larger(logit(i), largest);
    peak_ = largest_of(largest);
  }

  int64_t choose(const Choice& choice) {
    if (choice.temperature == 0 || !std::isfinite(peak_)) return likeliest();
    weigh(choice);
    if (0 < choice.top_k && choice.top_k < size_) keep_from(cutoff(choice.top_k, By::kCount));
    if (choice.top_p < 1) {
      // All the tokens below this floor together weigh less than what is to be cut off.
      floor_ = std::max<float>(floor_, peak_ + choice.temperature * (std::log((1 - choice.top_p) / size_) - 1));
      keep_from(cutoff(choice.top_p * total_, By::kWeight));
    }
    return draw(choice.uniform * total_);
  }

 private:
  enum class By { kCount, kWeight };

  static constexpr int kPasses = 6, kCuts = 3;  // they narrow the range of logits to a 4,096th
  static constexpr int64_t kGroupVecs = 16;  // sums are single precision within a group, and double between groups

  INLINE Vec logit(int64_t i) const { return load_up_to(size_ - i * kWidth, logits_ + i * kWidth, -INFINITY); }
  float weight(int64_t token) const { return reinterpret_cast<const float*>(weights_)[token]; }

  int64_t likeliest() const {
    for (int64_t i = 0; i < vecs_; i++)
      if (any_at_least(logit(i), broadcast(peak_)))
        for (int64_t token = i * kWidth; token < size_; token++)
          if (logits_[token] == peak_) return token;
    return 0;  // all are NaN
  }

  // Sets each weight to weight_of(i), and sums them.
  template <class Function>
  INLINE void set_weights(Function weight_of) {
    total_ = 0;
    for (int64_t group = 0; group * kGroupVecs < vecs_; group++) {
      Vec sums = broadcast(0);
      for (int64_t i = group * kGroupVecs; i < std::min(vecs_, (group + 1) * kGroupVecs); i++)
        sums = sums + (weights_[i] = weight_of(i));
      group_ends_[group] = total_ += sum_of(sums);
    }
  }

  void weigh(const Choice& choice) {
    static thread_local Scratch weight_memory, group_memory;
    weights_ = weight_memory.take<Vec>(vecs_);
    group_ends_ = group_memory.take<double>(divide_up(vecs_, kGroupVecs));
    const Vec peak = broadcast(peak_), coldness = broadcast(1 / choice.temperature);
    const Vec least = broadcast(choice.least_weight);
    Vec lowest = peak;
    set_weights([&](int64_t i) {
      const Vec weights = exponential((logit(i) - peak) * coldness);
      lowest = smaller(where_at_least(weights, least, logit(i), peak), lowest);
      return where_at_least(weights, least, weights, broadcast(0));
    });
    floor_ = -largest_of(broadcast(0) - lowest);
  }

  void keep_from(float lowest) {
    floor_ = lowest;
    set_weights([&](int64_t i) { return where_at_least(logit(i), broadcast(lowest), weights_[i], broadcast(0)); });
  }

  // The logit at which the tokens first add up to `wanted`, going from the best down. Each pass over the vocabulary
  // keeps a quarter of the range that it may lie in, and only the last range's tokens are sorted.
  INLINE float cutoff(double wanted, By by) const {
    float low = floor_, end = INFINITY;
    double from_end = 0;
    for (int pass = 0; pass < kPasses; pass++) {
      const float step = std::min(end, peak_) / (kCuts + 1) - low / (kCuts + 1);
      float cuts[kCuts];
      for (int cut = 0; cut < kCuts; cut++) cuts[cut] = (cut ? cuts[cut - 1] : low) + step;
      Vec sums[kCuts] = {};
      for (int64_t i = 0; i < vecs_; i++) {
        const Vec logits = logit(i), amounts = by == By::kCount ? broadcast(1) : weights_[i];
        UNROLL for (int cut = 0; cut < kCuts; cut++)
          sums[cut] = sums[cut] + where_at_least(logits, broadcast(cuts[cut]), amounts, broadcast(0));
      }
      int cut = 0;
      while (cut < kCuts && sum_of(sums[cut]) >= wanted) low = cuts[cut++];
      if (cut < kCuts) end = cuts[cut], from_end = sum_of(sums[cut]);
    }
    for (const int64_t token : best_first(low, end)) {
      low = logits_[token];
      if ((from_end += by == By::kCount ? 1 : weight(token)) >= wanted) break;
    }
    return low;
  }

  // The tokens with low <= logit < end.
  std::vector<int64_t> best_first(float low, float end) const {
    std::vector<int64_t> tokens;
    for (int64_t i = 0; i < vecs_; i++) {
      const Vec below_end = where_at_least(logit(i), broadcast(end), broadcast(-INFINITY), logit(i));
      if (!any_at_least(below_end, broadcast(low))) continue;
      for (int64_t token = i * kWidth; token < std::min(size_, (i + 1) * kWidth); token++)
        if (low <= logits_[token] && logits_[token] < end) tokens.push_back(token);
    }
    std::sort(tokens.begin(), tokens.end(), [&](int64_t a, int64_t b) { return logits_[a] > logits_[b]; });
    return tokens;
  }

  // The token whose weight takes the running sum past `target`, in the vocabulary's order.
  int64_t draw(double target) const {
    const double* last = std::lower_bound(group_ends_, group_ends_ + divide_up(vecs_, kGroupVecs), total_);
    const int64_t group = std::upper_bound<const double*>(group_ends_, last, target) - group_ends_;
    double sum = group ? group_ends_[group - 1] : 0;
    int64_t chosen = 0;
    const int64_t first = group * kGroupVecs * kWidth, end = std::min(size_, first + kGroupVecs * kWidth);
    for (int64_t token = first; token < end; token++) {
      if (weight(token) > 0) chosen = token;
      if ((sum += weight(token)) > target) break;
    }
    return chosen;
  }

  const float* logits_;
  const int64_t size_, vecs_;
  float peak_, floor_;  // no token below the floor needs a look
  Vec* weights_;
  double *group_ends_, total_;
};

inline void choose(Pool* pool, int64_t* out, const float* logits, int64_t rows, int64_t size, const Choice* choices) {
  pool->run(rows, [&](int64_t row) { out[row] = Chooser(logits + row * size, size).choose(choices[row]); });
}
