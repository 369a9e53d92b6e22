// One token's share of each operation in params.h.
#pragma once

#include "common/parallel.h"
#include "common/vector_math.h"
#include "kernels/rows/params.h"

namespace tllm::TLLM_PATH {

// out = x / RMS(x) * weight. `out` may be x, and `spare` has room for `count` floats.
inline void rms_norm(const float* x, int64_t count, DType dtype, const void* weight, double epsilon, float* spare,
                     float* out) {
  Floats squares = splat(0);
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) squares = fma(load(x + i), load(x + i), squares);
  float total = sum(squares);
  for (; i < count; ++i) total += x[i] * x[i];
  const float factor = 1 / sqrtf(total / static_cast<float>(count) + static_cast<float>(epsilon));
  widen(dtype, weight, 0, count, spare);
  for (i = 0; i < count; ++i) out[i] = x[i] * factor * spare[i];
}

inline void norm_row(const NormParams& p, int64_t token) {
  const int64_t width = p.width;
  float *stream = p.stream + token * width, *row = task_scratch().take<float>(2 * width);
  if (p.x) {
    widen(p.dtype, p.x, token * width, width, row);
    for (int64_t i = 0; i < width; ++i) stream[i] += row[i];
  }
  rms_norm(stream, width, p.dtype, p.weight, p.epsilon, row + width, row);
  narrow(row, width, p.dtype, p.out, token * width);
}

inline void rope_row(const RopeParams& p, int64_t token) {
  const int64_t heads = p.heads + p.kv_heads, half = p.rotary / 2;
  const float *cos = p.cos + token * p.rotary, *sin = p.sin + token * p.rotary;
  float* row = task_scratch().take<float>((heads + 1) * p.dim);
  widen(p.dtype, p.out, token * p.width, heads * p.dim, row);
  for (int64_t head = 0; head < heads; ++head) {
    float* x = row + head * p.dim;
    if (p.q_norm) rms_norm(x, p.dim, p.dtype, head < p.heads ? p.q_norm : p.k_norm, p.epsilon, row + heads * p.dim, x);
    for (int64_t i = 0; i < half; ++i) {
      const float first = x[i], second = x[half + i];
      x[i] = first * cos[i] - second * sin[i], x[half + i] = second * cos[i] + first * sin[i];
    }
  }
  narrow(row, heads * p.dim, p.dtype, p.out, token * p.width);
}

inline void gate_row(const GateParams& p, int64_t token) {
  const int64_t padded = (p.width + kLanes - 1) / kLanes * kLanes;
  float *gate = task_scratch().take<float>(2 * padded), *up = gate + padded;
  store(up - kLanes, splat(0)), store(up + padded - kLanes, splat(0));
  widen(p.dtype, p.x, 2 * token * p.width, p.width, gate);
  widen(p.dtype, p.x, (2 * token + 1) * p.width, p.width, up);
  for (int64_t i = 0; i < padded; i += kLanes) {
    const Floats x = load(gate + i);
    store(gate + i, x / (splat(1) + exp2(min(splat(100), x * splat(-kLog2E)))) * load(up + i));
  }
  narrow(gate, p.width, p.dtype, p.out, token * p.width);
}

}  // namespace tllm::TLLM_PATH
