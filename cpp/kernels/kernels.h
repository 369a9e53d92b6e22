// The CPU kernels' entry points, and the table of instruction sets ("paths") that they run on.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "common/parallel.h"
#include "kernels/gemm/params.h"
#include "kernels/indexer/params.h"
#include "kernels/moe/params.h"
#include "kernels/nvfp4_kv/cpu/tasks.h"
#include "kernels/recurrent/params.h"
#include "kernels/rows/params.h"

namespace tllm {

// One path's tasks. path.cpp is compiled once for each path, in a namespace of that name.
struct Kernels {
  const char* name;
  void (*append)(const AttentionCall&, const AppendTask&, bool values);
  void (*decode)(const AttentionCall&, const DecodeTask&);
  void (*merge)(const AttentionCall&, const DecodeTask&);
  void (*prefill)(const AttentionCall&, const QueryRows&);
  void (*widen_inputs)(const LinearParams&, int64_t token, float* x);
  void (*linear)(const LinearParams&, const float* x, int64_t token, int64_t feature);
  void (*stream_linear)(const LinearParams&, const float* x, int64_t feature, int features);
  void (*widen_block)(const PackedParams&, const TokenBlock&, int begin, float* x);
  void (*packed_linear)(const PackedParams&, const TokenBlock&, const float* x, int64_t tile);
  void (*gather)(const GatherParams&, int64_t token);
  void (*norm)(const NormParams&, int64_t token);
  void (*cos_sin)(const CosSinParams&, int64_t token);
  void (*rope)(const RopeParams&, int64_t token);
  void (*gate)(const GateParams&, int64_t token);
  void (*route)(const RouteParams&, int64_t token);
  void (*combine)(const CombineParams&, int64_t token);
  void (*attend_chosen)(const AttentionCall&, const QueryRows&);
  void (*gated_norm)(const GatedNormParams&, int64_t token);
  void (*head_linear)(const HeadLinearParams&, int64_t head);
  void (*conv)(const ConvParams&, const StateRow&, int64_t part);
  void (*scan)(const ScanParams&, const StateRow&, int64_t head);
  void (*store_index_key)(const IndexParams&, int64_t token, uint8_t* row);
  void (*score_entries)(const IndexParams&, const ScoreTask&);
  void (*packed_row)(const PackedRowsParams&, int64_t token);
  void (*lora)(const LoraParams&, const int64_t* tokens, int count, int64_t part);
};

// The paths in this build. It is the caller's job to choose one that the CPU can run.
std::vector<std::string> compiled_paths();
const Kernels& kernels_for(const std::string& path);

void run(const Kernels& kernels, const Threads& threads, const AttentionParams& params);
void run(const Kernels& kernels, const Threads& threads, const LinearParams& params);
void run(const Kernels& kernels, const Threads& threads, const PackedParams& params);
void run(const Kernels& kernels, const Threads& threads, const PackedRowsParams& params);
void run(const Kernels& kernels, const Threads& threads, const LoraParams& params);
void run(const Kernels& kernels, const Threads& threads, const NormParams& params);
void run(const Kernels& kernels, const Threads& threads, const RopeParams& params);
void run(const Kernels& kernels, const Threads& threads, const GateParams& params);
void run(const Kernels& kernels, const Threads& threads, const GatherParams& params);
void run(const Kernels& kernels, const Threads& threads, const CosSinParams& params);
void run(const Kernels& kernels, const Threads& threads, const RouteParams& params);
void run(const Kernels& kernels, const Threads& threads, const SortParams& params);
void run(const Kernels& kernels, const Threads& threads, const CombineParams& params);
void run(const Kernels& kernels, const Threads& threads, const GatedNormParams& params);
void run(const Kernels& kernels, const Threads& threads, const ColumnsParams& params);
void run(const Kernels& kernels, const Threads& threads, const HeadLinearParams& params);
void run(const Kernels& kernels, const Threads& threads, const ConvParams& params);
void run(const Kernels& kernels, const Threads& threads, const ScanParams& params);
void run(const Kernels& kernels, const Threads& threads, const IndexParams& params);

inline int64_t bytes_of(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

// Tokens of no sequence are padding. Their output is zero, so that it cannot put NaN into later layers.
template <class Row>
void zero_padding(const Row* sequences, int64_t count, int64_t tokens, void* out, int64_t row_bytes) {
  int64_t covered = 0;
  const auto zero_up_to = [&](int64_t token) {
    std::fill_n(static_cast<uint8_t*>(out) + covered * row_bytes, (token - covered) * row_bytes, uint8_t{0});
  };
  for (const Row* s = sequences; s != sequences + count; ++s) {
    if (s->new_tokens == 0) continue;
    zero_up_to(s->token_start);
    covered = s->token_start + s->new_tokens;
  }
  zero_up_to(tokens);
}

// Calls task(p, token) for each of p.tokens rows of p.width values.
template <class Params>
void for_each_row(const Threads& threads, const Params& p, void (*task)(const Params&, int64_t)) {
  constexpr int64_t kTaskValues = 4096;  // Fewer are not worth another thread.
  const int64_t rows = (kTaskValues + p.width - 1) / p.width;
  run_tasks(threads, (p.tokens + rows - 1) / rows, [&](int64_t i) {
    for (int64_t token = i * rows; token < std::min(p.tokens, (i + 1) * rows); ++token) task(p, token);
  });
}

// For indices that decide addresses.
inline void require_indices(const int64_t* indices, int64_t count, int64_t limit, const char* message) {
  if (!std::all_of(indices, indices + count, [&](int64_t i) { return i >= 0 && i < limit; })) {
    throw std::invalid_argument(message);
  }
}

// Calls f with an empty parameter struct of the kernel of that name.
template <class Function>
void with_params(const std::string& kernel, Function f) {
  if (kernel == "attention") return f(AttentionParams{});
  if (kernel == "linear") return f(LinearParams{});
  if (kernel == "packed_linear") return f(PackedParams{});
  if (kernel == "packed_rows") return f(PackedRowsParams{});
  if (kernel == "lora") return f(LoraParams{});
  if (kernel == "norm") return f(NormParams{});
  if (kernel == "rope") return f(RopeParams{});
  if (kernel == "gate") return f(GateParams{});
  if (kernel == "gather" || kernel == "embed") return f(GatherParams{});
  if (kernel == "cos_sin") return f(CosSinParams{});
  if (kernel == "route") return f(RouteParams{});
  if (kernel == "sort") return f(SortParams{});
  if (kernel == "combine") return f(CombineParams{});
  if (kernel == "gated_norm") return f(GatedNormParams{});
  if (kernel == "columns") return f(ColumnsParams{});
  if (kernel == "head_linear") return f(HeadLinearParams{});
  if (kernel == "conv") return f(ConvParams{});
  if (kernel == "scan") return f(ScanParams{});
  if (kernel == "index") return f(IndexParams{});
  throw std::invalid_argument("there is no kernel named " + kernel);
}

}  // namespace tllm
