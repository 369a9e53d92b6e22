// One adapter's update of one part of a layer, for a few tokens.
#pragma once

#include "common/products.h"
#include "kernels/gemm/params.h"

namespace tllm::TLLM_PATH {

template <class T>
void add_lora(const LoraParams& p, const int64_t* tokens, int count, int64_t part) {
  const int64_t slot = p.slots[tokens[0]] - 1, rank = p.ranks[slot * p.parts + part];
  if (rank == 0) return;
  const int64_t depth = (p.in_features + 15) / 16 * 16, begin = part ? p.ends[part - 1] : 0,
                width = p.ends[part] - begin;
  const T* down = static_cast<const T*>(p.down) + (slot * p.parts + part) * p.max_rank * depth;
  const T* up = static_cast<const T*>(p.up) + slot * p.max_rank * p.out_features + begin;
  float* x = task_scratch().take<float>(count * (depth + rank + width));
  float *low = x + count * depth, *sums = low + count * rank;
  for (int t = 0; t < count; ++t) {
    widen(static_cast<const T*>(p.x) + tokens[t] * p.in_features, p.in_features, x + t * depth);
    for (int64_t k = p.in_features; k < depth; ++k) x[t * depth + k] = 0;
    widen(static_cast<const T*>(p.out) + tokens[t] * p.out_features + begin, width, sums + t * width);
  }
  for_chunks<kTokensAtOnce>(count, [&](auto height, int t) {
    for (int64_t r = 0; r < rank; r += 4) {
      const T* next = r + 4 < rank ? down + (r + 4) * depth : up;
      dot_four_rows<height>(down + r * depth, depth, x + t * depth, depth, low + t * rank + r, rank, next);
    }
    for_chunks<kLanes == 16 ? 4 : 2, true>(static_cast<int>(width / kLanes), [&](auto vectors, int first) {
      float* tile = sums + t * width + first * kLanes;
      outer_products<height, vectors>(
          static_cast<int>(rank), [&](int i, int v) { return load(tile + i * width + v * kLanes); },
          [&](int i, int64_t r) { return low[(t + i) * rank + r]; },
          [&](int64_t r, int v) {
            const T* at = up + r * p.out_features + (first + v) * kLanes;
            if (v * kLanes * sizeof(T) % kCacheLine == 0) prefetch(reinterpret_cast<const char*>(at) + 4 * kCacheLine);
            return load(at);
          },
          [&](int i, int v, Floats sum) { store(tile + i * width + v * kLanes, sum); });
    });
  });
  for (int t = 0; t < count; ++t) {
    for (int64_t i = width / kLanes * kLanes; i < width; ++i) {
      for (int64_t r = 0; r < rank; ++r)
        sums[t * width + i] += low[t * rank + r] * to_float(up[r * p.out_features + i]);
    }
    narrow(sums + t * width, width, static_cast<T*>(p.out) + tokens[t] * p.out_features + begin);
  }
}

inline void lora(const LoraParams& p, const int64_t* tokens, int count, int64_t part) {
  with_dtype(p.dtype, [&](auto type) { add_lora<decltype(type)>(p, tokens, count, part); });
}

}  // namespace tllm::TLLM_PATH
