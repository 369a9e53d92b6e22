// A product on weights that stay in their stored type and are widened in registers.
#pragma once

#include "common/products.h"
#include "kernels/gemm/params.h"

namespace tllm::TLLM_PATH {

// In all of these, x is the block of inputs from `token` on, as floats.
inline void widen_inputs(const LinearParams& p, int64_t token, float* x) {
  const int64_t count = lesser<int64_t>(kLinearTokens, p.tokens - token) * p.in_features;
  widen(p.dtype, p.x, token * p.in_features, count, x);
}

template <class T>
void linear_block(const LinearParams& p, const float* x, int64_t token, int64_t feature) {
  const int64_t dim = p.in_features;
  const int tokens = static_cast<int>(lesser<int64_t>(kLinearTokens, p.tokens - token));
  const int features = static_cast<int>(lesser<int64_t>(kLinearFeatures, p.out_features - feature));
  // Rows go four at a time. A last four that would pass the end starts earlier, at most in the 4 spare columns.
  constexpr int kSpare = 4, kStride = kSpare + kLinearFeatures;
  float sums[kLinearTokens][kStride];
  for (int f = 0; f < features; f += 4) {
    const int at = lesser(f, features - 4);
    const T* rows = static_cast<const T*>(p.weight) + (feature + at) * dim;
    const T* ahead = feature + at + 8 <= p.out_features ? rows + 4 * dim : rows;
    for_chunks<3>(tokens, [&](auto count, int t) {
      dot_four_rows<count>(rows, x + t * dim, dim, &sums[t][kSpare + at], kStride, ahead);
    });
  }
  for (int t = 0; t < tokens; ++t) {
    float* row = &sums[t][kSpare];
    for (int f = 0; p.bias && f < features; ++f) row[f] += to_float(static_cast<const T*>(p.bias)[feature + f]);
    narrow(row, features, static_cast<T*>(p.out) + (token + t) * p.out_features + feature);
  }
}

inline void linear(const LinearParams& p, const float* x, int64_t token, int64_t feature) {
  with_dtype(p.dtype, [&](auto type) { linear_block<decltype(type)>(p, x, token, feature); });
}

}  // namespace tllm::TLLM_PATH
