#include <algorithm>

#include "kernels/gemm/token_blocks.h"
#include "kernels/kernels.h"

namespace tllm {
namespace {

// One block of a grouped GEMM, as a GEMM of its own.
LinearParams part_of(LinearParams p, const TokenBlock& block) {
  const int64_t bytes = bytes_of(p.dtype);
  const auto skip = [&](const void* x, int64_t elements) { return static_cast<const char*>(x) + elements * bytes; };
  p.x = skip(p.x, block.first * p.in_features);
  p.weight = skip(p.weight, block.expert * p.out_features * p.in_features);
  if (p.bias) p.bias = skip(p.bias, block.expert * p.out_features);
  p.out = static_cast<char*>(p.out) + block.first * p.out_features * bytes;
  p.tokens = block.count;
  return p;
}

void run_grouped(const Kernels& kernels, const Threads& threads, const LinearParams& p) {
  const std::vector<TokenBlock> blocks = token_blocks(p);
  const int64_t total = static_cast<int64_t>(blocks.size());
  thread_local Scratch inputs;
  float* floats = inputs.take<float>(std::min(p.tokens, kBatchBlocks * kLinearTokens) * p.in_features);
  for (int64_t done = 0; done < total; done += kBatchBlocks) {
    const TokenBlock* batch = &blocks[done];
    const int64_t count = std::min(total - done, kBatchBlocks);
    int64_t features = kStreamFeatures;  // In one task. Long streams read faster, but every thread needs a few tasks.
    while (features > kLinearFeatures && count * p.out_features < 4 * threads.count * features) features /= 2;
    const int64_t pieces = ceil_div(p.out_features, features);
    const auto x = [&](int64_t i) { return floats + (batch[i].first - batch[0].first) * p.in_features; };
    run_tasks(threads, count, [&](int64_t i) { kernels.widen_inputs(part_of(p, batch[i]), 0, x(i)); });
    run_tasks(threads, count * pieces, [&](int64_t i) {
      const LinearParams part = part_of(p, batch[i / pieces]);
      const int64_t begin = i % pieces * features, end = std::min(begin + features, p.out_features);
      if (part.tokens <= kTokensAtOnce && p.out_features % 4 == 0) {
        return kernels.stream_linear(part, x(i / pieces), begin, static_cast<int>(end - begin));
      }
      for (int64_t at = begin; at < end; at += kLinearFeatures) kernels.linear(part, x(i / pieces), 0, at);
    });
  }
}

}  // namespace

void run(const Kernels& kernels, const Threads& threads, const HeadLinearParams& p) {
  run_tasks(threads, p.heads, [&](int64_t head) { kernels.head_linear(p, head); });
}

void run(const Kernels& kernels, const Threads& threads, const LinearParams& p) {
  if (p.ends) return run_grouped(kernels, threads, p);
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

void run(const Kernels& kernels, const Threads& threads, const LoraParams& p) {
  require_indices(p.slots, p.tokens, p.num_slots + 1, "a token's adapter slot does not exist");
  // Tokens of one slot follow each other, so that its matrices are read from memory once.
  std::vector<int64_t> tokens;
  for (int64_t token = 0; token < p.tokens; ++token) {
    if (p.slots[token]) tokens.push_back(token);
  }
  std::stable_sort(tokens.begin(), tokens.end(), [&](int64_t a, int64_t b) { return p.slots[a] < p.slots[b]; });
  std::vector<TokenBlock> blocks;
  for (size_t i = 0; i < tokens.size(); ++i) {
    const int64_t slot = p.slots[tokens[i]] - 1;
    if (blocks.empty() || blocks.back().expert != slot || blocks.back().count == kLoraTokens) {
      blocks.push_back({slot, static_cast<int64_t>(i), 0});
    }
    ++blocks.back().count;
  }
  run_tasks(threads, static_cast<int64_t>(blocks.size()) * p.parts, [&](int64_t i) {
    const TokenBlock& block = blocks[i / p.parts];
    kernels.lora(p, &tokens[block.first], block.count, i % p.parts);
  });
}

}  // namespace tllm
