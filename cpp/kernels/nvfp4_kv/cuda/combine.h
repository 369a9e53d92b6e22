// Merges decode's pieces by log-sum-exp, and writes the outputs. A block has 16 query heads of one KV head, from as
// many sequences as that takes, so that they share one read of the head's matrix.
#pragma once

#include "kernels/nvfp4_kv/cuda/basis.h"
#include "kernels/nvfp4_kv/cuda/softmax.h"

namespace tllm::gpu {

constexpr int kCombineWarps = kRows;
constexpr int kLanePairs = kDim / (2 * kWarp);  // A lane's channels, in vectors of two.

// Shared memory: the rows' averages, each warp's sums and softmax, and the rows' outputs.
struct CombineMemory {
  static constexpr int kSums = HeadRows::kBytes, kOutputs = 2 * HeadRows::kBytes;
  static constexpr int kSoftmaxes = kOutputs + kRows * sizeof(OutputRow), kBytes = kSoftmaxes + kRows * sizeof(Softmax);
};

// A warp's running merge.
struct Merge {
  Softmax softmax{kLowest, 0};
  Floats<2> sums[kLanePairs] = {};

  // Each lane passes one part's softmax, and gets the factor for that part's sums.
  TLLM_INLINE float admit(Softmax part) {
    const float top = fmaxf(softmax.top, max_lanes<1, kWarp>(part.top));
    const float shrink = fast_exp2(softmax.top - top), factor = fast_exp2(part.top - top);
    softmax = {top, fmaf(softmax.total, shrink, sum_lanes<1, kWarp>(part.total * factor))};
    TLLM_UNROLL
    for (int j = 0; j < kLanePairs; ++j) sums[j] = {{sums[j][0] * shrink, sums[j][1] * shrink}};
    return factor;
  }

  TLLM_INLINE void add(int j, Floats<2> x, float factor) {
    sums[j] = {{fmaf(x[0], factor, sums[j][0]), fmaf(x[1], factor, sums[j][1])}};
  }

  TLLM_INLINE void store(HeadRows to, int row, float weight) const {
    TLLM_UNROLL
    for (int j = 0; j < kLanePairs; ++j) {
      store_shared(to.at(row, 2 * (j * kWarp + lane())), Floats<2>{{sums[j][0] * weight, sums[j][1] * weight}});
    }
  }
};

TLLM_INLINE float factor_of_lane(float factor, int lane) {
  return bit_cast<float>(from_lane(bit_cast<uint32_t>(factor), lane));
}

// All loads of a batch of pieces are in flight together.
TLLM_INLINE Merge merge_pieces(const Call& call, Range pieces, int head) {
  constexpr int kBatch = 32 / kLanePairs;
  const auto partial = [&](int piece) { return lesser(piece, pieces.end - 1) * call.params.heads + head; };
  Merge merge;
  for (int first = pieces.begin; first < pieces.end; first += kBatch) {
    Floats<2> x[kBatch][kLanePairs];
    TLLM_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const auto* sums = reinterpret_cast<const Floats<2>*>(call.scratch.partial_sums + partial(first + i) * kDim);
      TLLM_UNROLL
      for (int j = 0; j < kLanePairs; ++j) x[i][j] = sums[j * kWarp + lane()];
    }
    const Softmax own = call.scratch.partial_softmax[partial(first + lane())];
    const float factor = merge.admit(lane() < lesser(kBatch, pieces.end - first) ? own : Softmax{hidden_logit(), 0});
    TLLM_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const float share = factor_of_lane(factor, i);
      TLLM_UNROLL
      for (int j = 0; j < kLanePairs; ++j) merge.add(j, x[i][j], share);
    }
  }
  return merge;
}

// Merges what `count` warps from `first` on have left in shared memory.
TLLM_INLINE Merge merge_warps(int first, int count) {
  const HeadRows sums{CombineMemory::kSums};
  Merge merge;
  const int at = CombineMemory::kSoftmaxes + (first + lane()) * sizeof(Softmax);
  const float factor = merge.admit(lane() < count ? load_shared<Softmax>(at) : Softmax{hidden_logit(), 0});
  for (int i = 0; i < count; ++i) {
    const float share = factor_of_lane(factor, i);
    TLLM_UNROLL
    for (int j = 0; j < kLanePairs; ++j) {
      merge.add(j, load_shared<Floats<2>>(sums.at(first + i, 2 * (j * kWarp + lane()))), share);
    }
  }
  return merge;
}

// The blocks are [tiles of sequences × group][kv_heads]. With few rows, several warps share each one's pieces.
TLLM_INLINE void combine(const Call& call) {
  const HeadRows averages{0};
  const auto output = [](int row) { return CombineMemory::kOutputs + row * static_cast<int>(sizeof(OutputRow)); };
  const int kv_head = block_index() % call.kv_heads(), first_row = block_index() / call.kv_heads() * kRows;
  const int dim = call.value_dim, group = call.group(), warp = warp_index();
  const int num_rows = lesser(kRows, static_cast<int>(call.params.num_sequences) * group - first_row);
  const int sharing = kCombineWarps / num_rows;
  const auto pieces_of = [&](int row) {
    return row < num_rows ? call.scratch.pieces_of[(first_row + row) / group] : Range{};
  };
  const auto head_of = [&](int row) { return kv_head * group + (first_row + row) % group; };
  prefetch_matrix<kCombineWarps * kWarp>(of_head(call.params.value.reader, kv_head, dim * dim), dim);

  const Range all = pieces_of(warp / sharing);
  const bool has_output = pieces_of(warp).size() > 0;
  const int token = has_output ? call.params.sequences[(first_row + warp) / group].token_start : 0;
  const float offset =
      has_output ? call.scratch.query_scales[call.query_row(kv_head, token) + (first_row + warp) % group].offset : 0;
  const int length = ceil_div(all.size(), sharing), begin = all.begin + warp % sharing * length;
  const Merge part = merge_pieces(call, {begin, lesser(begin + length, all.end)}, head_of(warp / sharing));
  part.store({CombineMemory::kSums}, warp, 1);
  if (lane() == 0) store_shared(CombineMemory::kSoftmaxes + warp * static_cast<int>(sizeof(Softmax)), part.softmax);
  sync_block();  // Another warp merges the parts.

  const Merge whole = merge_warps(warp * sharing, has_output ? sharing : 0);
  const OutputRow out =
      has_output ? output_row(call, token, head_of(warp), whole.softmax, offset) : OutputRow{-1, 0, 0};
  whole.store(averages, warp, out.weight);
  if (lane() == 0) store_shared(output(warp), out);
  sync_block();
  const OutputRow rows[2] = {load_shared<OutputRow>(output(lane_row())),
                             load_shared<OutputRow>(output(lane_row() + 8))};
  if (!any_lane(rows[0].index >= 0 || rows[1].index >= 0)) return;
  for (int block = warp_index(); block < dim / kBlockChannels; block += kCombineWarps) {
    store_outputs(call, kv_head, averages, block, rows);
  }
}

}  // namespace tllm::gpu
