"""The arguments of `LLM`."""

import os
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any, ClassVar, Literal

import torch
from pydantic import Field, PositiveInt, PrivateAttr, ValidationInfo, field_validator

from tensorrt_llm._torch.attention_backend.utils import get_attention_backend
from tensorrt_llm.config.cuda_graph import CudaGraphConfig
from tensorrt_llm.config.disaggregation import CacheTransceiverConfig
from tensorrt_llm.config.kv_cache import KvCacheConfig, dtype_name
from tensorrt_llm.config.lora import LoraConfig
from tensorrt_llm.config.speculative import SpeculativeConfig
from tensorrt_llm.config.torch_compile import TorchCompileConfig
from tensorrt_llm.config.without_effect import LlmTuning
from tensorrt_llm.errors import choose
from tensorrt_llm.quantization.config import QuantConfig
from tensorrt_llm.quantization.formats import FORMATS

MODEL_DTYPES = {"auto": None, "float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


class LlmArgs(LlmTuning):
    """docs/api.md describes each. On a loaded `LLM`, what was left open holds the value that it came to."""

    model: str
    tokenizer: Any = None
    skip_tokenizer_init: bool = False
    trust_remote_code: bool = False
    dtype: str = "auto"
    revision: str | None = None
    tokenizer_revision: str | None = None
    load_format: Literal["auto", "dummy"] = "auto"
    device: str | None = None
    tensor_parallel_size: PositiveInt = 1

    max_batch_size: PositiveInt = 2048
    max_num_tokens: PositiveInt = 8192
    max_input_len: PositiveInt | None = None  # Upstream's default of 1024 does not bind its PyTorch backend.
    max_seq_len: int | None = Field(None, ge=2)
    enable_chunked_prefill: bool = True
    attn_backend: str = "TRTLLM"
    kv_cache_config: KvCacheConfig = Field(default_factory=lambda: KvCacheConfig())
    cache_transceiver_config: CacheTransceiverConfig | None = None
    lora_config: LoraConfig | None = None
    enable_lora: bool = False  # For a `lora_config` at its defaults.
    speculative_config: SpeculativeConfig | None = None
    stream_interval: PositiveInt = 1
    enable_iter_perf_stats: bool = False
    guided_decoding_backend: Literal["llguidance", "xgrammar"] | None = None  # llguidance serves either way.
    print_iter_log: bool = False
    enable_attention_dp: bool = False  # On one rank it means nothing.

    cuda_graph_config: CudaGraphConfig | None = Field(
        default_factory=lambda: CudaGraphConfig(max_batch_size=256, enable_padding=True)
    )
    disable_overlap_scheduler: bool = False
    torch_compile_config: TorchCompileConfig | None = None

    backend: str = "pytorch"
    pipeline_parallel_size: int = 1
    moe_expert_parallel_size: int = 1
    moe_tensor_parallel_size: int | None = None  # Experts are split over all ranks.
    moe_cluster_parallel_size: int = 1
    context_parallel_size: int = 1
    max_beam_width: int = 1
    sparse_attention_config: Any = None
    kv_connector_config: Any = None
    kv_events_config: Any = None
    kv_cache_compression_config: Any = None
    peft_cache_config: Any = None
    orchestrator_type: str | None = None
    batched_logits_processor: Any = None
    enable_iter_req_stats: bool = False
    enable_lm_head_tp_in_adp: bool = False
    return_perf_metrics: bool = False
    encode_only: bool = False
    _unsupported: ClassVar[Mapping[str, str]] = {
        "backend": "any other backend",
        "pipeline_parallel_size": "pipeline parallelism",
        "moe_expert_parallel_size": "expert parallelism",
        "moe_cluster_parallel_size": "expert parallelism",
        "context_parallel_size": "context parallelism",
        "max_beam_width": "beam search",
        "sparse_attention_config": "choosing a sparse attention",
        "kv_connector_config": "an external KV store",
        "kv_events_config": "reporting cache events",
        "kv_cache_compression_config": "compressing only a part of the cache",
        "peft_cache_config": "sizing the adapters' cache apart from lora_config",
        "orchestrator_type": "another orchestrator",
        "batched_logits_processor": "a logits processor for whole batches",
        "enable_iter_req_stats": "a step's statistics by request",
        "enable_lm_head_tp_in_adp": "data-parallel attention",
        "return_perf_metrics": "a request's own timings",
        "encode_only": "an embedding model",
    }

    _weights: QuantConfig = PrivateAttr(default_factory=QuantConfig)  # What the checkpoint says, once it is loaded.

    @property
    def quant_config(self) -> QuantConfig:
        cache_format = FORMATS.get(self.kv_cache_config.dtype)
        return replace(deepcopy(self._weights), kv_cache_quant_algo=cache_format.quant_algo if cache_format else None)

    @property
    def max_drafts(self) -> int:
        return self.speculative_config.max_draft_len if self.speculative_config else 0

    @field_validator("model", mode="before")
    @classmethod
    def _path_as_text(cls, model: object) -> object:
        return os.fspath(model) if isinstance(model, os.PathLike) else model

    @field_validator("device", "load_format", "guided_decoding_backend", mode="before")
    @classmethod
    def _as_lower_case(cls, value: object) -> object:
        return value if value is None else str(value).lower()

    @field_validator("dtype", mode="before")
    @classmethod
    def _check_dtype(cls, dtype: object) -> str:
        choose("dtype", dtype_name(dtype), MODEL_DTYPES)
        return dtype_name(dtype)

    @field_validator("attn_backend")
    @classmethod
    def _check_backend(cls, name: str) -> str:
        get_attention_backend(name)
        return name.upper()

    @field_validator("moe_expert_parallel_size", "moe_tensor_parallel_size", "moe_cluster_parallel_size", mode="before")
    @classmethod
    def _unset_is_the_default(cls, value: object, info: ValidationInfo) -> object:
        return cls.model_fields[str(info.field_name)].default if value in (None, -1) else value

    @field_validator("enable_attention_dp", "moe_tensor_parallel_size")
    @classmethod
    def _fits_the_ranks(cls, value: int | None, info: ValidationInfo) -> int | None:
        ranks = info.data.get("tensor_parallel_size", 1)
        if info.field_name == "enable_attention_dp" and value and ranks > 1:
            raise ValueError("data-parallel attention is not supported; leave it out, or serve with --num_replicas")
        if info.field_name == "moe_tensor_parallel_size" and value not in (None, ranks):
            raise ValueError(f"it is {value} but experts are split over all {ranks} ranks; leave it out")
        return value

    @field_validator("max_batch_size", "max_num_tokens", "max_beam_width", mode="before")
    @classmethod
    def _none_is_the_default(cls, value: object, info: ValidationInfo) -> object:
        return cls.model_fields[str(info.field_name)].default if value is None else value
