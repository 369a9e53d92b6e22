// Scalar conversions between float32 and the storage formats. All round to nearest, ties to even.
#pragma once

#include "common/scalar_math.h"

namespace tllm {

struct Bf16 {
  uint16_t bits;
};
struct Fp16 {
  uint16_t bits;
};
struct E4m3 {
  uint8_t bits;
};

// The element type of an activation or a weight. tensorrt_llm/_torch/kernels/cpu/native.py mirrors it.
enum class DType : int64_t { kFloat32, kBfloat16, kFloat16 };

constexpr float kE2m1Max = 6.0f;
constexpr float kE4m3Max = 448.0f;
constexpr float kFp16Overflow = 65520.0f;  // The least that rounds to infinity.
constexpr int kE4m3MaxCode = 0x7E;
// An E4M3 code moved left by 7 bits is a float16 that is this many times too small.
constexpr float kE4m3ShiftFactor = 256.0f;

template <class To, class From>
TLLM_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// The code of |x| in a small float format, saturating at `limit`. |x| must not be NaN.
template <int kMantissaBits, int kBias>
TLLM_INLINE uint32_t encode_magnitude(float x, float limit) {
  constexpr int kDropped = 23 - kMantissaBits;
  constexpr uint32_t kSmallestNormal = uint32_t{128 - kBias} << 23;
  const float magnitude = fabsf(x) < limit ? fabsf(x) : limit;
  const uint32_t bits = bit_cast<uint32_t>(magnitude);
  // Adding a float whose last place is one subnormal step lets the FPU do the rounding.
  constexpr uint32_t kMagic = kSmallestNormal + (uint32_t{kDropped} << 23);
  const uint32_t subnormal = bit_cast<uint32_t>(magnitude + bit_cast<float>(kMagic)) - kMagic;
  const uint32_t rounded = bits + (1u << (kDropped - 1)) - 1 + ((bits >> kDropped) & 1);
  return bits < kSmallestNormal ? subnormal : (rounded - (uint32_t{127 - kBias} << 23)) >> kDropped;
}

TLLM_INLINE float to_float(float x) { return x; }

TLLM_INLINE float to_float(int8_t x) { return x; }

TLLM_INLINE float to_float(Bf16 x) { return bit_cast<float>(uint32_t{x.bits} << 16); }

TLLM_INLINE float to_float(Fp16 x) {
  const uint32_t magnitude = x.bits & 0x7FFFu;
  const uint32_t normal = (magnitude << 13) + ((magnitude >= 0x7C00u ? 224u : 112u) << 23);
  const uint32_t subnormal = bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24f);
  return bit_cast<float>((magnitude < 0x400u ? subnormal : normal) | (uint32_t{x.bits & 0x8000u} << 16));
}

TLLM_INLINE bool is_nan(E4m3 x) { return (x.bits & 0x7F) == 0x7F; }

// The two NaN codes read as ±480, as they do in the SIMD layers. Whoever may meet one asks `is_nan`.
TLLM_INLINE float to_float(E4m3 x) {
  const auto half = static_cast<uint16_t>((x.bits & 0x80) << 8 | (x.bits & 0x7F) << 7);
  return to_float(Fp16{half}) * kE4m3ShiftFactor;
}

// E4M3 has no infinity, and saturates.
template <class T>
TLLM_INLINE T from_float(float x);

template <>
TLLM_INLINE float from_float<float>(float x) {
  return x;
}

template <>
TLLM_INLINE Bf16 from_float<Bf16>(float x) {
  const uint32_t bits = bit_cast<uint32_t>(x);
  return {static_cast<uint16_t>(x != x ? 0x7FC0u : (bits + 0x7FFFu + ((bits >> 16) & 1)) >> 16)};
}

template <>
TLLM_INLINE Fp16 from_float<Fp16>(float x) {
  const uint32_t sign = (bit_cast<uint32_t>(x) >> 16) & 0x8000u;
  return {static_cast<uint16_t>(x != x ? 0x7E00u : sign | encode_magnitude<10, 15>(x, 0x1p16f))};
}

template <>
TLLM_INLINE E4m3 from_float<E4m3>(float x) {
  const uint32_t sign = (bit_cast<uint32_t>(x) >> 24) & 0x80u;
  return {static_cast<uint8_t>(x != x ? 0x7Fu : sign | encode_magnitude<3, 7>(x, kE4m3Max))};
}

// Twice the value of each E2M1 code, which is an integer.
constexpr int8_t kE2m1Doubled[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

// Calls f with a value of the element type that `dtype` names.
template <class Function>
TLLM_INLINE void with_dtype(DType dtype, Function f) {
  switch (dtype) {
    case DType::kFloat32:
      return f(float{});
    case DType::kBfloat16:
      return f(Bf16{});
    case DType::kFloat16:
      return f(Fp16{});
  }
}

}  // namespace tllm
