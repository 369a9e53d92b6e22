# Llama's are the figures of NVIDIA's TensorRT-LLM, not measured here. The NVFP4 cache is held to the FP8 cache's.
meta-llama/Llama-3.1-8B-Instruct:
  - {dtype: bfloat16, quant_algo: FP8, accuracy: 67.93}
  - {dtype: bfloat16, quant_algo: FP8, kv_cache_quant_algo: FP8, accuracy: 67.87}
  - {dtype: bfloat16, quant_algo: FP8, kv_cache_quant_algo: NVFP4, accuracy: 67.87}
tiny-llama:
  - {dtype: bfloat16, quant_algo: FP8, accuracy: 100, num_samples: 16}
  - {dtype: bfloat16, quant_algo: FP8, kv_cache_quant_algo: FP8, accuracy: 100, num_samples: 16}
  - {dtype: bfloat16, quant_algo: FP8, kv_cache_quant_algo: NVFP4, accuracy: 100, num_samples: 16}
