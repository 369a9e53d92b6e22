#include "kernels/kernels.h"

namespace tllm {

void run(const Kernels& kernels, const Threads& threads, const LinearParams& p) {
  const int64_t token_blocks = (p.tokens + kLinearTokens - 1) / kLinearTokens;
  const int64_t feature_blocks = (p.out_features + kLinearFeatures - 1) / kLinearFeatures;
  thread_local Scratch inputs;
  float* x = inputs.take<float>(p.tokens * p.in_features);
  run_tasks(threads, token_blocks, [&](int64_t i) { kernels.widen_inputs(p, i * kLinearTokens, x); });
  run_tasks(threads, token_blocks * feature_blocks, [&](int64_t i) {
    kernels.linear(p, x, i / feature_blocks * kLinearTokens, i % feature_blocks * kLinearFeatures);
  });
}

}  // namespace tllm
