"""The layers of Llama and its like, on a CPU, as nine kernels each in place of transformers' many small operations."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tensorrt_llm._torch.kernels.cpu.rows import HeadNorms, add_and_norm, gate, rotate
from tensorrt_llm._torch.models.decoder import Attend, Decoder
from tensorrt_llm._torch.modules.linear import Linear, whole_of

# Each computes exactly what `FusedLayers` does, which tests/integration/test_models.py holds against transformers.
_CLASSES = {
    f"transformers.models.{name.lower()}.modeling_{name.lower()}.{name}ForCausalLM"
    for name in ("Llama", "Mistral", "Phi3", "Qwen2", "Qwen3", "SmolLM3")
}


class _Layer(NamedTuple):
    first_norm: Any
    qkv: Linear
    rotates: bool
    head_norms: HeadNorms | None
    output: Linear
    second_norm: Any
    gate_up: Linear
    down: Linear


class Inputs(NamedTuple):
    """All in float32, with a row for each token."""

    stream: Tensor
    cos: Tensor
    sin: Tensor


class FusedLayers:
    """The residual stream and RoPE's tables stay in float32, so a 16-bit model rounds less than in transformers."""

    def __init__(self, decoder: Decoder, layers: list[_Layer]) -> None:
        self._model, self._shapes, self._layers = decoder.model, decoder.shapes, layers

    @classmethod
    def of(cls, decoder: Decoder) -> "FusedLayers | None":
        """None if the model is of another kind."""
        model, layers = decoder.model, []
        if f"{type(model).__module__}.{type(model).__name__}" not in _CLASSES or model.config.hidden_act != "silu":
            return None
        for layer in model.model.layers:
            attention, mlp = layer.self_attn, layer.mlp
            qkv = getattr(attention, "qkv_proj", None) or whole_of(attention.q_proj)
            gate_up = getattr(mlp, "gate_up_proj", None) or whole_of(mlp.gate_proj)
            if qkv is None or gate_up is None:
                return None
            norms = None
            if hasattr(attention, "q_norm"):
                norms = HeadNorms(attention.q_norm.weight, attention.k_norm.weight, attention.q_norm.variance_epsilon)
            first = layer.input_layernorm, qkv, getattr(attention, "use_rope", True), norms, attention.o_proj
            layers.append(_Layer(*first, layer.post_attention_layernorm, gate_up, mlp.down_proj))
        return cls(decoder, layers)

    def logits(self, token_ids: Tensor, positions: Tensor, rows: Tensor, attend: Attend) -> Tensor:
        """As `Decoder.logits`."""
        return self.head(self.run(self.inputs(token_ids, positions), attend), rows)

    def inputs(self, token_ids: Tensor, positions: Tensor) -> Inputs:
        stream = self._model.model.embed_tokens(token_ids).float()
        cos, sin = self._model.model.rotary_emb(stream, positions[None])
        return Inputs(stream, cos[0].float().contiguous(), sin[0].float().contiguous())

    def run(self, inputs: Inputs, attend: Attend) -> Tensor:
        """Uses up the stream, and returns what the head reads."""
        (stream, cos, sin), x = inputs, None
        for index, (layer, shape) in enumerate(zip(self._layers, self._shapes, strict=True)):
            qkv = layer.qkv(_norm(layer.first_norm, stream, x))
            if layer.rotates:
                rotate(qkv, shape.heads, shape.kv_heads, cos, sin, layer.head_norms)
            q, k, v = qkv.split([heads * shape.key_dim for heads in (shape.heads, shape.kv_heads, shape.kv_heads)], 1)
            x = layer.output(attend(index, q, k, v))
            x = layer.down(gate(layer.gate_up(_norm(layer.second_norm, stream, x))))
        return _norm(self._model.model.norm, stream, x)

    def head(self, hidden: Tensor, rows: Tensor) -> Tensor:
        logits: Tensor = self._model.lm_head(hidden.index_select(0, rows)).to(torch.float32)
        return logits


def _norm(module: Any, stream: Tensor, x: Tensor | None) -> Tensor:
    return add_and_norm(stream, x, module.weight, module.variance_epsilon)
