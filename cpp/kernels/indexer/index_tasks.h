// Stores an indexer's keys, and scores them.
#pragma once

#include "common/parallel.h"
#include "common/products.h"
#include "kernels/indexer/params.h"

namespace tllm::TLLM_PATH {

template <class Function>
void with_index_element(CacheFormat format, Function f) {
  if (format == CacheFormat::kFloat32) return f(float{});
  if (format == CacheFormat::kBfloat16) return f(Bf16{});
  if (format == CacheFormat::kFloat16) return f(Fp16{});
  f(E4m3{});
}

inline void store_index_key(const IndexParams& p, int64_t token, uint8_t* row) {
  const float* key = p.inputs(token) + p.heads * p.dim;
  with_index_element(p.format, [&](auto type) {
    using T = decltype(type);
    float scale = 1;
    if constexpr (std::is_same_v<T, E4m3>) {
      scale = greater(std::numeric_limits<float>::min(), max_magnitude(key, static_cast<int>(p.dim)) / kE4m3Max);
      memcpy(row + p.dim, &scale, sizeof scale);
    }
    for (int64_t d = 0; d < p.dim; ++d) reinterpret_cast<T*>(row)[d] = from_float<T>(key[d] / scale);
  });
}

inline void score_entries(const IndexParams& p, const ScoreTask& task) {
  const float *queries = p.inputs(task.token), *weights = queries + (p.heads + 1) * p.dim;
  float *keys = task_scratch().take<float>(4 * (p.dim + p.heads)), *products = keys + 4 * p.dim;
  for (int64_t entry = task.begin; entry < task.end; entry += 4) {
    for (int r = 0; r < 4; ++r) {
      const uint8_t* row = p.row(task.sequence, lesser(entry + r, task.end - 1));
      float scale = 1;
      if (p.format == CacheFormat::kFp8Dynamic) memcpy(&scale, row + p.dim, sizeof scale);
      with_index_element(p.format, [&](auto type) {
        widen(reinterpret_cast<const decltype(type)*>(row), p.dim, keys + r * p.dim, scale);
      });
    }
    for_chunks<3>(static_cast<int>(p.heads), [&](auto count, int h) {
      dot_four_rows<count, false>(keys, p.dim, queries + h * p.dim, p.dim, products + 4 * h, 4, keys);
    });
    float scores[4] = {};
    for (int64_t h = 0; h < p.heads; ++h) {
      for (int r = 0; r < 4; ++r) scores[r] += weights[h] * greater(products[4 * h + r], 0.0f);
    }
    // NaN would have no place in an order.
    for (int r = 0; r < 4; ++r) task.scores[entry + r] = scores[r] == scores[r] ? scores[r] : kInfinity;
  }
}

}  // namespace tllm::TLLM_PATH
