// Append: centre, change basis, stage the exact copy, quantize and scatter.
#pragma once

#include "common/parallel.h"
#include "kernels/nvfp4_kv/cpu/basis.h"
#include "kernels/nvfp4_kv/cpu/formats.h"

namespace tllm::TLLM_PATH {

inline void append(const AttentionCall& call, const AppendTask& task) {
  using Write = void (*)(float*, const Quantizer&, uint8_t*, int);
  const AttentionParams& p = call.params;
  const Sequence& s = p.sequences[task.sequence];
  const int head = task.kv_head, count = task.positions.size();
  const int64_t first_token = s.token_start + task.positions.begin - s.past;
  float* rows = task_scratch().take<float>(count * greater(call.key_dim, call.value_dim));

  const auto append_side = [&](const Side& side, const void* input, int64_t stride, int exact_at, uint8_t* tile, Write write) {
    const int dim = Layout::padded(side.dim);
    const float* mean = of_head(side.mean, head, dim);
    for (int i = 0; i < count; ++i) {
      float* x = rows + i * dim;
      load_padded(p.dtype, input, (first_token + i) * stride + head * side.dim, side.dim, x);
      for (int d = 0; mean && d < dim; d += kLanes) store(x + d, load(x + d) - load(mean + d));
    }
    change_basis(rows, count, side.basis, head, dim);
    const Quantizer how{dim, static_cast<float>(side.scale), p.search_scales != 0, of_head(side.feedback, head, dim * dim)};
    for (int i = 0; i < count; ++i) {
      if (call.staged) narrow_saturating(rows + i * dim, dim, call.staged + (first_token + i) * call.exact_row + exact_at);
      write(rows + i * dim, how, tile, (task.positions.begin + i) % kTileTokens);
    }
  };

  const Layout::Tile tile = call.tile(task.sequence, head, task.positions.begin / kTileTokens);
  const int exact_at = head * (call.key_dim + call.value_dim);
  with_format(p.format, [&](auto format) {
    append_side(p.key, p.k, p.k_stride, exact_at, tile.keys, format.write_key);
    append_side(p.value, p.v, p.v_stride, exact_at + call.key_dim, tile.values, format.write_value);
  });
}

}  // namespace tllm::TLLM_PATH
