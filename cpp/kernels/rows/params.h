// The arguments of what a layer does to each token between its products. tensorrt_llm/_torch/kernels/cpu/rows.py checks and
// fills them. All tensors are contiguous, and all arithmetic is in float32.
#pragma once

#include "common/number_formats.h"

namespace tllm {

// stream += x, and then out = RMSNorm(stream).
struct NormParams {
  float* stream;       // [tokens, width]
  const void* x;       // The same in `dtype`, or null.
  const void* weight;  // [width]
  void* out;           // [tokens, width]
  DType dtype;
  int64_t tokens, width;
  double epsilon;

  template <class Function>
  void visit(Function&& f) {
    f("stream", stream), f("x", x), f("weight", weight), f("out", out), f("dtype", dtype), f("tokens", tokens);
    f("width", width), f("epsilon", epsilon);
  }
};

// In place on the query and key heads that begin each row: an optional RMSNorm, and then RoPE.
struct RopeParams {
  void* out;                    // [tokens, width]
  const float *cos, *sin;       // [tokens, rotary]. Channel i pairs with i + rotary / 2.
  const void *q_norm, *k_norm;  // [dim], or both null.
  DType dtype;
  int64_t tokens, width, heads, kv_heads, dim, rotary;
  double epsilon;

  template <class Function>
  void visit(Function&& f) {
    f("out", out), f("cos", cos), f("sin", sin), f("q_norm", q_norm), f("k_norm", k_norm), f("dtype", dtype);
    f("tokens", tokens), f("width", width), f("heads", heads), f("kv_heads", kv_heads), f("dim", dim);
    f("rotary", rotary), f("epsilon", epsilon);
  }
};

// out = SiLU(the first half of x) * its second half.
struct GateParams {
  const void* x;  // [tokens, 2 * width]
  void* out;      // [tokens, width]
  DType dtype;
  int64_t tokens, width;

  template <class Function>
  void visit(Function&& f) {
    f("x", x), f("out", out), f("dtype", dtype), f("tokens", tokens), f("width", width);
  }
};

}  // namespace tllm
