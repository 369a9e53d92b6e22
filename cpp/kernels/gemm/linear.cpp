#include <algorithm>

#include "kernels/kernels.h"

namespace tllm {

void run(const Kernels& kernels, const Threads& threads, const LinearParams& p) {
  constexpr int64_t kBatchTokens = kBatchBlocks * kLinearTokens;
  const int64_t feature_blocks = (p.out_features + kLinearFeatures - 1) / kLinearFeatures;
  thread_local Scratch inputs;
  float* x = inputs.take<float>(std::min(p.tokens, kBatchTokens) * p.in_features);
  if (p.tokens > 0 && p.tokens <= kTokensAtOnce && p.out_features % 4 == 0) {
    kernels.widen_inputs(p, 0, x);
    const int64_t round = kStreamFeatures * threads.count, fours = p.out_features / 4;
    const int64_t tasks = (p.out_features + round - 1) / round * threads.count;  // As many for each thread.
    return run_tasks(threads, tasks, [&](int64_t i) {
      const int64_t begin = fours * i / tasks * 4, end = fours * (i + 1) / tasks * 4;
      kernels.stream_linear(p, x, begin, static_cast<int>(end - begin));
    });
  }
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
