"""A lowered model: embedding, blocks and head, written once over the op table. `lowering` builds it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tensorrt_llm._torch.kernels import ops
from tensorrt_llm._torch.modules.fused_moe import FusedMoE
from tensorrt_llm._torch.modules.mixers.attention import AttentionShape
from tensorrt_llm._torch.modules.mixers.interface import attend

Layer = Callable[[Tensor], Tensor]  # [tokens, inputs] -> [tokens, outputs]
# A mixer or a feed-forward. It also gets the step's cosines and sines, for each of the model's RoPEs.
Body = Callable[[Tensor, Sequence[Tensor]], Tensor]


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: Tensor  # float32 [pairs]
    scale: float


@dataclass(frozen=True, eq=False)
class SelfAttention:
    layer: int  # Among the attention layers.
    shape: AttentionShape
    qkv: Layer
    output: Layer
    rope: int | None  # Which of the model's.
    q_norm: Tensor | None
    k_norm: Tensor | None
    epsilon: float
    gated: bool  # In `qkv`'s output each query head is followed by a gate for that head's output.

    def __call__(self, x: Tensor, cos_sin: Sequence[Tensor]) -> Tensor:
        shape, qkv, gate = self.shape, self.qkv(x), None
        if self.gated:
            width = 2 * shape.heads * shape.key_dim
            queries, gate = qkv[:, :width].unflatten(1, (shape.heads, 2, -1)).unbind(2)
            qkv = torch.cat([queries.flatten(1), qkv[:, width:]], 1)
        angles = None if self.rope is None else cos_sin[self.rope]
        q, k, v = ops.rope(qkv, shape.heads, shape.kv_heads, angles, self.q_norm, self.k_norm, self.epsilon)
        out = attend(q, k, v, self.layer, shape.heads * shape.value_dim)
        return self.output(out if gate is None else out * gate.flatten(1).sigmoid())


@dataclass(frozen=True, eq=False)
class Recurrence:
    layer: Layer

    def __call__(self, x: Tensor, cos_sin: Sequence[Tensor]) -> Tensor:
        return self.layer(x)


@dataclass(frozen=True, eq=False)
class GatedActivation:
    kind: int  # An `Activation`.
    alpha: float = 0.0
    limit: float = 0.0

    def __call__(self, x: Tensor) -> Tensor:
        return ops.gated_activation(x, self.kind, self.alpha, self.limit)


@dataclass(frozen=True, eq=False)
class GatedMlp:
    gate_up: Layer
    activation: GatedActivation
    down: Layer

    def __call__(self, x: Tensor, cos_sin: Sequence[Tensor]) -> Tensor:
        return self.down(self.activation(self.gate_up(x)))


@dataclass(frozen=True, eq=False)
class Router:
    """Its GEMM, and the arguments of `ops.route`."""

    weight: Tensor  # [experts, hidden]
    bias: Tensor | None
    top_k: int
    sigmoid: bool
    ranking_bias: Tensor | None
    groups: int
    top_groups: int
    normalize: bool
    scale: float

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if x.dtype != self.weight.dtype:
            x = ops.gather_rows(x, None, 1.0, 0.0, self.weight.dtype)
        logits, groups = ops.linear(x, self.weight, self.bias), (self.groups, self.top_groups)
        return ops.route(logits, self.top_k, self.sigmoid, self.ranking_bias, *groups, self.normalize, self.scale)


@dataclass(frozen=True, eq=False)
class Mixture:
    router: Router
    experts: FusedMoE
    activation: GatedActivation
    shared: GatedMlp | None
    shared_gate: Layer | None

    def __call__(self, x: Tensor, cos_sin: Sequence[Tensor]) -> Tensor:
        shared = None if self.shared is None else self.shared(x, cos_sin)
        if shared is not None and self.shared_gate is not None:
            shared = shared * self.shared_gate(x).sigmoid()
        return self.experts.mix(x, *self.router(x), self.activation, shared)


@dataclass(frozen=True, eq=False)
class Branch:
    """residual += norm_after(body(norm_before(residual))). Each norm is an RMSNorm's float32 weight, or None."""

    norm_before: Tensor | None
    body: Body
    norm_after: Tensor | None


Block = tuple[Branch, ...]


@dataclass(frozen=True, eq=False)
class LoweredModel:
    """The residual stream and RoPE stay in float32, so a 16-bit model rounds less than in transformers."""

    embed: Layer  # Token ids -> float32 [tokens, hidden].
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
        return self.logits(self.run(self.blocks, self.embed(token_ids), positions)[1], rows)

    def run(self, blocks: Sequence[Block], residual: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The residual stream after these blocks, and its final norm. Each sum is fused with the norm after it."""
        cos_sin = [ops.cos_sin(positions, rope.frequencies, rope.scale) for rope in self.ropes]
        update = norm_after = None
        for block in blocks:
            for branch in block:
                residual, x = self._add_norm(residual, update, norm_after, branch.norm_before)
                update, norm_after = branch.body(x, cos_sin), branch.norm_after
        return self._add_norm(residual, update, norm_after, self.final_norm)

    def logits(self, hidden: Tensor, rows: Tensor) -> Tensor:
        logits = self.lm_head(ops.gather_rows(hidden, rows, 1.0, 0.0, self.dtype))
        return ops.gather_rows(logits, None, self.logit_scale, self.logit_cap, torch.float32)

    def _add_norm(
        self, residual: Tensor, update: Tensor | None, update_norm: Tensor | None, norm: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        return ops.add_norm(residual, update, update_norm, self.residual_scale, norm, self.epsilon, self.dtype)
