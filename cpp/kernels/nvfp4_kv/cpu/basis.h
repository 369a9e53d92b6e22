// Moves keys, values and queries into the basis that the cache is stored in, and outputs back out of it.
#pragma once

#include "common/products.h"
#include "kernels/nvfp4_kv/cpu/tasks.h"

namespace tllm::TLLM_PATH {

// Reads one head's vector from an activation, padded with zeros.
inline void load_padded(DType dtype, const void* tensor, int64_t offset, const Side& side, float* out) {
  widen(dtype, tensor, offset, side.dim, out);
  for (int64_t d = side.dim; d < side.padded_dim; ++d) out[d] = 0;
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

// The same with the matrix's transpose.
inline void change_basis_transposed(float* rows, int count, const float* matrices, int head, int dim) {
  constexpr int kBatch = 9;
  if (matrices == nullptr) return;
  alignas(kCacheLine) float copy[kBatch * kMaxHeadDim];
  for (int row = 0; row < count; row += kBatch) {
    const int batch = lesser(kBatch, count - row);
    memcpy(copy, rows + row * dim, sizeof(float) * batch * dim);
    for (int d = 0; d < dim; d += 4) {
      const float* matrix = of_head(matrices, head, dim * dim) + d * dim;
      for_chunks<3>(batch, [&](auto some, int r) {
        dot_four_rows<some>(matrix, dim, copy + r * dim, dim, rows + (row + r) * dim + d, dim, matrix + 4 * dim);
      });
    }
  }
}

// Writes queries [rows, key_dim] whose product with a stored key is the logit in log2 units, less `offset`. In latent
// attention [rows, value_dim] follow them, whose product with the stored value adds to it.
inline void load_queries(const AttentionCall& call, const QueryRows& task, float* queries, Softmax* softmax) {
  const AttentionParams& p = call.params;
  const int count = task.rows.size(), group = call.group();
  const int64_t width = p.key.dim + (p.latent ? p.value.dim : 0);
  const Floats scale = splat(static_cast<float>(p.softmax_scale) * kLog2E);
  const auto load_side = [&](const Side& side, int64_t channel, float* rows) {
    const int dim = static_cast<int>(side.padded_dim);
    const float* mean = of_head(side.mean, task.kv_head, dim);
    for (int r = 0; r < count; ++r) {
      const int row = task.rows.begin + r, token = p.sequences[task.sequence].token_start + row / group;
      float* q = rows + r * dim;
      load_padded(p.dtype, p.q, token * p.q_stride + (task.kv_head * group + row % group) * width + channel, side, q);
      Floats offset = splat(0);
      for (int d = 0; d < dim; d += kLanes) {
        store(q + d, load(q + d) * scale);
        if (mean) offset = fma(load(q + d), load(mean + d), offset);
      }
      // A reader that rounds the query to integers would lose a NaN, so the total carries it.
      softmax[r].total += all_under(q, dim, kInfinity) ? 0 : kNan, softmax[r].offset += sum(offset);
    }
  };
  for (int r = 0; r < count; ++r) softmax[r] = {std::numeric_limits<float>::lowest(), 0, 0};
  load_side(p.key, 0, queries);
  change_basis(queries, count, p.key.reader, task.kv_head, call.key_dim);
  if (!p.latent) return;
  load_side(p.value, p.key.dim, queries + count * call.key_dim);
  change_basis_transposed(queries + count * call.key_dim, count, p.value.reader, task.kv_head, call.value_dim);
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
