// Chooses each row's token by the rules of `choose_rows` in the sampler, without sorting the vocabulary.
#pragma once

#include <cmath>
#include <functional>
#include <numeric>
#include <vector>

#include "pool.h"
#include "vec.h"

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
    if (0 < choice.top_k && choice.top_k < size_)
      keep_from(cutoff(choice.top_k, [](Vec weights) { return where_at_least(broadcast(0), weights, weights, broadcast(1)); }));
    if (choice.top_p < 1) {
      // All the tokens below this floor together weigh less than what is to be cut off.
      floor_ = std::max<float>(floor_, peak_ + choice.temperature * (std::log((1 - choice.top_p) / size_) - 1));
      keep_from(cutoff(choice.top_p * total_, [](Vec weights) { return weights; }));
    }
    return draw(choice.uniform * total_);
  }

 private:
  static constexpr int kBins = 256;
  static constexpr int64_t kGroupVecs = 16;  // sums are single precision within a group, and double between groups

  INLINE Vec logit(int64_t i) const { return load_up_to(size_ - i * kWidth, logits_ + i * kWidth, -INFINITY); }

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

  // The logit at which the tokens' amounts first add up to `wanted`, going from the best down. A histogram narrows it
  // to one bin, and only that bin is sorted.
  template <class Function>
  float cutoff(double wanted, Function amounts_of) const {
    const Vec floor = broadcast(floor_), scale = broadcast((kBins - 1) / std::max(peak_ - floor_, 1e-30f));
    const auto places = [&](int64_t i) { return smaller((broadcast(peak_) - logit(i)) * scale, broadcast(kBins)); };

    float bins[kBins + 1][kWidth] = {};  // one for each lane, so that neighbouring additions don't wait for each other
    for (int64_t i = 0; i < vecs_; i++) {
      if (!any_at_least(logit(i), floor)) continue;
      int32_t bin[kWidth];
      float amounts[kWidth];
      store(bin, truncated(places(i)));
      store(amounts, amounts_of(weights_[i]));
      UNROLL for (int lane = 0; lane < kWidth; lane++) bins[bin[lane]][lane] += amounts[lane];
    }
    int bin = 0;
    for (double amount; bin < kBins && (amount = sum_of(load(bins[bin]))) < wanted; bin++) wanted -= amount;
    if (bin == kBins) return floor_;

    std::vector<std::pair<float, float>> members;
    for (int64_t i = 0; i < vecs_; i++) {
      if (!any_at_least(where_at_least(places(i), broadcast(bin + 1), broadcast(-1), places(i)), broadcast(bin))) continue;
      int32_t bin_of[kWidth];
      float amounts[kWidth];
      store(bin_of, truncated(places(i)));
      store(amounts, amounts_of(weights_[i]));
      for (int lane = 0; lane < kWidth; lane++)
        if (bin_of[lane] == bin) members.emplace_back(logits_[i * kWidth + lane], amounts[lane]);
    }
    std::sort(members.begin(), members.end(), std::greater());
    for (const auto& [value, amount] : members)
      if ((wanted -= amount) <= 0) return value;
    return members.back().first;  // rounding left it a hair short
  }

  // The token whose weight takes the running sum past `target`, in the vocabulary's order.
  int64_t draw(double target) const {
    const double* last = std::lower_bound(group_ends_, group_ends_ + divide_up(vecs_, kGroupVecs), total_);
    const int64_t group = std::upper_bound<const double*>(group_ends_, last, target) - group_ends_;
    const float* weights = reinterpret_cast<const float*>(weights_);
    double sum = group ? group_ends_[group - 1] : 0;
    int64_t chosen = 0;
    for (int64_t token = group * kGroupVecs * kWidth; token < std::min(size_, (group + 1) * kGroupVecs * kWidth); token++) {
      if (weights[token] > 0) chosen = token;
      if ((sum += weights[token]) > target) break;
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
