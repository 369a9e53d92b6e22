// What the quantizer needs to hide each key's error from the query that is expected to read it. `_Aim` in
// tensorrt_llm/quantization/nvfp4.py defines the terms.
#pragma once

#include "kernels/nvfp4_kv/cpu/span.h"

namespace tllm::TLLM_PATH::nvfp4 {

// One block of one key.
struct BlockAim {
  const float *query, *shares;
  float drift_weight;
  float* drift;
};

class Aims {
 public:
  explicit Aims(const Rows& rows) : dim_(rows.dim), queries_(rows.spare), shares_(rows.spare + rows.count * rows.dim) {
    if (rows.query_map == nullptr) return;
    for (int r = 0; r < rows.count; ++r) widen(rows.query_map + dim_ * dim_, dim_, queries_ + r * dim_);
    for (int d = 0; d < dim_; d += 16) {
      add_product(rows.x + d, dim_, rows.count, rows.query_map + d * dim_, dim_, dim_, queries_);
    }
    float weights[kMaxHeadDim];
    for (int d = 0; d < dim_; ++d) weights[d] = 1 + rows.feedback[d * dim_ + d];
    for (int r = 0; r < rows.count; ++r) find_shares(r, weights);
  }

  BlockAim block(int row, int d) {
    return {queries_ + row * dim_ + d, shares_ + row * dim_ + d, drift_weights_[row][d / kBlockChannels],
            drifts_ + row};
  }

 private:
  void find_shares(int row, const float* weights) {
    const float* query = queries_ + row * dim_;
    float *shares = shares_ + row * dim_, leverage[kMaxHeadDim], total = 1;
    for (int d = 0; d < dim_; d += kLanes) store(shares + d, load(query + d) / load(weights + d));
    for (int start = dim_ - kBlockChannels; start >= 0; start -= kBlockChannels) {
      drift_weights_[row][start / kBlockChannels] = 1 / total;
      for (int d = start + kBlockChannels - 1; d >= start; --d) leverage[d] = -(total += query[d] * shares[d]);
    }
    for (int d = 0; d < dim_; d += kLanes) store(shares + d, load(shares + d) / load(leverage + d));
  }

  int dim_;
  float *queries_, *shares_;  // [rows, dim]
  float drift_weights_[kTileTokens][kMaxHeadDim / kBlockChannels];
  float drifts_[kTileTokens] = {};
};

}  // namespace tllm::TLLM_PATH::nvfp4
