// Sixteen numbers and their arithmetic, built from the registers that each file in builds/ defines.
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
using WordVec = Sixteen<Words>;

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

INLINE Vec magnitude(Vec a) { return each([](Floats x) { return (Floats)((Words)x & 0x7fffffffu); }, a); }

INLINE Vec to_floats(Vec a) { return a; }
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

template <class Register, class Number>
INLINE Sixteen<Register> load_as(const Number* at) {
  Sixteen<Register> result;
  UNROLL for (int i = 0; i < kParts; i++) result.part[i] = load_register<Register>(at + i * kLanes);
  return result;
}

INLINE Vec load(const float* at) { return load_as<Floats>(at); }

INLINE Vec load_halves(const uint16_t* at) {
  Vec result;
  UNROLL for (int i = 0; i < kParts; i++) result.part[i] = widen_halves(at + i * kLanes);
  return result;
}

INLINE Vec load_bytes(const int8_t* at) {
  IntVec result;
  UNROLL for (int i = 0; i < kParts; i++) result.part[i] = widen_bytes(at + i * kLanes);
  return to_floats(result);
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

// Combines the two halves of the lanes, again and again.
template <class Lanes, class Function>
INLINE float reduce(Lanes lanes, Function combine) {
  if constexpr (sizeof lanes == 4 * sizeof(float)) {
    return combine(combine(lanes[0], lanes[2]), combine(lanes[1], lanes[3]));
  } else {
    typedef float Half __attribute__((vector_size(sizeof(Lanes) / 2)));
    Half halves[2];
    std::memcpy(halves, &lanes, sizeof lanes);
    return reduce(combine(halves[0], halves[1]), combine);
  }
}

template <class Function>
INLINE float reduce(Vec vec, Function combine) {
  UNROLL for (int half = kParts / 2; half > 0; half /= 2)
    UNROLL for (int i = 0; i < half; i++) vec.part[i] = combine(vec.part[i], vec.part[i + half]);
  return reduce(vec.part[0], combine);
}

INLINE float sum_of(Vec vec) { return reduce(vec, [](auto a, auto b) { return a + b; }); }
INLINE float largest_of(Vec vec) { return reduce(vec, [](auto a, auto b) { return a > b ? a : b; }); }

// Stores the integers that are nearest to values * factor, which must fit. Returns them too.
template <class Integer>
INLINE Vec store_rounded(Integer* at, Vec values, float factor) {
  const Vec shifted = multiply_add(values, broadcast(factor), broadcast(kRounder));
  int32_t words[kWidth];
  store(words, shifted);
  std::copy_n(words, kWidth, at);
  return shifted - broadcast(kRounder);
}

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
