// Merges decode's pieces by log-sum-exp, and writes the outputs. A block has 16 query heads of one KV head, from as
// many sequences as that takes, so that they share one read of the head's matrix.
#pragma once

#include "kernels/nvfp4_kv/cuda/basis.h"
#include "kernels/nvfp4_kv/cuda/softmax.h"

namespace tllm::gpu {

constexpr int kCombineWarps = 8;

struct CombineMemory {
  static constexpr int kOutputs = HeadRows::kBytes, kBytes = kOutputs + kRows * sizeof(OutputRow);
};

// One warp leaves a query head's average of the stored values in `row`.
TLLM_INLINE OutputRow merge_pieces(const Call& call, int sequence, int kv_head, int head_in_group, HeadRows averages,
                                   int row) {
  constexpr int kChannels = kDim / kWarp;  // For each lane, in vectors of two.
  const Params& scratch = call.scratch;
  const Range pieces = sequence < call.params.num_sequences ? scratch.pieces_of[sequence] : Range{};
  const int head = kv_head * call.group() + head_in_group;
  const auto partial = [&](int piece) { return piece * call.params.heads + head; };

  Softmax merged{kLowest, 0};
  for (int i = pieces.begin + lane(); i < pieces.end; i += kWarp) {
    merged.top = fmaxf(merged.top, scratch.partial_softmax[partial(i)].top);
  }
  merged.top = max_lanes<1, kWarp>(merged.top);
  Floats<2> sums[kChannels / 2] = {};
  TLLM_UNROLL_BY(8)
  for (int i = pieces.begin; i < pieces.end; ++i) {
    const Softmax piece = scratch.partial_softmax[partial(i)];
    const float factor = fast_exp2(piece.top - merged.top);
    merged.total = fmaf(piece.total, factor, merged.total);
    TLLM_UNROLL
    for (int j = 0; j < kChannels / 2; ++j) {
      const auto x = reinterpret_cast<const Floats<2>*>(scratch.partial_sums + partial(i) * kDim)[j * kWarp + lane()];
      sums[j] = {{fmaf(x[0], factor, sums[j][0]), fmaf(x[1], factor, sums[j][1])}};
    }
  }

  OutputRow out{-1, 0, 0};
  if (pieces.size()) {
    const int token = call.params.sequences[sequence].token_start;
    out = output_row(call, token, head, merged,
                     scratch.query_scales[call.query_row(kv_head, token) + head_in_group].offset);
  }
  TLLM_UNROLL
  for (int j = 0; j < kChannels / 2; ++j) {
    store_shared(averages.at(row, 2 * (j * kWarp + lane())),
                 Floats<2>{{sums[j][0] * out.weight, sums[j][1] * out.weight}});
  }
  return out;
}

// The blocks are [tiles of sequences × group][kv_heads].
TLLM_INLINE void combine(const Call& call) {
  const HeadRows averages{0};
  const auto output = [](int row) { return CombineMemory::kOutputs + row * static_cast<int>(sizeof(OutputRow)); };
  const int kv_head = block_index() % call.kv_heads(), first_row = block_index() / call.kv_heads() * kRows;
  const int dim = call.value_dim, group = call.group();
  prefetch_matrix<kCombineWarps * kWarp>(of_head(call.params.value.reader, kv_head, dim * dim), dim);
  for (int row = warp_index(); row < kRows; row += kCombineWarps) {
    const OutputRow out =
        merge_pieces(call, (first_row + row) / group, kv_head, (first_row + row) % group, averages, row);
    if (lane() == 0) store_shared(output(row), out);
  }
  sync_block();
  const OutputRow rows[2] = {load_shared<OutputRow>(output(lane_row())),
                             load_shared<OutputRow>(output(lane_row() + 8))};
  if (!any_lane(rows[0].index >= 0 || rows[1].index >= 0)) return;
  for (int block = warp_index(); block < dim / kBlockChannels; block += kCombineWarps) {
    store_outputs(call, kv_head, averages, block, rows);
  }
}

}  // namespace tllm::gpu
