"""Latent attention (MLA) on the latent itself: its up-projections move into the query and the output."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tensorrt_llm._torch.kernels import ops

OUR_IMPLEMENTATIONS = "trtllm"  # How the names of all our attention functions begin.


@dataclass(frozen=True, eq=False)
class UpProjections:
    keys: Tensor  # [heads, rank, nope dim]
    values: Tensor  # [heads, value dim, rank]
    rope_first: Tensor  # The columns of transformers' queries, with each head's RoPE channels first.

    @classmethod
    def of(cls, matrix: Tensor, nope_dim: int, rope_dim: int, value_dim: int) -> "UpProjections":
        """matrix: [heads * (nope dim + value dim), rank]."""
        keys, values = matrix.unflatten(0, (-1, nope_dim + value_dim)).split([nope_dim, value_dim], 1)
        columns = torch.arange(len(keys) * (nope_dim + rope_dim), device=matrix.device).view(len(keys), -1)
        return cls(keys.mT.contiguous(), values.contiguous(), columns.roll(rope_dim, 1).flatten())

    def fold_queries(self, q: Tensor) -> Tensor:
        """[tokens, heads * (nope dim + RoPE dim)] -> [tokens, heads * (RoPE dim + rank)]"""
        return ops.head_linear(ops.gather_columns(q.contiguous(), self.rope_first), self.keys)

    def unfold_outputs(self, out: Tensor) -> Tensor:
        """[tokens, heads * rank] -> [tokens, heads * value dim]"""
        return ops.head_linear(out, self.values)


class KeepLatent:
    """Takes the place of a module's `expand_kv`. Our attention gets the RoPE key as k, and the latent as v."""

    def __init__(self, module: Any, up: UpProjections) -> None:
        self._module, self.up = module, up

    def __call__(self, latent: Tensor, rope_key: Tensor) -> tuple[Tensor, Tensor]:
        if self._module.config._attn_implementation.startswith(OUR_IMPLEMENTATIONS):
            return rope_key, latent
        expanded: tuple[Tensor, Tensor] = type(self._module).expand_kv(self._module, latent, rope_key)
        return expanded


def up_projections_of(module: Any) -> UpProjections | None:
    keeper = getattr(module, "expand_kv", None)
    return keeper.up if isinstance(keeper, KeepLatent) else None
