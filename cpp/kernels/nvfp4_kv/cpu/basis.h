// Moves keys, values and queries into the basis that the cache is stored in, and outputs back out of it.
#pragma once

#include "common/products.h"
#include "kernels/nvfp4_kv/cpu/tasks.h"

namespace tllm::TLLM_PATH {

// Reads one head's vector from an activation, padded with zeros.
inline void load_padded(DType dtype, const void* tensor, int64_t offset, int64_t dim, float* out) {
  widen(dtype, tensor, offset, dim, out);
  for (int64_t d = dim; d < Layout::padded(dim); ++d) out[d] = 0;
}

// Multiplies `count` rows in place by a head's matrix, if there is one.
inline void change_basis(float* rows, int count, const float* matrices, int head, int dim) {
  constexpr int kBatch = 8;
  if (matrices == nullptr) return;
  alignas(kCacheLine) float copy[kBatch * kMaxHeadDim];
  for (int row = 0; row < count; row += kBatch) {
    const int batch = lesser(kBatch, count - row);
    memcpy(copy, rows + row * dim, sizeof(float) * batch * dim);
    memset(rows + row * dim, 0, sizeof(float) * batch * dim);
    for (int d = 0; d < dim; d += 16) {
      add_product(copy + d, dim, batch, of_head(matrices, head, dim * dim) + d * dim, dim, dim, rows + row * dim);
    }
  }
}

// Writes queries [rows, key_dim] whose product with a stored key is the logit in log2 units, less `offset`.
inline void load_queries(const AttentionCall& call, const QueryRows& task, float* queries, Softmax* softmax) {
  const AttentionParams& p = call.params;
  const int dim = call.key_dim, group = call.group();
  const float* mean = of_head(p.key.mean, task.kv_head, dim);
  const Floats scale = splat(static_cast<float>(p.softmax_scale) * kLog2E);
  for (int r = 0; r < task.rows.size(); ++r) {
    const int row = task.rows.begin + r, token = p.sequences[task.sequence].token_start + row / group;
    float* q = queries + r * dim;
    load_padded(p.dtype, p.q, token * p.q_stride + (task.kv_head * group + row % group) * p.key.dim, p.key.dim, q);
    Floats offset = splat(0);
    for (int d = 0; d < dim; d += kLanes) {
      store(q + d, load(q + d) * scale);
      if (mean) offset = fma(load(q + d), load(mean + d), offset);
    }
    // A reader that rounds the query to integers would lose a NaN, so the total carries it.
    softmax[r] = {std::numeric_limits<float>::lowest(), all_under(q, dim, kInfinity) ? 0 : kNan, sum(offset)};
  }
  change_basis(queries, task.rows.size(), p.key.reader, task.kv_head, dim);
}

// Turns weighted sums [rows, value_dim] of stored values, which it overwrites, into rows of the output.
inline void store_outputs(const AttentionCall& call, const QueryRows& task, float* sums, const Softmax* softmax) {
  const AttentionParams& p = call.params;
  const int dim = call.value_dim, group = call.group();
  const float* mean = of_head(p.value.mean, task.kv_head, dim);
  change_basis(sums, task.rows.size(), p.value.reader, task.kv_head, dim);
  for (int r = 0; r < task.rows.size(); ++r) {
    const int row = task.rows.begin + r, token = p.sequences[task.sequence].token_start + row / group;
    const int head = task.kv_head * group + row % group;
    const Softmax& s = softmax[r];
    const float top = p.soft_cap > 0 ? s.top : s.top + s.offset;
    const float total = s.total + (p.sinks ? std::exp2(p.sinks[head] * kLog2E - top) : 0);
    float* out = sums + r * dim;
    for (int d = 0; d < dim; d += kLanes) {
      const Floats centred = load(out + d) * splat(1 / total);
      store(out + d, mean ? fma(load(mean + d), splat(s.total / total), centred) : centred);
    }
    narrow(out, p.value.dim, p.dtype, p.out, (token * p.heads + head) * p.value.dim);
  }
}

}  // namespace tllm::TLLM_PATH
