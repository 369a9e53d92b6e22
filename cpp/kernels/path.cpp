// All kernels for the instruction set that TLLM_PATH names.
//
// The linker keeps one copy of an inline function, which might be the one compiled here with instructions that the CPU
// lacks. So whatever this file uses outside its own namespace must be TLLM_INLINE or compiled elsewhere.
#include "kernels/gemm/linear_task.h"
#include "kernels/gemm/packed_task.h"
#include "kernels/kernels.h"
#include "kernels/moe/moe_tasks.h"
#include "kernels/nvfp4_kv/cpu/append.h"
#include "kernels/nvfp4_kv/cpu/decode.h"
#include "kernels/nvfp4_kv/cpu/prefill.h"
#include "kernels/rows/row_tasks.h"

namespace tllm::TLLM_PATH {

extern const Kernels kKernels{TLLM_PATH_NAME, append,        decode,      merge,         prefill,    widen_inputs,
                              linear,         stream_linear, widen_block, packed_linear, gather_row, norm_row,
                              cos_sin_row,    rope_row,      gate_row,    route_row,     combine_row};

}  // namespace tllm::TLLM_PATH
