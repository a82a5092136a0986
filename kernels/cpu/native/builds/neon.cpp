// The kernels for 64-bit Arm, where every processor has NEON, with or without its dot and matrix products.
#include <arm_neon.h>

#include <cstdint>

constexpr int kLanes = 4;
constexpr int kTileRows = 5;  // 20 sums, 4 weights and 5 inputs, in 32 registers
constexpr int kPairedRows = 2;

typedef float Floats __attribute__((vector_size(16)));
typedef int32_t Ints __attribute__((vector_size(16)));
typedef uint32_t Words __attribute__((vector_size(16)));

inline Floats splat(float value) { return (Floats)vdupq_n_f32(value); }
inline Floats multiply_add(Floats a, Floats b, Floats c) {
  return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}
inline bool any(Ints mask) { return vmaxvq_u32((uint32x4_t)mask); }

inline Floats widen_halves(const uint16_t* at) { return (Floats)vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(at))); }
inline void store_halves(uint16_t* at, Floats values) {
  vst1_u16(at, vreinterpret_u16_f16(vcvt_f16_f32((float32x4_t)values)));
}

inline Ints widen_bytes(const int8_t* at) { return Ints{at[0], at[1], at[2], at[3]}; }
inline Ints look_up(const int8_t* table, Ints bytes) { return (Ints)vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)bytes); }

// The pairs' first numbers go to the low half, and their second to the high half.
inline Ints widen_pairs(const int8_t* at) {
  const int8x8_t bytes = vld1_s8(at);
  return (Ints)vmovl_s8(vtbl1_s8(bytes, int8x8_t{0, 2, 4, 6, 1, 3, 5, 7}));
}
inline Ints multiply_add_pairs(int32_t pair, Ints pairs, Ints sums) {
  const int16x4_t x = vreinterpret_s16_s32(vdup_n_s32(pair));
  const int32x4_t with_firsts = vmlal_lane_s16((int32x4_t)sums, vget_low_s16((int16x8_t)pairs), x, 0);
  return (Ints)vmlal_high_lane_s16(with_firsts, (int16x8_t)pairs, x, 1);
}

#define SIGNED_CODES
#ifdef __ARM_FEATURE_DOTPROD
#define BYTE_DOTS
inline Ints multiply_add_quads(int32_t quad, Ints codes, Ints sums) {
  return (Ints)vdotq_s32((int32x4_t)sums, (int8x16_t)codes, (int8x16_t)vdupq_n_s32(quad));
}
#else
inline Ints multiply_add_quads(int32_t quad, Ints codes, Ints sums) {
  const int8x16_t x = (int8x16_t)vdupq_n_s32(quad), w = (int8x16_t)codes;
  return (Ints)vpadalq_s16((int32x4_t)sums, vpaddq_s16(vmull_s8(vget_low_s8(w), vget_low_s8(x)), vmull_high_s8(w, x)));
}
#endif

#ifdef __ARM_FEATURE_MATMUL_INT8
#define ROW_PAIRS
// Two steps of two rows at once. `left` has both rows' sums for two of the columns, and `right` for the other two.
inline void multiply_add_row_pair(const int32_t* upper, const int32_t* lower, Ints codes, Ints next_codes, Ints& left,
                                  Ints& right) {
  const int8x16_t x = (int8x16_t)vcombine_s32(vld1_s32(upper), vld1_s32(lower));
  left = (Ints)vmmlaq_s32((int32x4_t)left, x, (int8x16_t)vzip1q_s32((int32x4_t)codes, (int32x4_t)next_codes));
  right = (Ints)vmmlaq_s32((int32x4_t)right, x, (int8x16_t)vzip2q_s32((int32x4_t)codes, (int32x4_t)next_codes));
}
// Afterwards `left` has the upper row's sums, and `right` the lower's.
inline void separate_row_pair(Ints& left, Ints& right) {
  const int64x2_t a = (int64x2_t)left, b = (int64x2_t)right;
  left = (Ints)vzip1q_s64(a, b), right = (Ints)vzip2q_s64(a, b);
}
#endif

#include "../module.h"
