// The CPU kernels' entry points, and the table of instruction sets ("paths") that they run on.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "common/parallel.h"
#include "kernels/gemm/params.h"
#include "kernels/moe/params.h"
#include "kernels/nvfp4_kv/cpu/tasks.h"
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
  void (*widen_block)(const PackedParams&, const TokenBlock&, float* x);
  void (*packed_linear)(const PackedParams&, const TokenBlock&, const float* x, int64_t tile);
  void (*gather)(const GatherParams&, int64_t token);
  void (*norm)(const NormParams&, int64_t token);
  void (*cos_sin)(const CosSinParams&, int64_t token);
  void (*rope)(const RopeParams&, int64_t token);
  void (*gate)(const GateParams&, int64_t token);
  void (*route)(const RouteParams&, int64_t token);
  void (*combine)(const CombineParams&, int64_t token);
};

// The paths in this build. It is the caller's job to choose one that the CPU can run.
std::vector<std::string> compiled_paths();
const Kernels& kernels_for(const std::string& path);

void run(const Kernels& kernels, const Threads& threads, const AttentionParams& params);
void run(const Kernels& kernels, const Threads& threads, const LinearParams& params);
void run(const Kernels& kernels, const Threads& threads, const PackedParams& params);
void run(const Kernels& kernels, const Threads& threads, const NormParams& params);
void run(const Kernels& kernels, const Threads& threads, const RopeParams& params);
void run(const Kernels& kernels, const Threads& threads, const GateParams& params);
void run(const Kernels& kernels, const Threads& threads, const GatherParams& params);
void run(const Kernels& kernels, const Threads& threads, const CosSinParams& params);
void run(const Kernels& kernels, const Threads& threads, const RouteParams& params);
void run(const Kernels& kernels, const Threads& threads, const SortParams& params);
void run(const Kernels& kernels, const Threads& threads, const CombineParams& params);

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
  if (kernel == "norm") return f(NormParams{});
  if (kernel == "rope") return f(RopeParams{});
  if (kernel == "gate") return f(GateParams{});
  if (kernel == "gather" || kernel == "embed") return f(GatherParams{});
  if (kernel == "cos_sin") return f(CosSinParams{});
  if (kernel == "route") return f(RouteParams{});
  if (kernel == "sort") return f(SortParams{});
  if (kernel == "combine") return f(CombineParams{});
  throw std::invalid_argument("there is no kernel named " + kernel);
}

}  // namespace tllm
