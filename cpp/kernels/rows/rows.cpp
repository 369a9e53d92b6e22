#include <algorithm>

#include "kernels/kernels.h"

namespace tllm {
namespace {

constexpr int64_t kTaskValues = 4096;  // Fewer are not worth another thread.

template <class Params>
void for_each_row(const Threads& threads, const Params& p, void (*task)(const Params&, int64_t)) {
  const int64_t rows = (kTaskValues + p.width - 1) / p.width;
  run_tasks(threads, (p.tokens + rows - 1) / rows, [&](int64_t i) {
    for (int64_t token = i * rows; token < std::min(p.tokens, (i + 1) * rows); ++token) task(p, token);
  });
}

}  // namespace

void run(const Kernels& kernels, const Threads& threads, const NormParams& p) {
  for_each_row(threads, p, kernels.norm);
}
void run(const Kernels& kernels, const Threads& threads, const RopeParams& p) {
  for_each_row(threads, p, kernels.rope);
}
void run(const Kernels& kernels, const Threads& threads, const GateParams& p) {
  for_each_row(threads, p, kernels.gate);
}

}  // namespace tllm
