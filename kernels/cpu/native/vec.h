// Sixteen numbers and their arithmetic, built from the registers that each instruction set's file defines.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

constexpr int kWidth = 16;
constexpr int kParts = kWidth / kLanes;
constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits

constexpr int64_t divide_up(int64_t count, int64_t size) { return (count + size - 1) / size; }

template <class Register>
struct Sixteen {
  Register part[kParts];
};

using Vec = Sixteen<Floats>;
using IntVec = Sixteen<Ints>;

template <class Function, class... Vecs>
INLINE auto each(Function function, const Vecs&... vecs) {
  Sixteen<decltype(function(vecs.part[0]...))> result;
  UNROLL for (int i = 0; i < kParts; i++) result.part[i] = function(vecs.part[i]...);
  return result;
}

INLINE Vec broadcast(float value) { return each([=] { return splat(value); }); }
INLINE Vec operator+(Vec a, Vec b) { return each([](Floats x, Floats y) { return x + y; }, a, b); }
INLINE Vec operator-(Vec a, Vec b) { return each([](Floats x, Floats y) { return x - y; }, a, b); }
INLINE Vec operator*(Vec a, Vec b) { return each([](Floats x, Floats y) { return x * y; }, a, b); }
INLINE Vec operator/(Vec a, Vec b) { return each([](Floats x, Floats y) { return x / y; }, a, b); }
INLINE Vec larger(Vec a, Vec b) { return each([](Floats x, Floats y) { return x > y ? x : y; }, a, b); }
INLINE Vec smaller(Vec a, Vec b) { return each([](Floats x, Floats y) { return x < y ? x : y; }, a, b); }
INLINE Vec multiply_add(Vec a, Vec b, Vec c) {
  return each([](Floats x, Floats y, Floats z) { return multiply_add(x, y, z); }, a, b, c);
}

INLINE Vec to_floats(IntVec a) { return each([](Ints x) { return __builtin_convertvector(x, Floats); }, a); }

// `values` where a >= b, and `otherwise` elsewhere.
INLINE Vec where_at_least(Vec a, Vec b, Vec values, Vec otherwise) {
  return each([](Floats x, Floats y, Floats yes, Floats no) { return x >= y ? yes : no; }, a, b, values, otherwise);
}

INLINE bool any_at_least(Vec a, Vec b) {
  Ints mask = {};
  UNROLL for (int i = 0; i < kParts; i++) mask |= a.part[i] >= b.part[i];
  return any(mask);
}

template <class Register>
INLINE Register load_register(const void* at) {
  Register value;
  std::memcpy(&value, at, sizeof value);
  return value;
}

INLINE Vec load(const float* at) {
  Vec result;
  UNROLL for (int i = 0; i < kParts; i++) result.part[i] = load_register<Floats>(at + i * kLanes);
  return result;
}

template <class Number, class Register>
INLINE void store(Number* at, Sixteen<Register> vec) {
  UNROLL for (int i = 0; i < kParts; i++) {
    const Register part = vec.part[i];
    std::memcpy(at + i * kLanes, &part, sizeof part);
  }
}

// A row's tail is padded and goes through the same arithmetic as its body.
INLINE Vec load_up_to(int64_t count, const float* at, float padding = 0) {
  if (__builtin_expect(count >= kWidth, 1)) return load(at);
  float padded[kWidth];
  store(padded, broadcast(padding));
  std::copy_n(at, std::max<int64_t>(count, 0), padded);
  return load(padded);
}

INLINE void store_up_to(int64_t count, float* at, Vec vec) {
  if (__builtin_expect(count >= kWidth, 1)) return store(at, vec);
  float padded[kWidth];
  store(padded, vec);
  std::copy_n(padded, std::max<int64_t>(count, 0), at);
}

template <class Function>
INLINE float reduce(Vec vec, Function combine) {
  float lanes[kWidth];
  store(lanes, vec);
  UNROLL for (int half = kWidth / 2; half > 0; half /= 2)
    UNROLL for (int i = 0; i < half; i++) lanes[i] = combine(lanes[i], lanes[i + half]);
  return lanes[0];
}

INLINE float sum_of(Vec vec) { return reduce(vec, [](float a, float b) { return a + b; }); }
INLINE float largest_of(Vec vec) { return reduce(vec, [](float a, float b) { return a > b ? a : b; }); }

// e^x as 2^n e^r, with |r| <= ln(2) / 2 and a Taylor series for e^r.
INLINE Floats exponential(Floats x) {
  constexpr float kNegligible = -60;  // exactly 0 from here down, which keeps slow subnormals out of later sums
  const Floats bounded = x > 88.0f ? splat(88) : x;
  const Floats shifted = multiply_add(bounded, splat(1.44269504f), splat(kRounder));
  const Floats n = shifted - kRounder;
  // ln(2) in two parts, the first short enough for its product with n to be exact.
  const Floats r = multiply_add(n, splat(-1.42860677e-6f), multiply_add(n, splat(-0x1.62e4p-1f), bounded));
  Floats series = splat(1.0f / 720);
  UNROLL for (float factor : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
    series = multiply_add(series, r, splat(factor));
  const Floats power = (Floats)(((Words)shifted + 127) << 23);
  return x < kNegligible ? splat(0) : series * power;
}

INLINE Vec exponential(Vec x) { return each([](Floats part) { return exponential(part); }, x); }

// Memory that is kept from call to call, in whole cache lines. Its contents are unspecified.
class Scratch {
 public:
  template <class Type>
  Type* take(int64_t count) {
    const size_t lines = divide_up(count * sizeof(Type), sizeof(Line));
    if (lines_.size() < lines) lines_.resize(lines);
    return reinterpret_cast<Type*>(lines_.data());
  }

 private:
  struct alignas(64) Line {
    unsigned char bytes[64];
  };
  std::vector<Line> lines_;
};
