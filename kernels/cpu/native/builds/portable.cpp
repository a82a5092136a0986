// The kernels for any processor, in the 128-bit vectors that GCC and Clang provide everywhere.
//
// With BYTE_DOTS, INT16_DOTS and BFLOAT16_DOTS it rounds as builds with those instructions do, for any machine to test.
#include <cmath>
#include <cstdint>
#include <cstring>

constexpr int kLanes = 4;
constexpr int kTileRows = 2;  // 8 sums and 4 weights, so that 16 registers suffice
constexpr int kPairedRows = 0;

typedef float Floats __attribute__((vector_size(16)));
typedef int32_t Ints __attribute__((vector_size(16)));
typedef uint32_t Words __attribute__((vector_size(16)));

inline Floats splat(float value) { return Floats{value, value, value, value}; }
inline Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
inline bool any(Ints mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }

// Finite values only: the cache saturates, and weights are finite.
inline Floats widen_halves(const uint16_t* at) {
  typedef uint16_t Halves __attribute__((vector_size(8)));
  Halves halves;
  std::memcpy(&halves, at, sizeof halves);
  const Words bits = __builtin_convertvector(halves, Words);
  const Words magnitude = (bits & 0x7fff) << 13;
  const Floats normal = (Floats)(magnitude + (112u << 23));
  const Floats subnormal = (Floats)(magnitude + (113u << 23)) - 0x1p-14f;
  return (Floats)((Words)(normal < 0x1p-14f ? subnormal : normal) | (bits & 0x8000) << 16);
}

inline uint16_t round_to_half(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  const uint32_t sign = bits >> 16 & 0x8000;
  if (std::fabs(value) < 0x1p-14f) return sign | std::lrint(std::fabs(value) * 0x1p24f);
  const uint32_t magnitude = (bits & 0x7fffffff) - (112u << 23);
  const uint32_t ties_to_even = 0xfff + (magnitude >> 13 & 1);
  return sign | (magnitude + ties_to_even) >> 13;
}

inline void store_halves(uint16_t* at, Floats values) {
  for (int i = 0; i < kLanes; i++) at[i] = round_to_half(values[i]);
}

inline Ints widen_bytes(const int8_t* at) { return Ints{at[0], at[1], at[2], at[3]}; }
__attribute__((noinline)) inline Ints look_up(const int8_t* table, Ints bytes) {
  int8_t each[sizeof bytes];
  std::memcpy(each, &bytes, sizeof bytes);
  for (int8_t& byte : each) byte = table[byte];
  std::memcpy(&bytes, each, sizeof bytes);
  return bytes;
}

inline Ints widen_pairs(const int8_t* at) {
  typedef int8_t Bytes __attribute__((vector_size(8)));
  typedef int16_t Shorts __attribute__((vector_size(16)));
  Bytes bytes;
  std::memcpy(&bytes, at, sizeof bytes);
  return (Ints) __builtin_convertvector(bytes, Shorts);
}

inline void store_shorts(void* at, Ints values) {
  for (int i = 0; i < kLanes; i++) static_cast<int16_t*>(at)[i] = values[i];
}

inline Ints multiply_add_pairs(int32_t pair, Ints pairs, Ints sums) {
  return sums + ((Ints)((Words)pairs << 16) >> 16) * int32_t(int16_t(pair)) + (pairs >> 16) * (pair >> 16);
}

inline Ints multiply_add_quads(int32_t quad, Ints codes, Ints sums) {
  for (int shift = 0; shift < 32; shift += 8) sums += (codes >> shift & 255) * int32_t(int8_t(quad >> shift));
  return sums;
}

inline void store_bfloat16s(uint16_t* at, Floats values) {
  const Words bits = (Words)values, ties_to_even = 0x7fff + (bits >> 16 & 1);
  for (int i = 0; i < kLanes; i++) at[i] = (bits[i] + ties_to_even[i]) >> 16;
}

// The second term goes first, as in vdpbf16ps. Both products are exact.
inline Floats multiply_add_bfloat16s(uint32_t pair, Words pairs, Floats sums) {
  const Words x = Words{} + pair;
  sums += (Floats)(x & 0xffff0000u) * (Floats)(pairs & 0xffff0000u);
  return sums + (Floats)(x << 16) * (Floats)(pairs << 16);
}

#include "../module.h"
