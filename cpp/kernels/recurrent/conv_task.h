// The short causal convolution, for some channels of one sequence.
#pragma once

#include "common/parallel.h"
#include "common/vector_math.h"
#include "kernels/recurrent/params.h"

namespace tllm::TLLM_PATH {

inline void conv(const ConvParams& p, const StateRow& s, int64_t part) {
  const int64_t first = part * kConvChannels, count = lesser<int64_t>(kConvChannels, p.width - first);
  const int64_t history = p.size - 1, rows = p.size + p.max_drafts;
  float* const out = task_scratch().take<float>((1 + rows) * kConvChannels);
  // Input i of the history and the new tokens together. The latest ones take turns in `rows` rows.
  const auto input = [&](int64_t i) { return out + (1 + i % rows) * kConvChannels; };
  const auto stored = [&](int64_t row) {
    return reinterpret_cast<float*>(p.states + s.slot * p.slot_stride) + row * p.width + first;
  };

  for (int64_t i = 0; i < history; ++i) {
    s.past ? memcpy(input(i), stored(s.accepted + i), count * sizeof(float))
           : memset(input(i), 0, count * sizeof(float));
  }
  store(out + whole_vectors(count) - kLanes, splat(0));
  for (int64_t t = 0; t < s.new_tokens; ++t) {
    widen(p.dtype, p.x, (s.token_start + t) * p.x_stride + first, count, input(history + t));
    p.bias ? memcpy(out, p.bias + first, count * sizeof(float)) : memset(out, 0, count * sizeof(float));
    for (int64_t tap = 0; tap < p.size; ++tap) {
      const float *x = input(t + tap), *weight = p.weight + tap * p.width + first;
      for (int64_t c = 0; c < count; ++c) out[c] += x[c] * weight[c];
    }
    for (int64_t c = 0; p.silu && c < count; c += kLanes) store(out + c, load(out + c) * sigmoid(load(out + c)));
    narrow(out, count, p.dtype, p.out, (s.token_start + t) * p.width + first);
  }
  for (int64_t i = 0; i < history + s.drafts; ++i) {
    memcpy(stored(i), input(s.new_tokens - s.drafts + i), count * sizeof(float));
  }
}

}  // namespace tllm::TLLM_PATH
