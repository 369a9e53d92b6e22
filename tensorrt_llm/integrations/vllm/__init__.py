"""The packed cache, and fake quantization, inside vLLM. docs/vllm.md is the manual."""
