// Append: centre, change basis, stage the exact copy, quantize and scatter.
#pragma once

#include "common/parallel.h"
#include "kernels/nvfp4_kv/cpu/basis.h"
#include "kernels/nvfp4_kv/cpu/formats.h"

namespace tllm::TLLM_PATH {

inline void append(const AttentionCall& call, const AppendTask& task, bool values) {
  const AttentionParams& p = call.params;
  const int head = task.kv_head;
  int64_t inputs[kTileTokens];
  Slot slots[kTileTokens];
  for (int i = 0; i < task.count; ++i) {
    const auto [sequence, position] = task.tokens[i];
    const Layout::Tile tile = call.tile(sequence, head, position / kTileTokens);
    inputs[i] = p.sequences[sequence].token_start + position - p.sequences[sequence].past;
    slots[i] = {values ? tile.values : tile.keys, position % kTileTokens};
  }

  const int size = task.count * greater(call.key_dim, call.value_dim);
  float* x = task_scratch().take<float>(3 * size);
  const auto stage = [&](const Side& side, const void* input, int64_t stride, int exact_at) {
    const int dim = static_cast<int>(side.padded_dim);
    const float* mean = of_head(side.mean, head, dim);
    if (task.stages) {
      for (int i = 0; i < task.count; ++i) {
        float* row = x + i * dim;
        load_padded(p.dtype, input, inputs[i] * stride + head * side.dim, side, row);
        for (int d = 0; mean && d < dim; d += kLanes) store(row + d, load(row + d) - load(mean + d));
      }
      change_basis(x, task.count, side.basis, head, dim);
      if (call.unwritten) memcpy(call.unwritten + exact_at, x, sizeof(float) * dim);
    } else {
      memcpy(x, call.unwritten + exact_at, sizeof(float) * dim);
    }
    for (int i = 0; i < task.count; ++i) {
      float* row = x + i * dim;
      if (!all_under(row, dim, call.overflow())) widen(row, dim, row, kNan);
      if (call.staged && task.stages) narrow(row, dim, call.staged + inputs[i] * call.exact_row + exact_at);
      const Fp16* turned = values ? nullptr : call.segment_mean(head, task.tokens[i].position);
      for (int d = 0; turned && d < dim; d += kLanes) store(row + d, load(row + d) - load(turned + d));
    }
    return Rows{x,
                slots,
                task.count,
                dim,
                static_cast<float>(side.scale),
                p.search_scales != 0,
                of_head(side.feedback, head, dim * dim),
                values ? nullptr : call.query_map(head),
                x + size};
  };

  const int exact_at = head * (call.key_dim + call.value_dim);
  const Rows rows =
      values ? stage(p.value, p.v, p.v_stride, exact_at + call.key_dim) : stage(p.key, p.k, p.k_stride, exact_at);
  if (!task.writes) return;
  with_format(p.format, [&](auto format) { values ? format.write_values(rows) : format.write_keys(rows); });
}

}  // namespace tllm::TLLM_PATH
