// One token's share of routing and of combining.
#pragma once

#include "common/parallel.h"
#include "common/vector_math.h"
#include "kernels/moe/params.h"

namespace tllm::TLLM_PATH {

// The index of the largest, which then becomes -infinity.
inline int64_t take_largest(float* x, int64_t count) {
  int64_t best = 0;
  for (int64_t i = 1; i < count; ++i) best = x[i] > x[best] ? i : best;
  x[best] = -kInfinity;
  return best;
}

// Rules out the experts of all but the best groups. A group's score is the sum of its two best.
inline void keep_best_groups(const RouteParams& p, float* ranking, float* group_scores) {
  const int64_t size = p.width / p.groups;
  for (int64_t group = 0; group < p.groups; ++group) {
    float first = -kInfinity, second = -kInfinity;
    for (int64_t i = group * size; i < (group + 1) * size; ++i) {
      second = greater(second, lesser(first, ranking[i])), first = greater(first, ranking[i]);
    }
    group_scores[group] = first + second;
  }
  for (int64_t i = 0; i < p.top_groups; ++i) take_largest(group_scores, p.groups);
  for (int64_t i = 0; i < p.width; ++i) ranking[i] = group_scores[i / size] == -kInfinity ? ranking[i] : -kInfinity;
}

inline void route_row(const RouteParams& p, int64_t token) {
  const int64_t count = p.width;
  float *scores = task_scratch().take<float>(2 * count + p.groups), *ranking = scores + count;
  widen(p.dtype, p.x, token * count, count, scores);
  float top = -kInfinity, total = 0;
  for (int64_t i = 0; i < count; ++i) top = greater(top, scores[i]);
  for (int64_t i = 0; i < count; ++i) {
    total += scores[i] = p.sigmoid ? 1 / (1 + expf(-scores[i])) : expf(scores[i] - top);
  }
  for (int64_t i = 0; i < count; ++i) {
    if (!p.sigmoid) scores[i] /= total;
    // An expert whose score is NaN is chosen, so that the NaN reaches the logits.
    ranking[i] = scores[i] != scores[i] ? kInfinity : scores[i] + (p.bias ? p.bias[i] : 0);
  }
  if (p.top_groups < p.groups) keep_best_groups(p, ranking, ranking + count);
  int64_t* experts = p.experts + token * p.top_k;
  float chosen = 1e-20f;
  for (int64_t i = 0; i < p.top_k; ++i) chosen += scores[experts[i] = take_largest(ranking, count)];
  const float factor = static_cast<float>(p.scale) / (p.normalize ? chosen : 1);
  for (int64_t i = 0; i < p.top_k; ++i)
    p.weights[token * p.top_k + i] = scores[experts[i]] * factor * (p.factors ? p.factors[experts[i]] : 1);
}

inline void combine_row(const CombineParams& p, int64_t token) {
  const int64_t width = p.width;
  float *total = task_scratch().take<float>(2 * width), *row = total + width;
  if (p.shared) {
    widen(p.dtype, p.shared, token * width, width, total);
  } else {
    memset(total, 0, width * sizeof(float));
  }
  for (int64_t at = token * p.top_k; at < (token + 1) * p.top_k; ++at) {
    const float weight = p.weights[at];
    widen(p.dtype, p.x, p.places[at] * width, width, row);
    for (int64_t i = 0; i < width; ++i) total[i] += weight * row[i];
  }
  narrow(total, width, p.dtype, p.out, token * width);
}

}  // namespace tllm::TLLM_PATH
