// The cache format of this build. Tensor cores have no float32, so that one has no row.
#pragma once

#include "kernels/nvfp4_kv/cuda/format_nvfp4.h"
#include "kernels/nvfp4_kv/cuda/format_rows.h"

namespace tllm::gpu {

template <CacheFormat>
struct FormatFor;
// clang-format off
template <> struct FormatFor<CacheFormat::kBfloat16> : WideFormat<Bf16> {};
template <> struct FormatFor<CacheFormat::kFloat16> : WideFormat<Fp16> {};
template <> struct FormatFor<CacheFormat::kFp8> : Fp8Format<false> {};
template <> struct FormatFor<CacheFormat::kFp8Dynamic> : Fp8Format<true> {};
template <> struct FormatFor<CacheFormat::kNvfp4> : Nvfp4Format {};
// clang-format on

using Format = FormatFor<kFormat>;

}  // namespace tllm::gpu
