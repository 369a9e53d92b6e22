"""Answers a prompt on the NVFP4 cache. The load log gives its bytes a token beside BF16's."""

import sys

from tensorrt_llm import LLM, SamplingParams
from tensorrt_llm.llmapi import KvCacheConfig

prompt = " ".join(sys.argv[1:]) or "The capital of France is"
llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", kv_cache_config=KvCacheConfig(dtype="nvfp4"))
print(prompt + llm.generate(prompt, SamplingParams(max_tokens=32)).outputs[0].text)
