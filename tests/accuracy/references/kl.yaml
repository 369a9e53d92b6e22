# Measured on a CPU. The model runs in BF16, whose own rounding is the whole of an unquantized cache's entry.
HuggingFaceTB/SmolLM2-135M-Instruct:
  - {dtype: bfloat16, accuracy: 0.00088}
  - {dtype: bfloat16, kv_cache_quant_algo: FP8, accuracy: 0.00529}
  - {dtype: bfloat16, kv_cache_quant_algo: NVFP4, accuracy: 0.00181}
  - {dtype: bfloat16, quant_algo: FP8, accuracy: 0.000887}
  - {dtype: bfloat16, quant_algo: FP8, kv_cache_quant_algo: FP8, accuracy: 0.00593}
  - {dtype: bfloat16, quant_algo: FP8, kv_cache_quant_algo: NVFP4, accuracy: 0.00174}
  - {dtype: bfloat16, quant_algo: NVFP4, accuracy: 0.000858}
  - {dtype: bfloat16, quant_algo: NVFP4, kv_cache_quant_algo: FP8, accuracy: 0.00599}
  - {dtype: bfloat16, quant_algo: NVFP4, kv_cache_quant_algo: NVFP4, accuracy: 0.00153}
ibm-granite/granite-3.1-1b-a400m-instruct:
  - {dtype: bfloat16, kv_cache_quant_algo: FP8, accuracy: 0.0112}
  - {dtype: bfloat16, kv_cache_quant_algo: NVFP4, accuracy: 0.00321}
