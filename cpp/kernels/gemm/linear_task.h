// A product on weights that stay in their stored type and are widened in registers.
#pragma once

#include "common/parallel.h"
#include "common/products.h"
#include "kernels/gemm/params.h"

namespace tllm::TLLM_PATH {

// In all of these, x is the block of inputs from `token` on, as floats.
inline void widen_inputs(const LinearParams& p, int64_t token, float* x) {
  const int64_t count = lesser<int64_t>(kLinearTokens, p.tokens - token) * p.in_features;
  widen(p.dtype, p.x, token * p.in_features, count, x);
}

template <class T>
TLLM_INLINE void store_features(const LinearParams& p, float* sums, int64_t token, int64_t feature, int features) {
  for (int f = 0; p.bias && f < features; ++f) sums[f] += to_float(static_cast<const T*>(p.bias)[feature + f]);
  narrow(sums, features, static_cast<T*>(p.out) + token * p.out_features + feature);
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
    for_chunks<kTokensAtOnce>(tokens, [&](auto count, int t) {
      dot_four_rows<count>(rows, dim, x + t * dim, dim, &sums[t][kSpare + at], kStride, ahead);
    });
  }
  for (int t = 0; t < tokens; ++t) store_features<T>(p, &sums[t][kSpare], token + t, feature, features);
}

inline void linear(const LinearParams& p, const float* x, int64_t token, int64_t feature) {
  with_dtype(p.dtype, [&](auto type) { linear_block<decltype(type)>(p, x, token, feature); });
}

// For at most kTokensAtOnce tokens, which wait for memory alone. The rows are read as four long streams, which the
// CPU's own prefetcher follows faster than it does four neighbouring rows. `features` is a multiple of 4.
template <class T>
void stream_block(const LinearParams& p, const float* x, int64_t feature, int features) {
  const int64_t dim = p.in_features, quarter = features / 4;
  float sums[kTokensAtOnce][kStreamFeatures];
  for_chunks<kTokensAtOnce>(static_cast<int>(p.tokens), [&](auto count, int) {
    for (int f = 0; f < quarter; ++f) {
      float four[count][4];
      const T* rows = static_cast<const T*>(p.weight) + (feature + f) * dim;
      dot_four_rows<count, false>(rows, quarter * dim, x, dim, four[0], 4, rows);
      for (int i = 0; i < count * 4; ++i) sums[i / 4][i % 4 * quarter + f] = four[i / 4][i % 4];
    }
  });
  for (int t = 0; t < p.tokens; ++t) store_features<T>(p, sums[t], t, feature, features);
}

inline void stream_linear(const LinearParams& p, const float* x, int64_t feature, int features) {
  with_dtype(p.dtype, [&](auto type) { stream_block<decltype(type)>(p, x, feature, features); });
}

inline void head_linear(const HeadLinearParams& p, int64_t head) {
  const int64_t dim = p.in_features, width = p.kept + p.out_features;
  float *x = task_scratch().take<float>(kLinearTokens * (dim + width)), *out = x + kLinearTokens * dim;
  with_dtype(p.dtype, [&](auto type) {
    using T = decltype(type);
    for (int64_t first = 0; first < p.tokens; first += kLinearTokens) {
      const int tokens = static_cast<int>(lesser<int64_t>(kLinearTokens, p.tokens - first));
      for (int t = 0; t < tokens; ++t) {
        const T* row = static_cast<const T*>(p.x) + ((first + t) * p.heads + head) * (p.kept + dim);
        widen(row, p.kept, out + t * width), widen(row + p.kept, dim, x + t * dim);
      }
      for (int64_t f = 0; f < p.out_features; f += 4) {
        const T* rows = static_cast<const T*>(p.weight) + (head * p.out_features + f) * dim;
        for_chunks<kTokensAtOnce>(tokens, [&](auto count, int t) {
          dot_four_rows<count>(rows, dim, x + t * dim, dim, out + t * width + p.kept + f, width, rows + 16 * dim);
        });
      }
      for (int t = 0; t < tokens; ++t) {
        narrow(out + t * width, width, static_cast<T*>(p.out) + ((first + t) * p.heads + head) * width);
      }
    }
  });
}

}  // namespace tllm::TLLM_PATH
