// The SIMD layer for AVX2 with FMA and F16C, and with AVX-VNNI if TLLM_VNNI is set. See portable.h.
#pragma once

#include <immintrin.h>

#include "common/number_formats.h"

namespace tllm::TLLM_PATH {

constexpr int kLanes = 8;

struct Floats {
  __m256 v;
};
struct Words {
  __m256i v;
};
struct Shorts {
  __m256i low, high;
};

// Into L2, which can wait for more lines at once than L1 can.
TLLM_INLINE void prefetch(const void* p) { _mm_prefetch(static_cast<const char*>(p), _MM_HINT_T1); }

TLLM_INLINE __m128i load8(const void* p) { return _mm_loadl_epi64(static_cast<const __m128i*>(p)); }
TLLM_INLINE __m128i load16(const void* p) { return _mm_loadu_si128(static_cast<const __m128i*>(p)); }

TLLM_INLINE Floats splat(float x) { return {_mm256_set1_ps(x)}; }
TLLM_INLINE Floats load(const float* p) { return {_mm256_loadu_ps(p)}; }
TLLM_INLINE Floats load(const int8_t* p) { return {_mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(load8(p)))}; }
TLLM_INLINE Floats load(const Fp16* p) { return {_mm256_cvtph_ps(load16(p))}; }
TLLM_INLINE Floats load(const Bf16* p) {
  // The broadcast is part of the load, so this costs one shuffle where widening and shifting cost two.
  const __m256i spread = _mm256_setr_epi16(-1, 0x0100, -1, 0x0302, -1, 0x0504, -1, 0x0706,  //
                                           -1, 0x0908, -1, 0x0B0A, -1, 0x0D0C, -1, 0x0F0E);
  return {_mm256_castsi256_ps(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load16(p)), spread))};
}
TLLM_INLINE Floats load(const E4m3* p) {
  const __m128i shifted = _mm_slli_epi16(_mm_cvtepi8_epi16(load8(p)), 7);
  return {_mm256_cvtph_ps(_mm_andnot_si128(_mm_set1_epi16(0x4000), shifted))};
}
TLLM_INLINE Floats load_positive(const E4m3* p) {
  return {_mm256_cvtph_ps(_mm_slli_epi16(_mm_cvtepu8_epi16(load8(p)), 7))};
}
TLLM_INLINE void store(float* p, Floats a) { _mm256_storeu_ps(p, a.v); }

TLLM_INLINE Floats operator+(Floats a, Floats b) { return {_mm256_add_ps(a.v, b.v)}; }
TLLM_INLINE Floats operator-(Floats a, Floats b) { return {_mm256_sub_ps(a.v, b.v)}; }
TLLM_INLINE Floats operator*(Floats a, Floats b) { return {_mm256_mul_ps(a.v, b.v)}; }
TLLM_INLINE Floats operator/(Floats a, Floats b) { return {_mm256_div_ps(a.v, b.v)}; }
TLLM_INLINE Floats fma(Floats a, Floats b, Floats c) { return {_mm256_fmadd_ps(a.v, b.v, c.v)}; }
TLLM_INLINE Floats min(Floats a, Floats b) { return {_mm256_min_ps(a.v, b.v)}; }
TLLM_INLINE Floats max(Floats a, Floats b) { return {_mm256_max_ps(a.v, b.v)}; }
TLLM_INLINE Floats select_less(Floats a, Floats b, Floats x, Floats y) {
  return {_mm256_blendv_ps(y.v, x.v, _mm256_cmp_ps(a.v, b.v, _CMP_LT_OQ))};
}
TLLM_INLINE Floats and_bits(Floats a, uint32_t mask) {
  return {_mm256_and_ps(a.v, _mm256_castsi256_ps(_mm256_set1_epi32(static_cast<int>(mask))))};
}
TLLM_INLINE Floats shift_to_exponent(Floats a) {
  return {_mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(a.v), 23))};
}
TLLM_INLINE float sum(Floats a) {
  __m128 x = _mm_add_ps(_mm256_castps256_ps128(a.v), _mm256_extractf128_ps(a.v, 1));
  x = _mm_add_ps(x, _mm_movehl_ps(x, x));
  return _mm_cvtss_f32(_mm_add_ss(x, _mm_movehdup_ps(x)));
}
TLLM_INLINE float maximum(Floats a) {
  __m128 x = _mm_max_ps(_mm256_castps256_ps128(a.v), _mm256_extractf128_ps(a.v, 1));
  x = _mm_max_ps(x, _mm_movehl_ps(x, x));
  return _mm_cvtss_f32(_mm_max_ss(x, _mm_movehdup_ps(x)));
}
template <Floats (&kJoin)(Floats, Floats)>
TLLM_INLINE Floats reduce4(Floats a, Floats b, Floats c, Floats d) {
  const Floats ab = kJoin({_mm256_unpacklo_ps(a.v, b.v)}, {_mm256_unpackhi_ps(a.v, b.v)});
  const Floats cd = kJoin({_mm256_unpacklo_ps(c.v, d.v)}, {_mm256_unpackhi_ps(c.v, d.v)});
  const Floats x = kJoin({_mm256_shuffle_ps(ab.v, cd.v, 0x44)}, {_mm256_shuffle_ps(ab.v, cd.v, 0xEE)});
  return kJoin(x, {_mm256_permute2f128_ps(x.v, x.v, 1)});
}
TLLM_INLINE Floats sums(Floats a, Floats b, Floats c, Floats d) { return reduce4<operator+ >(a, b, c, d); }
TLLM_INLINE Floats maxima(Floats a, Floats b, Floats c, Floats d) { return reduce4<max>(a, b, c, d); }
TLLM_INLINE void store4(float* p, Floats a) { _mm_storeu_ps(p, _mm256_castps256_ps128(a.v)); }

TLLM_INLINE Words load_words(const void* p) { return {_mm256_loadu_si256(static_cast<const __m256i*>(p))}; }
TLLM_INLINE Words interleave_bytes(const uint8_t* p, int stride) {
  const auto row = [&](int j) { return _mm_loadl_epi64(reinterpret_cast<const __m128i*>(p + j * stride)); };
  const __m128i low = _mm_unpacklo_epi8(row(0), row(1)), high = _mm_unpacklo_epi8(row(2), row(3));
  return {_mm256_set_m128i(_mm_unpackhi_epi16(low, high), _mm_unpacklo_epi16(low, high))};
}
TLLM_INLINE void store_words(void* p, Words a) { _mm256_storeu_si256(static_cast<__m256i*>(p), a.v); }
TLLM_INLINE Words splat_word(uint32_t x) { return {_mm256_set1_epi32(static_cast<int>(x))}; }

template <int kShift>
TLLM_INLINE Words lookup_nibbles(const int8_t* table, Words a) {
  const __m256i nibbles = _mm256_and_si256(kShift ? _mm256_srli_epi16(a.v, 4) : a.v, _mm256_set1_epi8(15));
  return {_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load16(table)), nibbles)};
}

TLLM_INLINE void transpose_codes(const uint8_t* from, uint8_t* to) {
  const __m256i order =
      _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
  const __m256i down = _mm256_setr_epi32(0, 0, 0, 0, 4, 4, 4, 4), up = _mm256_setr_epi32(4, 4, 4, 4, 0, 0, 0, 0);
  const __m256i nibble = _mm256_set1_epi8(15);
  TLLM_UNROLL
  for (int i = 0; i < 4; ++i) {
    const auto spread = [&](int at) {
      return _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load16(from + at)), order);
    };
    const __m256i low = _mm256_and_si256(nibble, _mm256_srlv_epi32(spread(32 * i), down));
    const __m256i high = _mm256_andnot_si256(nibble, _mm256_sllv_epi32(spread(32 * i + 16), up));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to + i % 2 * 64 + i / 2 * 32), _mm256_or_si256(low, high));
  }
}

using NibbleTable = const int8_t*;
TLLM_INLINE NibbleTable nibble_table(const int8_t* values) { return values; }
// One shuffle moves a byte to the top of its word, where it has the right sign.
constexpr float kNibbleFactor = 0x1p24f;
TLLM_INLINE void expand_nibbles(NibbleTable table, Words a, Floats* out) {
  const Words bytes[2] = {lookup_nibbles<0>(table, a), lookup_nibbles<4>(table, a)};
  const __m256i first = _mm256_broadcastsi128_si256(_mm_setr_epi32(0x00808080, 0x04808080, 0x08808080, 0x0C808080));
  TLLM_UNROLL
  for (int j = 0; j < 8; ++j) {
    const __m256i order = _mm256_add_epi32(first, _mm256_set1_epi32(j / 2 << 24));
    out[j] = {_mm256_cvtepi32_ps(_mm256_shuffle_epi8(bytes[j % 2].v, order))};
  }
}

constexpr bool kWideAccumulator = TLLM_VNNI, kSignedCodes = false;
#if TLLM_VNNI
TLLM_INLINE uint32_t accumulator_word(int start) { return static_cast<uint32_t>(start); }
TLLM_INLINE uint32_t multiplier_word(int multiplier) { return static_cast<uint32_t>(multiplier); }
TLLM_INLINE Words dot_keys(Words acc, Words codes, Words query) {
  return {_mm256_dpbusd_avx_epi32(acc.v, codes.v, query.v)};
}
TLLM_INLINE Floats dot_total(Words acc) { return {_mm256_cvtepi32_ps(acc.v)}; }
#else
TLLM_INLINE uint32_t accumulator_word(int start) { return static_cast<uint16_t>(start); }
TLLM_INLINE uint32_t multiplier_word(int multiplier) { return static_cast<uint32_t>(multiplier) * 0x10001u; }
TLLM_INLINE Words dot_keys(Words acc, Words codes, Words query) {
  acc.v = _mm256_add_epi16(acc.v, _mm256_maddubs_epi16(codes.v, query.v));
  TLLM_KEEP_ORDER(acc.v);
  return acc;
}
TLLM_INLINE Floats dot_total(Words acc) { return {_mm256_cvtepi32_ps(_mm256_madd_epi16(acc.v, _mm256_set1_epi16(1)))}; }
#endif
constexpr int kValueBias = 0;
TLLM_INLINE Words dot_values(Words acc, Words weights, Words codes) { return dot_keys(acc, weights, codes); }
TLLM_INLINE Floats dot_total(Words acc, Words multiplier) {
  return {_mm256_cvtepi32_ps(_mm256_madd_epi16(acc.v, multiplier.v))};
}

TLLM_INLINE Shorts round_to_shorts(const Floats* a) {
  return {_mm256_packs_epi32(_mm256_cvtps_epi32(a[0].v), _mm256_cvtps_epi32(a[1].v)),
          _mm256_packs_epi32(_mm256_cvtps_epi32(a[2].v), _mm256_cvtps_epi32(a[3].v))};
}
TLLM_INLINE void store_products(uint32_t* p, const Shorts& a, const Shorts& b) {
  const __m256i bytes = _mm256_packus_epi16(_mm256_mulhrs_epi16(a.low, b.low), _mm256_mulhrs_epi16(a.high, b.high));
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(p), bytes);
}
constexpr int quad_slot(int quad) { return quad % 2 * 4 + quad / 2; }

}  // namespace tllm::TLLM_PATH
