// The SIMD layer for AArch64 NEON with the dot-product extension. See portable.h.
#pragma once

#include <arm_neon.h>

#include "common/number_formats.h"

namespace tllm::TLLM_PATH {

constexpr int kLanes = 4;

struct Floats {
  float32x4_t v;
};
struct Words {
  uint32x4_t v;
};
struct Shorts {
  int16x8_t v[4];
};

TLLM_INLINE void prefetch(const void* p) { __builtin_prefetch(p); }

TLLM_INLINE uint8x8_t load4(const void* p) {
  uint32_t word;
  memcpy(&word, p, sizeof word);
  return vreinterpret_u8_u32(vdup_n_u32(word));
}
TLLM_INLINE uint16x4_t load8(const void* p) { return vreinterpret_u16_u8(vld1_u8(static_cast<const uint8_t*>(p))); }
TLLM_INLINE Floats from_halves(uint16x4_t bits) { return {vcvt_f32_f16(vreinterpret_f16_u16(bits))}; }

TLLM_INLINE Floats splat(float x) { return {vdupq_n_f32(x)}; }
TLLM_INLINE Floats load(const float* p) { return {vld1q_f32(p)}; }
TLLM_INLINE Floats load(const int8_t* p) {
  return {vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_u8(load4(p))))))};
}
TLLM_INLINE Floats load(const Fp16* p) { return from_halves(load8(p)); }
TLLM_INLINE Floats load(const Bf16* p) { return {vreinterpretq_f32_u32(vshll_n_u16(load8(p), 16))}; }
TLLM_INLINE Floats load(const E4m3* p) {
  const int16x4_t shifted = vget_low_s16(vshll_n_s8(vreinterpret_s8_u8(load4(p)), 7));
  return from_halves(vbic_u16(vreinterpret_u16_s16(shifted), vdup_n_u16(0x4000)));
}
TLLM_INLINE Floats load_positive(const E4m3* p) { return from_halves(vget_low_u16(vshll_n_u8(load4(p), 7))); }
TLLM_INLINE void store(float* p, Floats a) { vst1q_f32(p, a.v); }

TLLM_INLINE Floats operator+(Floats a, Floats b) { return {vaddq_f32(a.v, b.v)}; }
TLLM_INLINE Floats operator-(Floats a, Floats b) { return {vsubq_f32(a.v, b.v)}; }
TLLM_INLINE Floats operator*(Floats a, Floats b) { return {vmulq_f32(a.v, b.v)}; }
TLLM_INLINE Floats operator/(Floats a, Floats b) { return {vdivq_f32(a.v, b.v)}; }
TLLM_INLINE Floats fma(Floats a, Floats b, Floats c) { return {vfmaq_f32(c.v, a.v, b.v)}; }
TLLM_INLINE Floats min(Floats a, Floats b) { return {vminq_f32(a.v, b.v)}; }
TLLM_INLINE Floats max(Floats a, Floats b) { return {vmaxq_f32(a.v, b.v)}; }
TLLM_INLINE Floats select_less(Floats a, Floats b, Floats x, Floats y) {
  return {vbslq_f32(vcltq_f32(a.v, b.v), x.v, y.v)};
}
TLLM_INLINE Floats and_bits(Floats a, uint32_t mask) {
  return {vreinterpretq_f32_u32(vandq_u32(vreinterpretq_u32_f32(a.v), vdupq_n_u32(mask)))};
}
TLLM_INLINE Floats shift_to_exponent(Floats a) {
  return {vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(a.v), 23))};
}
TLLM_INLINE float sum(Floats a) { return vaddvq_f32(a.v); }
TLLM_INLINE float maximum(Floats a) { return vmaxvq_f32(a.v); }
TLLM_INLINE Floats sums(Floats a, Floats b, Floats c, Floats d) {
  return {vpaddq_f32(vpaddq_f32(a.v, b.v), vpaddq_f32(c.v, d.v))};
}
TLLM_INLINE Floats maxima(Floats a, Floats b, Floats c, Floats d) {
  return {vpmaxq_f32(vpmaxq_f32(a.v, b.v), vpmaxq_f32(c.v, d.v))};
}
TLLM_INLINE void store4(float* p, Floats a) { store(p, a); }

TLLM_INLINE uint8x16_t as_unsigned(Words a) { return vreinterpretq_u8_u32(a.v); }
TLLM_INLINE int8x16_t as_signed(Words a) { return vreinterpretq_s8_u32(a.v); }

TLLM_INLINE Words load_words(const void* p) { return {vreinterpretq_u32_u8(vld1q_u8(static_cast<const uint8_t*>(p)))}; }
TLLM_INLINE Words interleave_bytes(const uint8_t* p, int stride) {
  constexpr uint8_t kOrder[16] = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  uint8_t rows[16];
  for (int j = 0; j < 4; ++j) memcpy(rows + 4 * j, p + j * stride, 4);
  return {vreinterpretq_u32_u8(vqtbl1q_u8(vld1q_u8(rows), vld1q_u8(kOrder)))};
}
TLLM_INLINE void store_words(void* p, Words a) { vst1q_u8(static_cast<uint8_t*>(p), as_unsigned(a)); }
TLLM_INLINE Words splat_word(uint32_t x) { return {vdupq_n_u32(x)}; }

template <int kShift>
TLLM_INLINE Words lookup_nibbles(const int8_t* table, Words a) {
  const uint8x16_t nibbles = kShift ? vshrq_n_u8(as_unsigned(a), 4) : vandq_u8(as_unsigned(a), vdupq_n_u8(15));
  return {vreinterpretq_u32_s8(vqtbl1q_s8(vld1q_s8(table), nibbles))};
}

TLLM_INLINE void transpose_codes(const uint8_t* from, uint8_t* to) {
  static constexpr uint8_t kOrder[16] = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  TLLM_UNROLL
  for (int i = 0; i < 4; ++i) {
    const uint8x16_t low = vqtbl1q_u8(vld1q_u8(from + 32 * i), vld1q_u8(kOrder));
    const uint8x16_t high = vqtbl1q_u8(vld1q_u8(from + 32 * i + 16), vld1q_u8(kOrder));
    vst1q_u8(to + i % 2 * 64 + i / 2 * 32, vsliq_n_u8(low, high, 4));
    vst1q_u8(to + i % 2 * 64 + i / 2 * 32 + 16, vsriq_n_u8(high, low, 4));
  }
}

using NibbleTable = const int8_t*;
TLLM_INLINE NibbleTable nibble_table(const int8_t* values) { return values; }
// One lookup moves a byte to the top of its word, where it has the right sign.
constexpr float kNibbleFactor = 0x1p24f;
TLLM_INLINE void expand_nibbles(NibbleTable table, Words a, Floats* out) {
  const Words bytes[2] = {lookup_nibbles<0>(table, a), lookup_nibbles<4>(table, a)};
  static constexpr uint32_t kFirst[4] = {0x00808080, 0x04808080, 0x08808080, 0x0C808080};
  TLLM_UNROLL
  for (int j = 0; j < 8; ++j) {
    const uint8x16_t order = as_unsigned({vaddq_u32(vld1q_u32(kFirst), vdupq_n_u32(j / 2 << 24))});
    out[j] = {vcvtq_f32_s32(vreinterpretq_s32_s8(vqtbl1q_s8(as_signed(bytes[j % 2]), order)))};
  }
}

constexpr bool kWideAccumulator = true, kSignedCodes = true;
TLLM_INLINE uint32_t accumulator_word(int start) { return static_cast<uint32_t>(start); }
TLLM_INLINE uint32_t multiplier_word(int multiplier) { return static_cast<uint32_t>(multiplier); }
TLLM_INLINE Words dot_keys(Words acc, Words codes, Words query) {
  return {vreinterpretq_u32_s32(vdotq_s32(vreinterpretq_s32_u32(acc.v), as_signed(codes), as_signed(query)))};
}
#ifdef __ARM_FEATURE_MATMUL_INT8
// Two tokens' dot products with four rows' codes, over 8 bytes, in two matrix instructions.
#define TLLM_DOT_PAIRS
struct PairDots {
  int32x4_t v[2];  // Each is [token][2 rows].
};
struct PairCodes {
  int8x16_t v[2];  // Each is [2 rows][8 bytes].
};
TLLM_INLINE PairDots pair_dots(uint32_t first_start, uint32_t second_start) {
  const int32x4_t start = vreinterpretq_s32_u32(vcombine_u32(vdup_n_u32(first_start), vdup_n_u32(second_start)));
  return {{start, start}};
}
TLLM_INLINE PairCodes pair_codes(Words first, Words second) {
  return {{as_signed({vzip1q_u32(first.v, second.v)}), as_signed({vzip2q_u32(first.v, second.v)})}};
}
TLLM_INLINE PairDots dot_pairs(PairDots acc, PairCodes codes, const uint32_t* first, const uint32_t* second) {
  const int8x16_t inputs = as_signed({vcombine_u32(vld1_u32(first), vld1_u32(second))});
  return {{vmmlaq_s32(acc.v[0], inputs, codes.v[0]), vmmlaq_s32(acc.v[1], inputs, codes.v[1])}};
}
TLLM_INLINE Words dots_of(PairDots acc, int token) {
  const uint64x2_t low = vreinterpretq_u64_s32(acc.v[0]), high = vreinterpretq_u64_s32(acc.v[1]);
  return {vreinterpretq_u32_u64(token ? vzip2q_u64(low, high) : vzip1q_u64(low, high))};
}
#endif
// A product of unsigned and signed bytes needs a later extension, so the codes are made unsigned.
constexpr int kValueBias = 12;
TLLM_INLINE Words dot_values(Words acc, Words weights, Words codes) {
  return {vdotq_u32(acc.v, as_unsigned(weights), as_unsigned(codes))};
}
TLLM_INLINE Floats dot_total(Words acc) { return {vcvtq_f32_s32(vreinterpretq_s32_u32(acc.v))}; }
TLLM_INLINE Floats dot_total(Words acc, Words multiplier) { return dot_total({vmulq_u32(acc.v, multiplier.v)}); }

TLLM_INLINE Shorts round_to_shorts(const Floats* a) {
  Shorts out;
  for (int i = 0; i < 4; ++i) {
    out.v[i] = vqmovn_high_s32(vqmovn_s32(vcvtnq_s32_f32(a[2 * i].v)), vcvtnq_s32_f32(a[2 * i + 1].v));
  }
  return out;
}
TLLM_INLINE void store_products(uint32_t* p, const Shorts& a, const Shorts& b) {
  for (int i = 0; i < 4; i += 2) {
    const uint8x8_t low = vqmovun_s16(vqrdmulhq_s16(a.v[i], b.v[i]));
    vst1q_u32(p + 2 * i, vreinterpretq_u32_u8(vqmovun_high_s16(low, vqrdmulhq_s16(a.v[i + 1], b.v[i + 1]))));
  }
}
constexpr int quad_slot(int quad) { return quad; }

}  // namespace tllm::TLLM_PATH
