// The arguments of the ops that work on each token by itself. tensorrt_llm/_torch/kernels/reference/rows.py defines
// them, and cpu/rows.py checks and fills these structs. All tensors are contiguous, and all arithmetic is in float32.
#pragma once

#include "common/number_formats.h"

namespace tllm {

struct GatherParams {
  const void* x;        // [source_rows, width] in `dtype`.
  const int64_t* rows;  // [tokens], or null for all rows in order.
  void* out;            // [tokens, width] in `out_dtype`.
  DType dtype, out_dtype;
  int64_t tokens, source_rows, width;
  double scale, soft_cap;  // A cap of 0 is none.

  template <class Function>
  void visit(Function&& f) {
    f("x", x), f("rows", rows), f("out", out), f("dtype", dtype), f("out_dtype", out_dtype), f("tokens", tokens);
    f("source_rows", source_rows), f("width", width), f("scale", scale), f("soft_cap", soft_cap);
  }
};

struct NormParams {
  const float* residual;  // [tokens, width]
  const void* x;          // The same in `dtype`, or null.
  const float* x_weight;  // [width], or null if x is not normalized.
  const float* weight;    // [width], or null if the sum is not normalized.
  float* sum;             // [tokens, width]
  void* out;              // The same in `dtype`.
  DType dtype;
  int64_t tokens, width;
  double x_scale, sum_scale, epsilon;

  template <class Function>
  void visit(Function&& f) {
    f("residual", residual), f("x", x), f("x_weight", x_weight), f("weight", weight), f("sum", sum), f("out", out);
    f("dtype", dtype), f("tokens", tokens), f("width", width), f("x_scale", x_scale), f("sum_scale", sum_scale),
        f("epsilon", epsilon);
  }
};

struct CosSinParams {
  const int64_t* positions;  // [tokens]
  const float* frequencies;  // [width]
  float* out;                // [tokens, 2, width]
  int64_t tokens, width;
  double scale;

  template <class Function>
  void visit(Function&& f) {
    f("positions", positions), f("frequencies", frequencies), f("out", out), f("tokens", tokens), f("width", width);
    f("scale", scale);
  }
};

struct RopeParams {
  const void* x;                 // [tokens, width]: the heads of q, k and v.
  const float* cos_sin;          // [tokens, 2, pairs], or null. Channel i pairs with i + pairs.
  const float *q_norm, *k_norm;  // [q_norm_size] and [k_norm_size], or both null.
  const float* v_norm;           // [dim], or null.
  void *q, *k, *v;
  DType dtype;
  int64_t tokens, width, heads, kv_heads, dim, pairs, q_norm_size, k_norm_size;
  double epsilon;

  template <class Function>
  void visit(Function&& f) {
    f("x", x), f("cos_sin", cos_sin), f("q_norm", q_norm), f("k_norm", k_norm), f("v_norm", v_norm), f("q", q),
        f("k", k), f("v", v);
    f("dtype", dtype), f("tokens", tokens), f("width", width), f("heads", heads), f("kv_heads", kv_heads);
    f("dim", dim), f("pairs", pairs), f("q_norm_size", q_norm_size), f("k_norm_size", k_norm_size);
    f("epsilon", epsilon);
  }
};

enum class Activation : int64_t { kSilu, kGeluTanh, kClampedSwiglu, kSigmoid, kIdentity, kRelu };

struct GateParams {
  const void* x;  // [tokens, 2 * width]
  void* out;      // [tokens, width]
  DType dtype;
  Activation activation;
  int64_t tokens, width;
  double alpha, limit;  // Of kClampedSwiglu.

  template <class Function>
  void visit(Function&& f) {
    f("x", x), f("out", out), f("dtype", dtype), f("activation", activation), f("tokens", tokens), f("width", width);
    f("alpha", alpha), f("limit", limit);
  }
};

struct GatedNormParams {
  const void* x;        // [tokens, width], `x_stride` apart.
  const void* gate;     // [tokens, gate_width], `gate_stride` apart, or null. Its width is x's, or 1.
  const float* weight;  // [width], or null if nothing is normalized.
  void* out;            // [tokens, width]
  DType dtype;
  Activation activation;  // Not kClampedSwiglu.
  int64_t tokens, width, x_stride, gate_stride, gate_width, group, gate_first;
  double epsilon;

  template <class Function>
  void visit(Function&& f) {
    f("x", x), f("gate", gate), f("weight", weight), f("out", out), f("dtype", dtype), f("activation", activation);
    f("tokens", tokens), f("width", width), f("x_stride", x_stride), f("gate_stride", gate_stride);
    f("gate_width", gate_width), f("group", group), f("gate_first", gate_first), f("epsilon", epsilon);
  }
};

struct ColumnsParams {
  const void* x;           // [tokens, source_width]
  const int64_t* columns;  // [width]
  void* out;               // [tokens, width]
  DType dtype;
  int64_t tokens, source_width, width;

  template <class Function>
  void visit(Function&& f) {
    f("x", x), f("columns", columns), f("out", out), f("dtype", dtype), f("tokens", tokens);
    f("source_width", source_width), f("width", width);
  }
};

}  // namespace tllm
