// One token's share of each op in params.h.
#pragma once

#include "common/parallel.h"
#include "common/vector_math.h"
#include "kernels/rows/params.h"

namespace tllm::TLLM_PATH {

// out = x / RMS(x) * weight. `out` may be x.
inline void rms_norm(const float* x, int64_t count, const float* weight, double epsilon, float* out) {
  Floats squares = splat(0);
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) squares = fma(load(x + i), load(x + i), squares);
  float total = sum(squares);
  for (; i < count; ++i) total += x[i] * x[i];
  const float factor = 1 / sqrtf(total / static_cast<float>(count) + static_cast<float>(epsilon));
  for (i = 0; i < count; ++i) out[i] = x[i] * factor * weight[i];
}

inline void gather_row(const GatherParams& p, int64_t token) {
  constexpr int64_t kPiece = 1024;  // A row of logits would not fit the L1 cache.
  alignas(kCacheLine) float piece[kPiece];
  const float scale = static_cast<float>(p.scale), cap = static_cast<float>(p.soft_cap);
  for (int64_t at = 0; at < p.width; at += kPiece) {
    const int64_t count = lesser(kPiece, p.width - at);
    store(piece + whole_vectors(count) - kLanes, splat(0));
    widen(p.dtype, p.x, (p.rows ? p.rows[token] : token) * p.width + at, count, piece);
    for (int64_t i = 0; i < count; i += kLanes) {
      const Floats x = load(piece + i) * splat(scale);
      // The cap's own arithmetic would turn NaN into a number.
      store(piece + i, cap > 0 ? select_less(abs(x), splat(kInfinity), soft_cap(x, cap), x) : x);
    }
    narrow(piece, count, p.out_dtype, p.out, token * p.width + at);
  }
}

inline void norm_row(const NormParams& p, int64_t token) {
  const int64_t width = p.width;
  const float *residual = p.residual + token * width, x_scale = static_cast<float>(p.x_scale);
  const float sum_scale = static_cast<float>(p.sum_scale);
  float *total = p.sum + token * width, *row = task_scratch().take<float>(width);
  if (p.x) {
    widen(p.dtype, p.x, token * width, width, row);
    if (p.x_weight) rms_norm(row, width, p.x_weight, p.epsilon, row);
    for (int64_t i = 0; i < width; ++i) total[i] = (residual[i] + row[i] * x_scale) * sum_scale;
  } else {
    widen(residual, width, total, sum_scale);
  }
  if (p.weight) rms_norm(total, width, p.weight, p.epsilon, row);
  narrow(p.weight ? row : total, width, p.dtype, p.out, token * width);
}

inline void cos_sin_row(const CosSinParams& p, int64_t token) {
  float* out = p.out + 2 * token * p.width;
  for (int64_t i = 0; i < p.width; ++i) {
    const float angle = static_cast<float>(p.positions[token]) * p.frequencies[i];
    out[i] = cosf(angle) * static_cast<float>(p.scale), out[p.width + i] = sinf(angle) * static_cast<float>(p.scale);
  }
}

inline void rope_row(const RopeParams& p, int64_t token) {
  const int64_t q_width = p.heads * p.dim, k_width = p.kv_heads * p.dim, pairs = p.pairs;
  float *q = task_scratch().take<float>(p.width), *k = q + q_width, *v = k + k_width;
  widen(p.dtype, p.x, token * p.width, p.width, q);
  if (p.q_norm) {
    for (float* x = q; x < k; x += p.q_norm_size) rms_norm(x, p.q_norm_size, p.q_norm, p.epsilon, x);
    for (float* x = k; x < v; x += p.k_norm_size) rms_norm(x, p.k_norm_size, p.k_norm, p.epsilon, x);
  }
  for (float* x = v; p.v_norm && x < v + k_width; x += p.dim) rms_norm(x, p.dim, p.v_norm, p.epsilon, x);
  for (float* x = q; p.cos_sin && x < v; x += p.dim) {
    const float *cos = p.cos_sin + 2 * token * pairs, *sin = cos + pairs;
    for (int64_t i = 0; i < pairs; ++i) {
      const float first = x[i], second = x[pairs + i];
      x[i] = first * cos[i] - second * sin[i], x[pairs + i] = second * cos[i] + first * sin[i];
    }
  }
  narrow(q, q_width, p.dtype, p.q, token * q_width);
  narrow(k, k_width, p.dtype, p.k, token * k_width);
  narrow(v, k_width, p.dtype, p.v, token * k_width);
}

// `alpha` is kClampedSwiglu's.
TLLM_INLINE Floats activate(Activation activation, Floats x, float alpha = 0) {
  switch (activation) {
    case Activation::kSilu:
      return x * sigmoid(x);
    case Activation::kGeluTanh:
      return x * sigmoid(x * fma(x * splat(1.5957691216f * 0.044715f), x, splat(1.5957691216f)));  // 2 sqrt(2 / pi)
    case Activation::kClampedSwiglu:
      return x * sigmoid(x * splat(alpha));
    case Activation::kSigmoid:
      return fma(x, splat(0), sigmoid(x));  // It keeps a NaN.
    case Activation::kRelu:
      return select_less(x, splat(0), splat(0), x);
    case Activation::kIdentity:
      break;
  }
  return x;
}

inline void gate_row(const GateParams& p, int64_t token) {
  const int64_t width = p.width, padded = whole_vectors(width);
  float *gate = task_scratch().take<float>(4 * padded), *up = gate + padded;
  store(up - kLanes, splat(0)), store(up + padded - kLanes, splat(0));
  if (p.activation == Activation::kClampedSwiglu) {
    float* pairs = up + padded;
    const float limit = static_cast<float>(p.limit);
    widen(p.dtype, p.x, 2 * token * width, 2 * width, pairs);
    for (int64_t i = 0; i < width; ++i) {  // NaN passes these comparisons.
      const float a = pairs[2 * i], b = pairs[2 * i + 1];
      gate[i] = a > limit ? limit : a, up[i] = (b > limit ? limit : b < -limit ? -limit : b) + 1;
    }
  } else {
    widen(p.dtype, p.x, 2 * token * width, width, gate);
    widen(p.dtype, p.x, (2 * token + 1) * width, width, up);
  }
  for (int64_t i = 0; i < padded; i += kLanes) {
    store(gate + i, activate(p.activation, load(gate + i), static_cast<float>(p.alpha)) * load(up + i));
  }
  narrow(gate, width, p.dtype, p.out, token * width);
}

inline void gated_norm_row(const GatedNormParams& p, int64_t token) {
  const int64_t width = p.width, padded = whole_vectors(width);
  float *x = task_scratch().take<float>(2 * padded), *gate = x + padded;
  store(gate - kLanes, splat(0)), store(gate + padded - kLanes, splat(0));
  widen(p.dtype, p.x, token * p.x_stride, width, x);
  const auto normalize = [&] {
    for (int64_t i = 0; p.weight && i < width; i += p.group) rms_norm(x + i, p.group, p.weight + i, p.epsilon, x + i);
  };
  if (!p.gate_first) normalize();
  if (p.gate) {
    widen(p.dtype, p.gate, token * p.gate_stride, p.gate_width, gate);
    for (int64_t i = p.gate_width; i < width; ++i) gate[i] = gate[0];
    for (int64_t i = 0; i < padded; i += kLanes) store(x + i, load(x + i) * activate(p.activation, load(gate + i)));
  }
  if (p.gate_first) normalize();
  narrow(x, width, p.dtype, p.out, token * width);
}

}  // namespace tllm::TLLM_PATH
