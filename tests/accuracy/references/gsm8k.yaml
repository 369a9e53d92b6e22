# Llama's are the figures of NVIDIA's TensorRT-LLM, not measured here. The NVFP4 cache is held to the FP8 cache's.
# They are as a third party quotes them, and are not confirmed.
meta-llama/Llama-3.1-8B-Instruct:
  - {dtype: bfloat16, quant_algo: FP8, accuracy: 74.30}
  - {dtype: bfloat16, quant_algo: FP8, kv_cache_quant_algo: FP8, accuracy: 72.85}
  - {dtype: bfloat16, quant_algo: FP8, kv_cache_quant_algo: NVFP4, accuracy: 72.85}
tiny-llama:
  - {dtype: bfloat16, quant_algo: FP8, accuracy: 100, num_samples: 16}
  - {dtype: bfloat16, quant_algo: FP8, kv_cache_quant_algo: FP8, accuracy: 100, num_samples: 16}
  - {dtype: bfloat16, quant_algo: FP8, kv_cache_quant_algo: NVFP4, accuracy: 100, num_samples: 16}
