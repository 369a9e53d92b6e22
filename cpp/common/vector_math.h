// Float routines written once on top of the SIMD layer that TLLM_SIMD_HEADER names.
#pragma once

#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>

#include TLLM_SIMD_HEADER

namespace tllm::TLLM_PATH {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr int kCacheLine = 64;

TLLM_INLINE int64_t whole_vectors(int64_t count) { return (count + kLanes - 1) / kLanes * kLanes; }

TLLM_INLINE Floats abs(Floats x) { return and_bits(x, 0x7FFFFFFFu); }

TLLM_INLINE void store_sums(float* p, Floats a, Floats b, Floats c, Floats d) { store4(p, sums(a, b, c, d)); }

// Calls for consecutive pieces of memory together prefetch all of it.
template <int kBytes>
TLLM_INLINE void prefetch_bytes(const void* start) {
  TLLM_UNROLL
  for (int at = 0; at < kBytes; at += kCacheLine) prefetch(static_cast<const char*>(start) + at);
}

// start, start + 1, ...
TLLM_INLINE Floats ramp(int start) {
  static constexpr float kSteps[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load(kSteps) + splat(static_cast<float>(start));
}

// x where begin <= position < end, else `other`.
TLLM_INLINE Floats select_range(Floats position, Floats begin, Floats end, Floats x, Floats other) {
  return select_less(position, begin, other, select_less(position, end, x, other));
}

// 2^x for x < 128, within 2e-7, or 1e-4 if kRough. It is exactly 0 from -127 down, so a masked weight vanishes.
template <bool kRough = false>
TLLM_INLINE Floats exp2(Floats x) {
  const Floats magic = splat(0x1.8p23f + 127);  // The sum's low bits are round(x) plus the exponent bias.
  x = max(splat(-127), x);
  const Floats rounded = x + magic;
  const Floats f = x - (rounded - magic);
  Floats p;
  if constexpr (kRough) {
    p = fma(fma(splat(5.500893e-2f), f, splat(2.4221097e-1f)), f, splat(6.9328293e-1f));
  } else {
    p = fma(fma(splat(1.326472727e-3f), f, splat(9.671513054e-3f)), f, splat(5.550733747e-2f));
    p = fma(fma(p, f, splat(2.402224208e-1f)), f, splat(6.931469776e-1f));
  }
  return fma(p, f, splat(1)) * shift_to_exponent(rounded);
}

TLLM_INLINE Floats sigmoid(Floats x) { return splat(1) / (splat(1) + exp2(min(splat(100), x * splat(-kLog2E)))); }

// cap * tanh(x / cap)
TLLM_INLINE Floats soft_cap(Floats x, float cap) {
  const Floats e = exp2(min(splat(60), x * splat(2 * kLog2E / cap)));
  return splat(cap) * (e - splat(1)) / (e + splat(1));
}

// The largest magnitude among `count` floats, a multiple of kLanes.
TLLM_INLINE float max_magnitude(const float* x, int count) {
  Floats top = abs(load(x));
  for (int i = kLanes; i < count; i += kLanes) top = max(top, abs(load(x + i)));
  return maximum(top);
}

// Whether all of `count` floats, a multiple of kLanes, have a magnitude under `limit`. NaN has not.
TLLM_INLINE bool all_under(const float* x, int count, float limit) {
  Floats over = splat(0);
  for (int i = 0; i < count; i += kLanes) over = select_less(abs(load(x + i)), splat(limit), over, splat(1));
  return sum(over) == 0;
}

// Converts `count` values to float and multiplies them by `factor`.
template <class T>
TLLM_INLINE void widen(const T* from, int64_t count, float* to, float factor = 1) {
  const Floats scale = splat(std::is_same_v<T, E4m3> ? factor * kE4m3ShiftFactor : factor);
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) store(to + i, load(from + i) * scale);
  for (; i < count; ++i) to[i] = to_float(from[i]) * factor;
}

template <class T>
TLLM_INLINE void narrow(const float* from, int64_t count, T* to) {
  for (int64_t i = 0; i < count; ++i) to[i] = from_float<T>(from[i]);
}

// `widen` and `narrow` for elements [offset, offset + count) of a tensor whose type is known only at run time.
inline void widen(DType dtype, const void* from, int64_t offset, int64_t count, float* to) {
  with_dtype(dtype, [&](auto type) { widen(static_cast<const decltype(type)*>(from) + offset, count, to); });
}
inline void narrow(const float* from, int64_t count, DType dtype, void* to, int64_t offset) {
  with_dtype(dtype, [&](auto type) { narrow(from, count, static_cast<decltype(type)*>(to) + offset); });
}

}  // namespace tllm::TLLM_PATH
