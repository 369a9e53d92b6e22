// Cuts the rows of a grouped GEMM into blocks that each belong to one expert.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <vector>

#include "kernels/gemm/params.h"

namespace tllm {

template <class Params>
std::vector<TokenBlock> token_blocks(const Params& p, int64_t most = kLinearTokens) {
  std::vector<TokenBlock> blocks;
  for (int64_t expert = 0, first = 0; expert < p.experts; ++expert) {
    const int64_t end = p.ends ? p.ends[expert] : p.tokens;
    if (end < first || end > p.tokens || (expert + 1 == p.experts && end < p.tokens)) {
      throw std::invalid_argument("the experts' ends must rise to the number of tokens");
    }
    for (; first < end; first += blocks.back().count) {
      blocks.push_back({expert, first, static_cast<int>(std::min(end - first, most))});
    }
  }
  return blocks;
}

}  // namespace tllm
