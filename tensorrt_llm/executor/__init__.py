"""Upstream's import path for requests and their results."""

from tensorrt_llm._torch.sampling.logprobs import Logprob
from tensorrt_llm.config.lora import LoRARequest
from tensorrt_llm.errors import RequestError
from tensorrt_llm.llmapi.outputs import CompletionOutput
from tensorrt_llm.llmapi.outputs import RequestOutput as GenerationResult

__all__ = ["CompletionOutput", "GenerationResult", "LoRARequest", "Logprob", "RequestError"]
