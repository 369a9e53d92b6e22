// The SIMD layer for AVX-512 F, BW, DQ and VL, and with VNNI if TLLM_VNNI is set. See portable.h.
#pragma once

#include <immintrin.h>

#include "common/number_formats.h"

namespace tllm::TLLM_PATH {

constexpr int kLanes = 16;

struct Floats {
  __m512 v;
};
struct Words {
  __m512i v;
};
struct Shorts {
  __m512i v;
};

// Into L2, which can wait for more lines at once than L1 can.
TLLM_INLINE void prefetch(const void* p) { _mm_prefetch(static_cast<const char*>(p), _MM_HINT_T1); }

TLLM_INLINE __m128i load16(const void* p) { return _mm_loadu_si128(static_cast<const __m128i*>(p)); }
TLLM_INLINE __m256i load32(const void* p) { return _mm256_loadu_si256(static_cast<const __m256i*>(p)); }

TLLM_INLINE Floats splat(float x) { return {_mm512_set1_ps(x)}; }
TLLM_INLINE Floats load(const float* p) { return {_mm512_loadu_ps(p)}; }
TLLM_INLINE Floats load(const int8_t* p) { return {_mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(load16(p)))}; }
TLLM_INLINE Floats load(const Fp16* p) { return {_mm512_cvtph_ps(load32(p))}; }
TLLM_INLINE Floats load(const Bf16* p) {
  return {_mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(load32(p)), 16))};
}
TLLM_INLINE Floats load(const E4m3* p) {
  const __m256i shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load16(p)), 7);
  return {_mm512_cvtph_ps(_mm256_andnot_si256(_mm256_set1_epi16(0x4000), shifted))};
}
TLLM_INLINE Floats load_positive(const E4m3* p) {
  return {_mm512_cvtph_ps(_mm256_slli_epi16(_mm256_cvtepu8_epi16(load16(p)), 7))};
}
TLLM_INLINE void store(float* p, Floats a) { _mm512_storeu_ps(p, a.v); }

TLLM_INLINE Floats operator+(Floats a, Floats b) { return {_mm512_add_ps(a.v, b.v)}; }
TLLM_INLINE Floats operator-(Floats a, Floats b) { return {_mm512_sub_ps(a.v, b.v)}; }
TLLM_INLINE Floats operator*(Floats a, Floats b) { return {_mm512_mul_ps(a.v, b.v)}; }
TLLM_INLINE Floats operator/(Floats a, Floats b) { return {_mm512_div_ps(a.v, b.v)}; }
TLLM_INLINE Floats fma(Floats a, Floats b, Floats c) { return {_mm512_fmadd_ps(a.v, b.v, c.v)}; }
TLLM_INLINE Floats min(Floats a, Floats b) { return {_mm512_min_ps(a.v, b.v)}; }
TLLM_INLINE Floats max(Floats a, Floats b) { return {_mm512_max_ps(a.v, b.v)}; }
TLLM_INLINE Floats select_less(Floats a, Floats b, Floats x, Floats y) {
  return {_mm512_mask_blend_ps(_mm512_cmp_ps_mask(a.v, b.v, _CMP_LT_OQ), y.v, x.v)};
}
TLLM_INLINE Floats and_bits(Floats a, uint32_t mask) {
  return {_mm512_and_ps(a.v, _mm512_castsi512_ps(_mm512_set1_epi32(static_cast<int>(mask))))};
}
TLLM_INLINE Floats shift_to_exponent(Floats a) {
  return {_mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(a.v), 23))};
}
TLLM_INLINE float sum(Floats a) { return _mm512_reduce_add_ps(a.v); }
TLLM_INLINE float maximum(Floats a) { return _mm512_reduce_max_ps(a.v); }
template <Floats (&kJoin)(Floats, Floats)>
TLLM_INLINE Floats reduce4(Floats a, Floats b, Floats c, Floats d) {
  const Floats ab = kJoin({_mm512_unpacklo_ps(a.v, b.v)}, {_mm512_unpackhi_ps(a.v, b.v)});
  const Floats cd = kJoin({_mm512_unpacklo_ps(c.v, d.v)}, {_mm512_unpackhi_ps(c.v, d.v)});
  const Floats x = kJoin({_mm512_shuffle_ps(ab.v, cd.v, 0x44)}, {_mm512_shuffle_ps(ab.v, cd.v, 0xEE)});
  const Floats y = kJoin(x, {_mm512_shuffle_f32x4(x.v, x.v, 0x4E)});
  return kJoin(y, {_mm512_shuffle_f32x4(y.v, y.v, 0xB1)});
}
TLLM_INLINE Floats sums(Floats a, Floats b, Floats c, Floats d) { return reduce4<operator+ >(a, b, c, d); }
TLLM_INLINE Floats maxima(Floats a, Floats b, Floats c, Floats d) { return reduce4<max>(a, b, c, d); }
TLLM_INLINE void store4(float* p, Floats a) { _mm_storeu_ps(p, _mm512_castps512_ps128(a.v)); }

TLLM_INLINE Words load_words(const void* p) { return {_mm512_loadu_si512(p)}; }
TLLM_INLINE Words interleave_bytes(const uint8_t* p, int stride) {
  // Quarter q first gets bytes 4q to 4q + 3 of each row.
  const __m512i words = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
  const __m512i bytes = _mm512_broadcast_i32x4(_mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
  const auto pair = [&](int j) { return _mm256_set_m128i(load16(p + (j + 1) * stride), load16(p + j * stride)); };
  const __m512i rows = _mm512_inserti64x4(_mm512_castsi256_si512(pair(0)), pair(2), 1);
  return {_mm512_shuffle_epi8(_mm512_permutexvar_epi32(words, rows), bytes)};
}
TLLM_INLINE void store_words(void* p, Words a) { _mm512_storeu_si512(p, a.v); }
TLLM_INLINE Words splat_word(uint32_t x) { return {_mm512_set1_epi32(static_cast<int>(x))}; }

template <int kShift>
TLLM_INLINE Words lookup_nibbles(const int8_t* table, Words a) {
  const __m512i nibbles = _mm512_and_si512(kShift ? _mm512_srli_epi16(a.v, 4) : a.v, _mm512_set1_epi8(15));
  return {_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load16(table)), nibbles)};
}

TLLM_INLINE void transpose_codes(const uint8_t* from, uint8_t* to) {
  const __m512i order = _mm512_broadcast_i32x4(_mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
  const __m512i down = _mm512_setr_epi32(0, 0, 0, 0, 4, 4, 4, 4, 0, 0, 0, 0, 4, 4, 4, 4);
  const __m512i up = _mm512_sub_epi32(_mm512_set1_epi32(4), down), nibble = _mm512_set1_epi8(15);
  const __m512 a = _mm512_castsi512_ps(_mm512_shuffle_epi8(_mm512_loadu_si512(from), order));
  const __m512 b = _mm512_castsi512_ps(_mm512_shuffle_epi8(_mm512_loadu_si512(from + 64), order));
  const auto join = [&](const __m512& low, const __m512& high) {
    return _mm512_or_si512(_mm512_and_si512(nibble, _mm512_srlv_epi32(_mm512_castps_si512(low), down)),
                           _mm512_andnot_si512(nibble, _mm512_sllv_epi32(_mm512_castps_si512(high), up)));
  };
  _mm512_storeu_si512(to, join(_mm512_shuffle_f32x4(a, b, 0x00), _mm512_shuffle_f32x4(a, b, 0x55)));
  _mm512_storeu_si512(to + 64, join(_mm512_shuffle_f32x4(a, b, 0xAA), _mm512_shuffle_f32x4(a, b, 0xFF)));
}

using NibbleTable = Floats;
TLLM_INLINE NibbleTable nibble_table(const int8_t* values) { return load(values); }
constexpr float kNibbleFactor = 1;
TLLM_INLINE void expand_nibbles(const NibbleTable& table, Words a, Floats* out) {
  TLLM_UNROLL
  for (unsigned j = 0; j < 8; ++j) out[j] = {_mm512_permutexvar_ps(j ? _mm512_srli_epi32(a.v, 4 * j) : a.v, table.v)};
}

constexpr bool kWideAccumulator = TLLM_VNNI, kSignedCodes = false;
#if TLLM_VNNI
TLLM_INLINE uint32_t accumulator_word(int start) { return static_cast<uint32_t>(start); }
TLLM_INLINE uint32_t multiplier_word(int multiplier) { return static_cast<uint32_t>(multiplier); }
TLLM_INLINE Words dot_keys(Words acc, Words codes, Words query) {
  return {_mm512_dpbusd_epi32(acc.v, codes.v, query.v)};
}
TLLM_INLINE Floats dot_total(Words acc) { return {_mm512_cvtepi32_ps(acc.v)}; }
#else
TLLM_INLINE uint32_t accumulator_word(int start) { return static_cast<uint16_t>(start); }
TLLM_INLINE uint32_t multiplier_word(int multiplier) { return static_cast<uint32_t>(multiplier) * 0x10001u; }
TLLM_INLINE Words dot_keys(Words acc, Words codes, Words query) {
  return {_mm512_add_epi16(acc.v, _mm512_maddubs_epi16(codes.v, query.v))};
}
TLLM_INLINE Floats dot_total(Words acc) { return {_mm512_cvtepi32_ps(_mm512_madd_epi16(acc.v, _mm512_set1_epi16(1)))}; }
#endif
constexpr int kValueBias = 0;
TLLM_INLINE Words dot_values(Words acc, Words weights, Words codes) { return dot_keys(acc, weights, codes); }
TLLM_INLINE Floats dot_total(Words acc, Words multiplier) {
  return {_mm512_cvtepi32_ps(_mm512_madd_epi16(acc.v, multiplier.v))};
}

TLLM_INLINE Shorts round_to_shorts(const Floats* a) {
  return {_mm512_packs_epi32(_mm512_cvtps_epi32(a[0].v), _mm512_cvtps_epi32(a[1].v))};
}
TLLM_INLINE void store_products(uint32_t* p, const Shorts& a, const Shorts& b) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(p), _mm512_cvtepi16_epi8(_mm512_mulhrs_epi16(a.v, b.v)));
}
constexpr int quad_slot(int quad) { return quad % 4 * 2 + quad / 4; }

}  // namespace tllm::TLLM_PATH
