"""Where transformers' Llama 4 needs a change to run on packed tokens, and on our experts."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def describe_experts(model: nn.Module) -> None:
    """Gives them the attributes by which we know other families' experts."""
    for module in model.modules():
        if type(module).__name__ == "Llama4TextExperts":
            vars(module).update(is_transposed=True, is_concatenated=True, has_gate=True, has_bias=False)
            vars(module)["_apply_gate"] = partial(_apply_gate, module.act_fn)


def _apply_gate(activation: Any, x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    out: Tensor = up * activation(gate)
    return out


def adapt_layers(model: nn.Module) -> None:
    """Once our linear layers and experts are installed."""
    for layer in [each for each in model.modules() if type(each).__name__ == "Llama4TextDecoderLayer"]:
        _adapt(layer)


def _adapt(layer: Any) -> None:
    if hasattr(layer.feed_forward, "experts"):
        layer.feed_forward.forward = partial(_mix_experts, layer.feed_forward)
    attention = layer.self_attn
    if attention.attn_temperature_tuning and not attention.use_rope:
        attention.attn_temperature_tuning, temperature = False, _Temperature(attention)
        layer.register_forward_pre_hook(temperature.note_positions, with_kwargs=True)
        attention.q_proj.register_forward_hook(temperature.scale_queries)


def _mix_experts(moe: Any, hidden_states: Tensor) -> tuple[Tensor, None]:
    """transformers runs every expert on every token. The router's weights scale the experts' inputs."""
    x = hidden_states.flatten(0, -2)
    logits, experts = nn.functional.linear(x, moe.router.weight).topk(moe.top_k)
    inputs = (x[:, None] * logits.float().sigmoid().to(x.dtype)[..., None]).flatten(0, 1)
    outputs = moe.experts(inputs, experts.view(-1, 1), torch.ones_like(logits).view(-1, 1))
    return moe.shared_expert(x) + outputs.unflatten(0, (-1, moe.top_k)).sum(1), None


class _Temperature:
    """Layers without RoPE sharpen attention with position. transformers counts the rows of the batch for that."""

    def __init__(self, attention: Any) -> None:
        self._floor, self._scale = attention.floor_scale, attention.attn_scale
        self._positions = torch.empty(0)

    def note_positions(self, _: nn.Module, __: object, keywords: dict[str, Any]) -> None:
        self._positions = keywords["position_ids"]

    def scale_queries(self, _: nn.Module, __: object, queries: Tensor) -> Tensor:
        scales: Tensor = ((self._positions.float() + 1) / self._floor).floor().log1p() * self._scale + 1
        return (queries * scales[..., None]).to(queries.dtype)
