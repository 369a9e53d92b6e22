#include <algorithm>

#include "kernels/kernels.h"

namespace tllm {

void run(const Kernels& kernels, const Threads& threads, const LinearParams& p) {
  constexpr int64_t kBatchTokens = kBatchBlocks * kLinearTokens;
  const int64_t feature_blocks = (p.out_features + kLinearFeatures - 1) / kLinearFeatures;
  thread_local Scratch inputs;
  float* x = inputs.take<float>(std::min(p.tokens, kBatchTokens) * p.in_features);
  for (int64_t first = 0; first < p.tokens; first += kBatchTokens) {
    const int64_t token_blocks = (std::min(p.tokens - first, kBatchTokens) + kLinearTokens - 1) / kLinearTokens;
    const int64_t block_floats = kLinearTokens * p.in_features;
    run_tasks(threads, token_blocks,
              [&](int64_t i) { kernels.widen_inputs(p, first + i * kLinearTokens, x + i * block_floats); });
    run_tasks(threads, token_blocks * feature_blocks, [&](int64_t i) {
      const int64_t block = i / feature_blocks;
      kernels.linear(p, x + block * block_floats, first + block * kLinearTokens, i % feature_blocks * kLinearFeatures);
    });
  }
}

}  // namespace tllm
