// Small scalar helpers that the CPU and the CUDA kernels share.
#pragma once

#include "common/compiler.h"

namespace tllm {

constexpr float kLog2E = 1.4426950408889634f;

// Both return `a` if either is NaN.
template <class T>
TLLM_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}
template <class T>
TLLM_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T>
TLLM_INLINE constexpr T clamp(T x, T low, T high) {
  return lesser(greater(x, low), high);
}

template <class A, class B>
TLLM_INLINE constexpr int ceil_div(A a, B b) {
  return static_cast<int>((a + b - 1) / b);
}

}  // namespace tllm
