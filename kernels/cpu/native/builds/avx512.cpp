// The kernels for x86-64 with AVX-512 (F, BW, DQ and VL), and with or without VNNI and BF16.
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // GCC 12 sees that in its own intrinsics
#endif
#include <immintrin.h>

#include <cstdint>

constexpr int kLanes = 16;
constexpr int kTileRows = 14;  // by two panels: 28 sums, 2 weights, an input and a mask fill the 32 registers
constexpr int kPairedRows = 14;

typedef float Floats __attribute__((vector_size(64)));
typedef int32_t Ints __attribute__((vector_size(64)));
typedef uint32_t Words __attribute__((vector_size(64)));

inline Floats splat(float value) { return _mm512_set1_ps(value); }
inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline bool any(Ints mask) { return _mm512_movepi32_mask((__m512i)mask); }

// An input that the multiplier reads from memory itself saves an instruction but costs a load. Doing so in half of the
// rows balances the two, which compilers don't.
inline Floats multiply_add_input(int row, const float& input, Floats weights, Floats sums) {
  if (row % 4 < 2) asm("vfmadd231ps %2%{1to16%}, %1, %0" : "+v"(sums) : "v"(weights), "m"(input));
  else asm("vfmadd231ps %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(splat(input)));
  return sums;
}

inline Floats widen_halves(const uint16_t* at) { return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i*)at)); }
inline void store_halves(uint16_t* at, Floats values) {
  _mm256_storeu_si256((__m256i*)at, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

inline Ints widen_bytes(const int8_t* at) { return (Ints)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i*)at)); }
inline Ints look_up(const int8_t* table, Ints bytes) {
  return (Ints)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i*)table)), (__m512i)bytes);
}

inline Ints widen_pairs(const int8_t* at) { return (Ints)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i*)at)); }

#define INT16_DOTS
inline void store_shorts(void* at, Ints values) {
  _mm256_storeu_si256((__m256i*)at, _mm512_cvtsepi32_epi16((__m512i)values));
}
inline Ints multiply_add_pairs(int32_t pair, Ints pairs, Ints sums) {
#ifdef __AVX512VNNI__
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(pairs), "v"(_mm512_set1_epi32(pair)));
#else
  const __m512i products = _mm512_madd_epi16(_mm512_set1_epi32(pair), (__m512i)pairs);
  // Left to itself, the compiler regroups the additions and runs out of registers.
  asm("vpaddd %1, %0, %0" : "+v"(sums) : "v"(products));
#endif
  return sums;
}

#ifdef __AVX512VNNI__
#define BYTE_DOTS
inline Ints multiply_add_quads(int32_t quad, Ints codes, Ints sums) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(_mm512_set1_epi32(quad)));
  return sums;
}
#else
#define SHORT_SUMS
inline Ints multiply_quads_to_shorts(int32_t quad, Ints codes) {
  return (Ints)_mm512_maddubs_epi16((__m512i)codes, _mm512_set1_epi32(quad));
}
// The codes' signs go over to the inputs, since one side has to be unsigned.
inline Ints multiply_signed_quads(int32_t quad, Ints codes) {
  const __m512i x = _mm512_set1_epi32(quad);
  const __m512i flipped = _mm512_mask_sub_epi8(x, _mm512_movepi8_mask((__m512i)codes), _mm512_setzero_si512(), x);
  return (Ints)_mm512_maddubs_epi16(_mm512_abs_epi8((__m512i)codes), flipped);
}
inline Ints add_shorts(Ints sums, Ints more) {
  asm("vpaddw %1, %0, %0" : "+v"(sums) : "v"(more));
  return sums;
}
#endif

#ifdef __AVX512BF16__
#define BFLOAT16_DOTS
inline void store_bfloat16s(uint16_t* at, Floats values) {
  _mm256_storeu_si256((__m256i*)at, (__m256i)_mm512_cvtneps_pbh(values));
}
inline Floats multiply_add_bfloat16s(uint32_t pair, Words pairs, Floats sums) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(pairs), "v"(_mm512_set1_epi32(pair)));
  return sums;
}
#endif

#include "../module.h"
