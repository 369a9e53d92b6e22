#include <algorithm>

#include "kernels/gemm/token_blocks.h"
#include "kernels/kernels.h"

namespace tllm {

void run(const Kernels& kernels, const Threads& threads, const PackedParams& p) {
  const std::vector<TokenBlock> blocks = token_blocks(p);
  const int64_t tiles = ceil_div(p.out_features, kTileRows), total = static_cast<int64_t>(blocks.size());
  // A task takes tiles that follow each other in memory, so that prefetching runs on from one into the next.
  const int64_t run_length = std::clamp<int64_t>(total * tiles / (8 * threads.count), 1, 8);
  const int64_t runs = ceil_div(tiles, run_length);
  thread_local Scratch inputs;
  float* floats = inputs.take<float>(std::min(p.tokens, kBatchBlocks * kLinearTokens) * p.in_features);
  for (int64_t done = 0; done < total; done += kBatchBlocks) {
    const TokenBlock* batch = &blocks[done];
    const int64_t count = std::min(total - done, kBatchBlocks);
    const auto x = [&](int64_t i) { return floats + (batch[i].first - batch[0].first) * p.in_features; };
    run_tasks(threads, count, [&](int64_t i) { kernels.widen_block(p, batch[i], x(i)); });
    run_tasks(threads, count * runs, [&](int64_t i) {
      for (int64_t tile = i % runs * run_length, end = std::min(tile + run_length, tiles); tile < end; ++tile) {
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
