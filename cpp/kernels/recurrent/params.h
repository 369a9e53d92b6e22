// The arguments of the ops that keep a fixed state for each sequence. recurrent.py in
// tensorrt_llm/_torch/kernels/reference defines them, and the one in kernels/cpu checks and fills these structs.
#pragma once

#include "common/number_formats.h"

namespace tllm {

// One row of the batch. A row without new tokens is padding.
struct StateRow {
  int32_t token_start, new_tokens, past, slot;
  int32_t accepted;  // Of the drafts that wait in the slot.
  int32_t drafts;    // The last new tokens, which may be rejected.
};

struct StateParams {
  uint8_t* states;  // This op's part of each slot.
  int64_t slots, slot_stride, max_drafts;
  const StateRow* table;
  int64_t num_sequences;
  void* out;  // [tokens, width], contiguous.
  DType dtype;
  int64_t tokens, width;

  template <class Function>
  void visit(Function&& f) {
    f("states", states), f("slots", slots), f("slot_stride", slot_stride), f("max_drafts", max_drafts);
    f("table", table), f("num_sequences", num_sequences), f("out", out), f("dtype", dtype), f("tokens", tokens);
    f("width", width);
  }
};

struct ConvParams : StateParams {
  const void* x;        // [tokens, width]
  const float* weight;  // [size, width]
  const float* bias;    // [width], or null.
  int64_t x_stride, size, silu;

  template <class Function>
  void visit(Function&& f) {
    StateParams::visit(f);
    f("x", x), f("weight", weight), f("bias", bias), f("x_stride", x_stride), f("size", size), f("silu", silu);
  }
};

struct ScanParams : StateParams {
  const void *q, *k, *v;  // [tokens, their heads * dim], all with one stride.
  const void* a;          // [tokens, heads * decays]
  const void* b;          // [tokens, heads] for the delta rule. Null for Mamba-2.
  const float* rates;     // [heads]
  const float* a_bias;    // [heads * decays]
  const float* skip;      // [heads], or null.
  DType state_dtype;
  int64_t qkv_stride, a_stride, b_stride, key_heads, heads, key_dim, value_dim, decays;
  double least_step, largest_step;

  template <class Function>
  void visit(Function&& f) {
    StateParams::visit(f);
    f("q", q), f("k", k), f("v", v), f("a", a), f("b", b), f("rates", rates), f("a_bias", a_bias), f("skip", skip);
    f("state_dtype", state_dtype), f("qkv_stride", qkv_stride), f("a_stride", a_stride), f("b_stride", b_stride);
    f("key_heads", key_heads), f("heads", heads), f("key_dim", key_dim), f("value_dim", value_dim);
    f("decays", decays), f("least_step", least_step), f("largest_step", largest_step);
  }
};

constexpr int kConvChannels = 512;  // In one task.

}  // namespace tllm
