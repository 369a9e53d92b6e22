// Lets the AVX-512 and VNNI layers run on an AVX2 CPU. SIMDe supplies the intrinsics; the few that its 0.7 releases
// lack or misdeclare are made here.
#pragma once

#include <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#define __m512 simde__m512
#define __m512i simde__m512i

namespace emulated {

template <class Part, class Whole>
Part part(const Whole& whole, int index) {
  Part out;
  __builtin_memcpy(&out, reinterpret_cast<const char*>(&whole) + index * sizeof out, sizeof out);
  return out;
}

template <class Result, class Half, class Whole, class Function>
Result by_halves(const Whole& whole, Function f) {
  const decltype(f(Half{})) halves[2] = {f(part<Half>(whole, 0)), f(part<Half>(whole, 1))};
  return part<Result>(halves, 0);
}

template <class Function>
float reduce(const __m512& x, Function f) {
  float result = part<float>(x, 0);
  for (int i = 1; i < 16; ++i) result = f(result, part<float>(x, i));
  return result;
}

inline __m512 shuffle_quarters(const __m512& a, const __m512& b, int order) {
  __m128 quarters[4];
  for (int i = 0; i < 4; ++i) quarters[i] = part<__m128>(i < 2 ? a : b, order >> (2 * i) & 3);
  return part<__m512>(quarters, 0);
}

}  // namespace emulated

#define TLLM_BY_HALVES(Result, Half, f, ...) emulated::by_halves<Result, Half>(__VA_ARGS__, [](Half h) { return f(h); })

#undef _mm512_cvtph_ps
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtps_epi32
#undef _mm512_cvtepi32_ps
#undef _mm512_reduce_add_ps
#undef _mm512_reduce_max_ps
#undef _mm512_shuffle_f32x4
#undef _mm512_madd_epi16
#undef _mm256_dpbusd_avx_epi32
#define _mm512_cvtph_ps(x) TLLM_BY_HALVES(__m512, __m128i, _mm256_cvtph_ps, x)
#define _mm512_cvtepu16_epi32(x) TLLM_BY_HALVES(__m512i, __m128i, _mm256_cvtepu16_epi32, x)
#define _mm512_cvtepi8_epi32(x) \
  emulated::by_halves<__m512i, long long>(x, [](long long h) { return _mm256_cvtepi8_epi32(_mm_cvtsi64_si128(h)); })
#define _mm512_cvtps_epi32(x) TLLM_BY_HALVES(__m512i, __m256, _mm256_cvtps_epi32, x)
#define _mm512_cvtepi32_ps(x) TLLM_BY_HALVES(__m512, __m256i, _mm256_cvtepi32_ps, x)
#define _mm512_reduce_add_ps(x) emulated::reduce(x, [](float l, float r) { return l + r; })
#define _mm512_reduce_max_ps(x) emulated::reduce(x, [](float l, float r) { return l > r ? l : r; })
#define _mm512_shuffle_f32x4 emulated::shuffle_quarters
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
