#include <algorithm>

#include "kernels/gemm/token_blocks.h"
#include "kernels/kernels.h"

namespace tllm {

void run(const Kernels& kernels, const Threads& threads, const PackedParams& p) {
  // A tile is unpacked once for each block, so blocks are as long as their inputs fit the L2 cache.
  constexpr int64_t kCachedInputs = 512 * 1024;
  const int64_t fit = p.rounds_inputs ? kCachedInputs / (p.in_features * kLinearTokens) : 1;
  const int64_t pieces = std::clamp<int64_t>(fit, 1, kPackedTokens / kLinearTokens), at_once = kBatchBlocks / pieces;
  const std::vector<TokenBlock> blocks = token_blocks(p, pieces * kLinearTokens);
  const int64_t tiles = ceil_div(p.out_features, kTileRows), total = static_cast<int64_t>(blocks.size());
  // A task takes tiles that follow each other in memory, so that prefetching runs on from one into the next.
  // The runs get shorter, so that the threads end together.
  std::vector<int64_t> starts{0};
  while (starts.back() < tiles) {
    starts.push_back(starts.back() + std::clamp<int64_t>((tiles - starts.back()) / (2 * threads.count), 1, 32));
  }
  const int64_t runs = static_cast<int64_t>(starts.size()) - 1;
  thread_local Scratch inputs;
  float* floats = inputs.take<float>(std::min(p.tokens, kBatchBlocks * kLinearTokens) * p.in_features);
  for (int64_t done = 0; done < total; done += at_once) {
    const TokenBlock* batch = &blocks[done];
    const int64_t count = std::min(total - done, at_once);
    const auto x = [&](int64_t i) { return floats + (batch[i].first - batch[0].first) * p.in_features; };
    const int64_t each = p.tokens > kLinearTokens ? pieces : 1;
    run_tasks(threads, count * each, [&](int64_t i) {
      kernels.widen_block(p, batch[i / each], static_cast<int>(i % each) * kLinearTokens, x(i / each));
    });
    run_tasks(threads, count * runs, [&](int64_t i) {
      for (int64_t tile = starts[i % runs]; tile < starts[i % runs + 1]; ++tile) {
        kernels.packed_linear(p, batch[i / runs], x(i / runs), tile);
      }
    });
  }
}

void run(const Kernels& kernels, const Threads& threads, const PackedRowsParams& p) {
  require_indices(static_cast<const int64_t*>(p.x), p.tokens, p.out_features,
                  "a row to gather lies outside the tensor");
  run_tasks(threads, p.tokens, [&](int64_t token) { kernels.packed_row(p, token); });
}

}  // namespace tllm
