"""Upstream's newer import path for these."""

from tensorrt_llm.config.sampling_params import GuidedDecodingParams, LogitsProcessor, SamplingParams

__all__ = ["GuidedDecodingParams", "LogitsProcessor", "SamplingParams"]
