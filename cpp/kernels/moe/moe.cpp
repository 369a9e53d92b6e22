#include <algorithm>
#include <numeric>

#include "kernels/kernels.h"

namespace tllm {

void run(const Kernels& kernels, const Threads& threads, const RouteParams& p) {
  for_each_row(threads, p, kernels.route);
}

// A stable counting sort.
void run(const Kernels&, const Threads&, const SortParams& p) {
  const int64_t count = p.tokens * p.top_k;
  require_indices(p.experts, count, p.num_experts, "a token is routed to an expert that does not exist");
  std::vector<int64_t> counts(p.num_experts);
  for (int64_t i = 0; i < count; ++i) ++counts[p.experts[i]];
  std::exclusive_scan(counts.begin(), counts.end(), p.ends, int64_t{0});
  for (int64_t i = 0; i < count; ++i) p.rows[p.places[i] = p.ends[p.experts[i]]++] = i / p.top_k;
}

void run(const Kernels& kernels, const Threads& threads, const CombineParams& p) {
  require_indices(p.places, p.tokens * p.top_k, p.tokens * p.top_k, "an expert's output lies outside the tensor");
  for_each_row(threads, p, kernels.combine);
}

}  // namespace tllm
