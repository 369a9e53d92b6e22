// The arguments of the ops around the experts' GEMMs. tensorrt_llm/_torch/kernels/reference/moe.py defines them, and
// cpu/moe.py checks and fills these structs. All tensors are contiguous.
#pragma once

#include "common/number_formats.h"

namespace tllm {

struct RouteParams {
  const void* x;         // [tokens, width]: the router's logit for each expert.
  const float* bias;     // [width], or null.
  const float* factors;  // [width], on each expert's weight, or null.
  int64_t* experts;      // [tokens, top_k]
  float* weights;        // [tokens, top_k]
  DType dtype;
  int64_t tokens, width, top_k, groups, top_groups, sigmoid, normalize;
  double scale;

  template <class Function>
  void visit(Function&& f) {
    f("x", x), f("bias", bias), f("factors", factors), f("experts", experts), f("weights", weights), f("dtype", dtype),
        f("tokens", tokens);
    f("width", width), f("top_k", top_k), f("groups", groups), f("top_groups", top_groups), f("sigmoid", sigmoid);
    f("normalize", normalize), f("scale", scale);
  }
};

struct SortParams {
  const int64_t* experts;  // [tokens, top_k]
  int64_t* rows;           // [tokens * top_k]
  int64_t* places;         // [tokens, top_k]
  int64_t* ends;           // [num_experts]
  int64_t tokens, top_k, num_experts;

  template <class Function>
  void visit(Function&& f) {
    f("experts", experts), f("rows", rows), f("places", places), f("ends", ends), f("tokens", tokens);
    f("top_k", top_k), f("num_experts", num_experts);
  }
};

struct CombineParams {
  const void* x;          // [tokens * top_k, width]
  const int64_t* places;  // [tokens, top_k]
  const float* weights;   // [tokens, top_k]
  const void* shared;     // [tokens, width], or null.
  void* out;              // [tokens, width]
  DType dtype;
  int64_t tokens, top_k, width;

  template <class Function>
  void visit(Function&& f) {
    f("x", x), f("places", places), f("weights", weights), f("shared", shared), f("out", out), f("dtype", dtype);
    f("tokens", tokens), f("top_k", top_k), f("width", width);
  }
};

}  // namespace tllm
