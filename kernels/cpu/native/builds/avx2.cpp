// The kernels for x86-64 with AVX2, FMA and F16C, and with or without AVX-VNNI.
#include <immintrin.h>

#include <cstdint>

constexpr int kLanes = 8;
constexpr int kTileRows = 6;  // 12 sums, 2 weights, an input and a mask fill the 16 registers
constexpr int kPairedRows = 2;

typedef float Floats __attribute__((vector_size(32)));
typedef int32_t Ints __attribute__((vector_size(32)));
typedef uint32_t Words __attribute__((vector_size(32)));

inline Floats splat(float value) { return _mm256_set1_ps(value); }
inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline bool any(Ints mask) { return _mm256_movemask_epi8((__m256i)mask); }

inline Floats widen_halves(const uint16_t* at) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)at)); }
inline void store_halves(uint16_t* at, Floats values) {
  _mm_storeu_si128((__m128i*)at, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

inline Ints widen_bytes(const int8_t* at) { return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)at)); }
inline Ints look_up(const int8_t* table, Ints bytes) {
  return (Ints)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)table)), (__m256i)bytes);
}

inline Ints widen_pairs(const int8_t* at) { return (Ints)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i*)at)); }

#define INT16_DOTS
inline void store_shorts(void* at, Ints values) {
  const __m256i all = (__m256i)values;
  _mm_storeu_si128((__m128i*)at, _mm_packs_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1)));
}
inline Ints multiply_add_pairs(int32_t pair, Ints pairs, Ints sums) {
#ifdef __AVXVNNI__
  asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(pairs), "x"(_mm256_set1_epi32(pair)));
#else
  const __m256i products = _mm256_madd_epi16(_mm256_set1_epi32(pair), (__m256i)pairs);
  // Left to itself, the compiler regroups the additions and runs out of registers.
  asm("vpaddd %1, %0, %0" : "+x"(sums) : "x"(products));
#endif
  return sums;
}

#ifdef __AVXVNNI__
#define BYTE_DOTS
inline Ints multiply_add_quads(int32_t quad, Ints codes, Ints sums) {
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(codes), "x"(_mm256_set1_epi32(quad)));
  return sums;
}
#else
#define SHORT_SUMS
inline Ints multiply_quads_to_shorts(int32_t quad, Ints codes) {
  return (Ints)_mm256_maddubs_epi16((__m256i)codes, _mm256_set1_epi32(quad));
}
// The codes' signs go over to the inputs, since one side has to be unsigned.
inline Ints multiply_signed_quads(int32_t quad, Ints codes) {
  const __m256i x = _mm256_sign_epi8(_mm256_set1_epi32(quad), (__m256i)codes);
  return (Ints)_mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)codes), x);
}
inline Ints add_shorts(Ints sums, Ints more) {
  asm("vpaddw %1, %0, %0" : "+x"(sums) : "x"(more));
  return sums;
}
#endif

#include "../module.h"
