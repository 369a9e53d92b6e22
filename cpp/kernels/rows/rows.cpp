#include "kernels/kernels.h"

namespace tllm {
namespace {

template <class Element>
void gather_columns(const ColumnsParams& p, int64_t token) {
  const Element* x = static_cast<const Element*>(p.x) + token * p.source_width;
  Element* out = static_cast<Element*>(p.out) + token * p.width;
  for (int64_t i = 0; i < p.width; ++i) out[i] = x[p.columns[i]];
}

}  // namespace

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
void run(const Kernels& kernels, const Threads& threads, const GatedNormParams& p) {
  for_each_row(threads, p, kernels.gated_norm);
}
void run(const Kernels&, const Threads& threads, const ColumnsParams& p) {
  require_indices(p.columns, p.width, p.source_width, "a column to gather lies outside the tensor");
  for_each_row(threads, p, p.dtype == DType::kFloat32 ? gather_columns<uint32_t> : gather_columns<uint16_t>);
}

}  // namespace tllm
