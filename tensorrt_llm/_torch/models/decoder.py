"""A transformers model run on packed tokens, with its attention handed to the caller."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from tensorrt_llm._torch.modules.attention import AttentionShape
from tensorrt_llm.quantization.checkpoint.kv_scales import KvScales

IMPLEMENTATION = "trtllm"

# (layer, q, k, v), each [tokens, its heads * dim] -> [tokens, heads * value dim]
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Decoder:
    model: Any
    attention_modules: list[nn.Module]
    shapes: list[AttentionShape]
    vocab_size: int
    max_seq_len: int
    fingerprint: str = ""  # Of its weights.
    kv_scales: KvScales = field(default_factory=dict)  # The checkpoint's.

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = self.model.dtype
        return dtype

    @property
    def device(self) -> torch.device:
        device: torch.device = self.model.device
        return device

    def logits(self, token_ids: Tensor, positions: Tensor, rows: Tensor, attend: Attend) -> Tensor:
        """token_ids, positions: [tokens], of any sequences end to end -> float32 [rows, vocab]."""
        return run_packed(self.model, token_ids, positions, rows, attend)


def run_packed(model: Any, token_ids: Tensor, positions: Tensor, rows: Tensor, attend: Callable[..., Any]) -> Tensor:
    output = model(
        input_ids=token_ids[None],
        position_ids=positions[None],
        use_cache=False,
        logits_to_keep=rows,
        return_dict=True,
        trtllm_attend=attend,
    )
    logits: Tensor = output.logits[0].float()
    return logits


def _attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, *_: object, trtllm_attend: Attend, **__: object
) -> tuple[Tensor, None]:
    """q, k, v: [1, heads, tokens, dim]. The other arguments never change, and `probe` has read them."""
    heads, tokens = q.shape[1:3]
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    if torch.compiler.is_compiling():  # Whether `reshape` copies depends on the tokens, so one graph would not do.
        q, k, v = (x.clone(memory_format=torch.contiguous_format) for x in (q, k, v))
    q, k, v = (x.reshape(tokens, -1) for x in (q, k, v))
    return trtllm_attend(module.trtllm_layer, q, k, v).view(1, tokens, heads, -1), None


# With no mask function under this name, transformers builds no masks.
AttentionInterface.register(IMPLEMENTATION, _attention)
