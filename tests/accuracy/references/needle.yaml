# Measured on a CPU.
HuggingFaceTB/SmolLM2-135M-Instruct:
  - {dtype: bfloat16, accuracy: 95.0}
  - {dtype: bfloat16, kv_cache_quant_algo: FP8, accuracy: 95.0}
  - {dtype: bfloat16, kv_cache_quant_algo: NVFP4, accuracy: 95.0}
  - {dtype: bfloat16, quant_algo: FP8, accuracy: 95.0}
  - {dtype: bfloat16, quant_algo: FP8, kv_cache_quant_algo: FP8, accuracy: 95.0}
  - {dtype: bfloat16, quant_algo: FP8, kv_cache_quant_algo: NVFP4, accuracy: 95.0}
  - {dtype: bfloat16, quant_algo: NVFP4, accuracy: 70.0}
  - {dtype: bfloat16, quant_algo: NVFP4, kv_cache_quant_algo: FP8, accuracy: 75.0}
  - {dtype: bfloat16, quant_algo: NVFP4, kv_cache_quant_algo: NVFP4, accuracy: 70.0}
ibm-granite/granite-3.1-1b-a400m-instruct:
  - {dtype: bfloat16, kv_cache_quant_algo: FP8, accuracy: 100.0}
  - {dtype: bfloat16, kv_cache_quant_algo: NVFP4, accuracy: 100.0}
