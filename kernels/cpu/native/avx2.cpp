// The kernels for x86-64 with AVX2, FMA and F16C.
#include <immintrin.h>

#include <cstdint>

constexpr int kLanes = 8;
constexpr int kTileRows = 6;  // 12 sums, 2 weights, an input and a mask fill the 16 registers

typedef float Floats __attribute__((vector_size(32)));
typedef uint32_t Words __attribute__((vector_size(32)));

inline Floats splat(float value) { return _mm256_set1_ps(value); }
inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Floats widen_halves(const uint16_t* at) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)at)); }
inline uint16_t round_to_half(float value) { return _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT); }

#define MODULE_NAME "_avx2"
#define MODULE_INIT PyInit__avx2
#include "module.h"
