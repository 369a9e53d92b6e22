// The table of cache formats.
#pragma once

#include "kernels/nvfp4_kv/cpu/format_nvfp4.h"
#include "kernels/nvfp4_kv/cpu/format_rows.h"

namespace tllm::TLLM_PATH {

// Calls f with a value of the type that implements `format`.
template <class Function>
void with_format(CacheFormat format, Function f) {
  switch (format) {
    case CacheFormat::kFloat32:
      return f(RowFormat<float>{});
    case CacheFormat::kBfloat16:
      return f(RowFormat<Bf16>{});
    case CacheFormat::kFloat16:
      return f(RowFormat<Fp16>{});
    case CacheFormat::kFp8:
      return f(RowFormat<E4m3>{});
    case CacheFormat::kFp8Dynamic:
      return f(RowFormat<E4m3, true>{});
    case CacheFormat::kNvfp4:
      return f(nvfp4::Format{});
  }
}

}  // namespace tllm::TLLM_PATH
