// The CUDA kernels of one cache format (TLLM_FORMAT) and largest head size (TLLM_DIM). docs/cuda.md explains them.
#include "kernels/nvfp4_kv/cuda/append.h"
#include "kernels/nvfp4_kv/cuda/combine.h"
#include "kernels/nvfp4_kv/cuda/decode.h"
#include "kernels/nvfp4_kv/cuda/prefill.h"

namespace tllm::gpu {

constexpr int kDecodeWarpsPerSm = kDim <= 128 ? 16 : 8;

TLLM_KERNEL(tllm_append, kAppendThreads, 2) { append(Call(params)); }
TLLM_KERNEL(tllm_decode, kWarp, kDecodeWarpsPerSm) { decode<false>(Call(params)); }
TLLM_KERNEL(tllm_decode_capped, kWarp, kDecodeWarpsPerSm) { decode<true>(Call(params)); }
TLLM_KERNEL(tllm_combine, kCombineWarps* kWarp, 1) { combine(Call(params)); }
TLLM_KERNEL(tllm_prefill, kPrefillThreads, 2) { prefill(Call(params)); }

// What the launcher reads when it loads the module.
struct KernelShape {
  int threads, shared_bytes, rows;  // `rows` of queries or new tokens in a block.
};
struct ModuleShape {
  int params_bytes;
  KernelShape append, decode, decode_capped, combine, prefill;
};

constexpr int kSharedLimit = 99 * 1024;  // The least that a block may have from sm_80 on.
static_assert(greater(AppendMemory::kBytes, DecodeMemory::kBytes) <= kSharedLimit);
static_assert(greater(CombineMemory::kBytes, PrefillMemory::kBytes) <= kSharedLimit);

}  // namespace tllm::gpu

// nvcc finds a C name only outside of namespaces.
using namespace tllm::gpu;
extern "C" {
TLLM_GLOBAL ModuleShape tllm_shape = {sizeof(Params),
                                      {kAppendThreads, AppendMemory::kBytes, kRows},
                                      {kWarp, DecodeMemory::kBytes, kDecodeHeads},
                                      {kWarp, DecodeMemory::kBytes, kDecodeHeads},
                                      {kCombineWarps * kWarp, CombineMemory::kBytes, kRows},
                                      {kPrefillThreads, PrefillMemory::kBytes, kPrefillRows}};
}
