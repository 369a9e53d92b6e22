"""`vllm serve` with weights, activations, keys or values rounded to a format. docs/vllm.md lists the presets.

KV_QUANT_CFG=NVFP4_KV_CFG QUANT_CFG=NVFP4_DEFAULT_CFG python vllm_serve_fakequant.py MODEL --port 8001
"""

from tensorrt_llm.integrations.vllm.fakequant.serve import main

if __name__ == "__main__":
    main()
