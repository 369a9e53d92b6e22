"""Attention in a lowered model."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tensorrt_llm._torch.kernels import ops
from tensorrt_llm._torch.kernels.reference.activations import InputFormat, Quantized
from tensorrt_llm._torch.kernels.reference.rows import Activation
from tensorrt_llm._torch.models.blocks import Body, Norm, StepValues, gated
from tensorrt_llm._torch.models.decoder import Decoder, output_projection
from tensorrt_llm._torch.models.families import Family
from tensorrt_llm._torch.modules.linear import Layer, apply, input_format_of, joined
from tensorrt_llm._torch.modules.mixers.attention import AttentionShape
from tensorrt_llm._torch.modules.mixers.interface import attend
from tensorrt_llm._torch.modules.mixers.latent import UpProjections, up_projections_of


@dataclass(frozen=True, eq=False)
class SelfAttention:
    layer: int  # Among the attention layers.
    shape: AttentionShape
    qkv: Layer  # Only q, if the layer reads another's keys and values.
    columns: Tensor | None  # Where q, k and v lie in its output, if not side by side.
    gate_columns: Tensor | None  # And a gate for the output, if there is one.
    output: Layer
    rope: int | None  # Which of the model's.
    norms: tuple[Tensor | None, Tensor | None, Tensor | None]  # Of q, k and v.
    epsilon: float
    is_shared: bool
    input_format: InputFormat | None

    def __call__(self, x: Tensor, step: StepValues, quantized: Quantized | None = None) -> Tensor:
        shape, projected = self.shape, apply(self.qkv, x, quantized)
        qkv = projected if self.columns is None else ops.gather_columns(projected, self.columns)
        angles, kv_heads = (
            None if self.rope is None else step.cos_sin[self.rope],
            shape.kv_heads * (shape.source is None),
        )
        q, k, v = ops.rope(qkv, shape.heads, kv_heads, angles, *self.norms, self.epsilon)
        if shape.source is not None:
            k, v = step.shared_kv[shape.source]
        elif self.is_shared:
            step.shared_kv[self.layer] = k, v
        out = attend(q, k, v, None, self.layer, shape.heads * shape.value_dim)
        if self.gate_columns is not None:
            out = gated(out, ops.gather_columns(projected, self.gate_columns), Activation.SIGMOID.value)
        return self.output(out)


@dataclass(frozen=True, eq=False)
class LatentAttention:
    layer: int
    shape: AttentionShape
    queries: tuple[Layer, ...]  # One after another.
    query_columns: Tensor  # Each head's RoPE channels first, paired as `ops.rope` takes them.
    compress: Layer
    key_columns: Tensor
    latent_norm: Norm
    up: UpProjections
    output: Layer
    rope: int | None

    def __call__(self, x: Tensor, step: StepValues) -> Tensor:
        shape, q, compressed = self.shape, x, self.compress(x)
        for each in self.queries:
            q = each(q)
        q, k = ops.gather_columns(q, self.query_columns), ops.gather_columns(compressed, self.key_columns)
        if self.rope is not None:
            q = ops.rope(q, shape.heads, 0, step.cos_sin[self.rope], None, None, None, 0.0)[0]
            k = ops.rope(k, 1, 0, step.cos_sin[self.rope], None, None, None, 0.0)[0]
        q, latent = ops.head_linear(q, self.up.keys), self.latent_norm(compressed[:, : shape.value_dim])
        return self.output(
            self.up.unfold_outputs(attend(q, k, latent, None, self.layer, shape.heads * shape.value_dim))
        )


def lower_attention(module: Any, decoder: Decoder, family: Family, rope: int | None, epsilon: float) -> Body:
    layer = decoder.attention_modules.index(module)
    shape = decoder.shapes[layer]
    if up := up_projections_of(module):
        return _lower_latent(module, layer, shape, up, family, rope)
    names = tuple(each for each in ("q_proj", "k_proj", "v_proj") if getattr(module, each, None) is not None)
    keys, queries = shape.kv_heads * shape.key_dim, shape.heads * shape.key_dim
    columns = gate_columns = None
    if family.gated_attention:  # Each query head is followed by its gate.
        numbers = torch.arange(2 * (queries + keys), device=decoder.device)
        own, gates = numbers[: 2 * queries].view(shape.heads, 2, -1).unbind(1)
        columns, gate_columns = torch.cat([own.flatten(), numbers[2 * queries :]]), gates.flatten()
    elif names == ("q_proj", "k_proj"):  # Its values are its keys, before their norm and RoPE.
        numbers = torch.arange(queries + keys, device=decoder.device)
        columns = torch.cat([numbers, numbers[queries:]])

    def norm(side: str) -> Tensor | None:
        found = getattr(module, f"{side}_norm", None) or getattr(module, f"{side}_layernorm", None)
        if found is None:
            return None
        return (
            family.norm_weight(found)
            if hasattr(found, "weight")
            else torch.ones(shape.value_dim, device=decoder.device)
        )

    norms = (norm("q"), norm("k"), norm("v")) if shape.source is None else (norm("q"), norm("q"), None)
    qkv, is_shared = getattr(module, "qkv_proj", None) or joined(module, names), len(decoder.readers(layer)) > 1
    return SelfAttention(
        layer,
        shape,
        qkv,
        columns,
        gate_columns,
        output_projection(module),
        rope,
        norms,
        epsilon,
        is_shared,
        input_format_of(qkv),
    )


def _lower_latent(
    module: Any, layer: int, shape: AttentionShape, up: UpProjections, family: Family, rope: int | None
) -> Body:
    def norm(of: Any) -> Norm:
        return Norm(family.norm_weight(of), len(of.weight), of.variance_epsilon)

    queries = (
        (module.q_proj,)
        if module.q_lora_rank is None
        else (module.q_a_proj, norm(module.q_a_layernorm), module.q_b_proj)
    )
    order = torch.arange(shape.key_dim, device=up.keys.device)
    if rope is not None and getattr(module.config, "rope_interleave", False):
        order = order.view(-1, 2).T.flatten()
    columns = up.rope_first.view(shape.heads, -1)
    query_columns = torch.cat([columns[:, order], columns[:, shape.key_dim :]], 1).flatten()
    compressed = module.kv_a_proj_with_mqa, order + shape.value_dim, norm(module.kv_a_layernorm)
    return LatentAttention(layer, shape, queries, query_columns, *compressed, up, module.o_proj, rope)
