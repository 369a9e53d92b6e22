// All kernels for the instruction set that TLLM_PATH names.
//
// The linker keeps one copy of an inline function, which might be the one compiled here with instructions that the CPU
// lacks. So whatever this file uses outside its own namespace must be TLLM_INLINE or compiled elsewhere.
#include "kernels/gemm/linear_task.h"
#include "kernels/gemm/lora_task.h"
#include "kernels/gemm/packed_task.h"
#include "kernels/indexer/index_tasks.h"
#include "kernels/kernels.h"
#include "kernels/moe/moe_tasks.h"
#include "kernels/nvfp4_kv/cpu/append.h"
#include "kernels/nvfp4_kv/cpu/decode.h"
#include "kernels/nvfp4_kv/cpu/prefill.h"
#include "kernels/nvfp4_kv/cpu/sparse.h"
#include "kernels/recurrent/conv_task.h"
#include "kernels/recurrent/scan_task.h"
#include "kernels/rows/row_tasks.h"

namespace tllm::TLLM_PATH {

extern const Kernels kKernels{TLLM_PATH_NAME, append,        decode,      merge,         prefill,         widen_inputs,
                              linear,         stream_linear, widen_block, packed_linear, gather_row,      norm_row,
                              cos_sin_row,    rope_row,      gate_row,    route_row,     combine_row,     attend_chosen,
                              gated_norm_row, head_linear,   conv,        scan,          store_index_key, score_entries,
                              packed_row,     lora};

}  // namespace tllm::TLLM_PATH
