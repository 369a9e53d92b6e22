// What the quantizer needs to hide each key's error from the query that is expected to read it. `_Aim` in
// tensorrt_llm/quantization/nvfp4.py defines the terms. The queries lie in the rows' `spare`.
#pragma once

#include "kernels/nvfp4_kv/cuda/new_rows.h"

namespace tllm::gpu {

struct Aim {
  struct alignas(8) Channel {
    float query, share;
  };
  // Shared memory: the current block's channels, the leverage after each block, and each channel's weight.
  static constexpr int kLeverages = kAppendThreads * sizeof(Channel);
  static constexpr int kWeights = kLeverages + kRows * kBlocks * sizeof(float);
  static constexpr int kBytes = kWeights + kDim * sizeof(float);

  const NewRows& rows;
  int start;

  TLLM_INLINE void find_queries() const {
    const int blocks = rows.dim / kBlockChannels;
    for (int d = thread_index(); d < rows.dim; d += kAppendThreads) {
      store_shared(weight_at(d), 1 + rows.feedback[d * rows.dim + d]);
    }
    sync_block();
    for (int block = warp_index(); block < blocks; block += kAppendWarps) {
      const float* columns = rows.query_map + block * kBlockChannels;
      const float* bias = columns + rows.dim * rows.dim + 4 * lane_column();
      const Floats<4> first{{bias[0], bias[1], bias[2], bias[3]}};
      add_product({{first, first}}, rows.x, blocks, columns, rows.dim).store(rows.spare, block);
    }
    sync_block();
    float leverage = 1;
    for (int block = blocks - 1; block >= 0; --block) {
      if (own_channel() == 0) store_shared(leverage_at(block), leverage);
      const Channel own = weighed(block);
      leverage += sum_lanes<1, kBlockChannels>(own.query * own.share);
    }
    sync_warp();
  }

  TLLM_INLINE void list_channels(int block) const {
    const Channel own = weighed(block);
    float from_here = own.query * own.share;
    TLLM_UNROLL
    for (int step = 1; step < kBlockChannels; step *= 2) {
      const uint32_t later = from_lane(bit_cast<uint32_t>(from_here), lesser(lane() + step, kWarp - 1));
      if (own_channel() + step < kBlockChannels) from_here += bit_cast<float>(later);
    }
    store_shared(channel_at(own_channel()), Channel{own.query, -own.share / (leverage_after(block) + from_here)});
    sync_warp();
  }

  TLLM_INLINE Channel channel(int i) const { return load_shared<Channel>(channel_at(i)); }
  TLLM_INLINE float leverage_after(int block) const { return load_shared<float>(leverage_at(block)); }

 private:
  TLLM_INLINE int channel_at(int i) const { return start + (i * kRows + own_row()) * sizeof(Channel); }
  TLLM_INLINE int weight_at(int channel) const { return start + kWeights + channel * sizeof(float); }
  TLLM_INLINE int leverage_at(int block) const {
    return start + kLeverages + (block * kRows + own_row()) * sizeof(float);
  }

  // This thread's channel of the query, and the same over that channel's weight.
  TLLM_INLINE Channel weighed(int block) const {
    const int d = block * kBlockChannels + own_channel();
    const float query = rows.spare.get(own_row(), d);
    return {query, query / load_shared<float>(weight_at(d))};
  }
};

}  // namespace tllm::gpu
