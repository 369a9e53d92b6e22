// The arguments of out = x × weightᵀ + bias. tensorrt_llm/_torch/kernels/linear.py checks and fills them.
#pragma once

#include "common/number_formats.h"

namespace tllm {

// All tensors are contiguous and of `dtype`. Products and sums are in float32.
struct LinearParams {
  const void* x;       // [tokens, in_features]
  const void* weight;  // [out_features, in_features]
  const void* bias;    // [out_features], or null.
  void* out;           // [tokens, out_features]
  DType dtype;
  int64_t tokens;
  int64_t in_features;   // A multiple of 16.
  int64_t out_features;  // At least 4.

  template <class Function>
  void visit(Function&& f) {
    f("x", x), f("weight", weight), f("bias", bias), f("out", out), f("dtype", dtype), f("tokens", tokens);
    f("in_features", in_features), f("out_features", out_features);
  }
};

constexpr int kLinearTokens = 48;    // Tokens in one task; their floats should stay in the L2 cache.
constexpr int kLinearFeatures = 64;  // Output features in one task.

}  // namespace tllm
