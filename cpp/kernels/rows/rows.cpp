#include "kernels/kernels.h"

namespace tllm {

void run(const Kernels& kernels, const Threads& threads, const GatherParams& p) {
  if (p.rows) require_indices(p.rows, p.tokens, p.source_rows, "a row to gather lies outside the tensor");
  for_each_row(threads, p, kernels.gather);
}
void run(const Kernels& kernels, const Threads& threads, const NormParams& p) {
  for_each_row(threads, p, kernels.norm);
}
void run(const Kernels& kernels, const Threads& threads, const CosSinParams& p) {
  for_each_row(threads, p, kernels.cos_sin);
}
void run(const Kernels& kernels, const Threads& threads, const RopeParams& p) {
  for_each_row(threads, p, kernels.rope);
}
void run(const Kernels& kernels, const Threads& threads, const GateParams& p) {
  for_each_row(threads, p, kernels.gate);
}

}  // namespace tllm
