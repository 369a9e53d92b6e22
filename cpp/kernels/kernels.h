// The CPU kernels' entry points, and the table of instruction sets ("paths") that they run on.
#pragma once

#include <string>
#include <vector>

#include "common/parallel.h"
#include "kernels/gemm/params.h"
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
  void (*norm)(const NormParams&, int64_t token);
  void (*rope)(const RopeParams&, int64_t token);
  void (*gate)(const GateParams&, int64_t token);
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

// Calls f with an empty parameter struct of the kernel of that name.
template <class Function>
void with_params(const std::string& kernel, Function f) {
  if (kernel == "attention") return f(AttentionParams{});
  if (kernel == "linear") return f(LinearParams{});
  if (kernel == "packed_linear") return f(PackedParams{});
  if (kernel == "norm") return f(NormParams{});
  if (kernel == "rope") return f(RopeParams{});
  if (kernel == "gate") return f(GateParams{});
  throw std::invalid_argument("there is no kernel named " + kernel);
}

}  // namespace tllm
