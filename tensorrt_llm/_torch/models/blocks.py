"""A lowered model: embedding, blocks and head, written once over the op table. `lowering` builds it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tensorrt_llm._torch.kernels import ops
from tensorrt_llm._torch.kernels.reference.activations import Quantized
from tensorrt_llm._torch.kernels.reference.rows import Activation
from tensorrt_llm._torch.modules.linear import Layer


@dataclass(frozen=True, eq=False)
class StepValues:
    """What blocks read besides the residual stream."""

    cos_sin: Sequence[Tensor]  # For each of the model's RoPEs.
    per_layer_inputs: Tensor | None  # [tokens, layers * their width]
    shared_kv: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)  # By the attention layer that made them.


# A mixer or a feed-forward: (x, StepValues) -> its update. One with an `input_format` may get a `Quantized` x third.
Body = Callable[..., Tensor]


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: Tensor  # float32 [pairs]
    scale: float


@dataclass(frozen=True, eq=False)
class Norm:
    """An RMSNorm of each `group` channels, outside the residual stream."""

    weight: Tensor
    group: int
    epsilon: float

    def __call__(self, x: Tensor) -> Tensor:
        return ops.gated_norm(x, None, Activation.IDENTITY.value, self.weight, self.group, self.epsilon, False)


def gated(x: Tensor, gate: Tensor, activation: int) -> Tensor:
    return ops.gated_norm(x, gate, activation, None, 0, 0.0, False)


@dataclass(frozen=True, eq=False)
class Recurrence:
    layer: Layer

    def __call__(self, x: Tensor, step: StepValues) -> Tensor:
        return self.layer(x)


@dataclass(frozen=True, eq=False)
class PerLayerInputs:
    """Gemma 4's second embedding, which has a part for each layer."""

    embed: Layer
    project: Layer
    norm: Norm
    scale: float
    dtype: torch.dtype

    def __call__(self, token_ids: Tensor, embeddings: Tensor) -> Tensor:
        projected = self.norm(self.project(ops.gather_rows(embeddings, None, 1.0, 0.0, self.dtype)))
        return ops.add_norm(self.embed(token_ids), projected, None, 1.0, self.scale, None, 0.0, self.dtype)[1]


@dataclass(frozen=True, eq=False)
class Branch:
    """residual = (residual + norm_after(body(norm_before(residual)))) * scale.

    Each norm is an RMSNorm's float32 weight, or None.
    """

    norm_before: Tensor | None
    body: Body
    norm_after: Tensor | None
    scale: float = 1.0


Block = tuple[Branch, ...]


@dataclass(frozen=True, eq=False)
class LoweredModel:
    """The residual stream and RoPE stay in float32, so a 16-bit model rounds less than in transformers."""

    embed: Layer  # Token ids -> float32 [tokens, hidden].
    per_layer_inputs: PerLayerInputs | None
    ropes: tuple[Rope, ...]
    blocks: tuple[Block, ...]
    final_norm: Tensor
    lm_head: Layer
    dtype: torch.dtype
    epsilon: float
    residual_scale: float
    logit_scale: float
    logit_cap: float  # 0 is none.

    def __call__(self, token_ids: Tensor, positions: Tensor, rows: Tensor) -> Tensor:
        """A `Forward`."""
        return self.logits(self.run(self.blocks, *self.begin(token_ids, positions))[1], rows)

    def begin(self, token_ids: Tensor, positions: Tensor) -> tuple[Tensor, StepValues]:
        residual = self.embed(token_ids)
        return residual, self.step_values(token_ids, positions, residual)

    def step_values(self, token_ids: Tensor, positions: Tensor, embeddings: Tensor) -> StepValues:
        cos_sin = [ops.cos_sin(positions, rope.frequencies, rope.scale) for rope in self.ropes]
        return StepValues(cos_sin, self.per_layer_inputs(token_ids, embeddings) if self.per_layer_inputs else None)

    def run(self, blocks: Sequence[Block], residual: Tensor, step: StepValues) -> tuple[Tensor, Tensor]:
        """The residual stream after these blocks, and its final norm. Each sum is fused with the norm after it."""
        update = last = None
        for block in blocks:
            for branch in block:
                arguments = self._sum_and_norm(residual, update, last, branch.norm_before)
                if (input_format := getattr(branch.body, "input_format", None)) is None:
                    residual, x = ops.add_norm(*arguments)
                    update, last = branch.body(x, step), branch
                else:
                    residual, x, *quantized = ops.add_norm_quantized(*arguments, *input_format)
                    update, last = branch.body(x, step, Quantized(*quantized)), branch
        return ops.add_norm(*self._sum_and_norm(residual, update, last, self.final_norm))

    def logits(self, hidden: Tensor, rows: Tensor) -> Tensor:
        logits = self.lm_head(ops.gather_rows(hidden, rows, 1.0, 0.0, self.dtype))
        return ops.gather_rows(logits, None, self.logit_scale, self.logit_cap, torch.float32)

    def _sum_and_norm(self, residual: Tensor, update: Tensor | None, of: Branch | None, norm: Tensor | None) -> Any:
        """The arguments of `add_norm`."""
        update_norm, scale = (None, 1.0) if of is None else (of.norm_after, of.scale)
        return residual, update, update_norm, self.residual_scale, scale, norm, self.epsilon, self.dtype
