"""One rank's part of a vLLM model, as a `Decoder`, so that calibration runs on it as on our own."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.linear import LinearBase

from tensorrt_llm._torch.models.decoder import Decoder
from tensorrt_llm._torch.modules.mixers.attention import AttentionShape
from tensorrt_llm._torch.modules.mixers.interface import Mixers
from tensorrt_llm.errors import UnsupportedError
from tensorrt_llm.quantization.calibration_file import digest


def matrix_of_linear(linear: Any) -> Tensor:
    """[outputs, inputs] on this rank. vLLM repacks weights for its kernels, so they are read from what it computes."""
    inputs, device = getattr(linear, "input_size_per_partition", linear.input_size), next(linear.parameters()).device
    matrix: Tensor = linear.quant_method.apply(
        linear, torch.eye(inputs, dtype=linear.params_dtype, device=device), None
    )
    return matrix.T


@dataclass(frozen=True, kw_only=True)
class VllmDecoder(Decoder):
    vllm_config: Any
    layers: list[Any]  # vLLM's `Attention`, inside each of `attention_modules`.

    @classmethod
    def of(cls, model: Any, config: Any) -> "VllmDecoder":
        named = {name: each for name, each in model.named_modules() if isinstance(each, Attention)}
        parents = [model.get_submodule(name.rpartition(".")[0]) for name in named]
        layers, settings = list(named.values()), config.model_config
        sizes = settings.get_vocab_size(), settings.max_model_len
        return cls(model, parents, list(map(_shape, layers)), *sizes, vllm_config=config, layers=layers)

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = self.vllm_config.model_config.dtype
        return dtype

    @property
    def device(self) -> torch.device:
        device: torch.device = next(self.model.parameters()).device
        return device

    def with_fingerprint(self) -> "VllmDecoder":
        """Of what it computes, since vLLM's weights have no fixed layout. Each token attends to itself."""

        def own_values(layer: int, q: Tensor, k: Tensor, v: Tensor, index: Tensor | None) -> Tensor:
            seen[f"keys.{layer}"] = k.cpu()
            return self.shapes[layer].attend_to_self(v)

        seen: dict[str, Tensor] = {}
        positions = torch.arange(4, device=self.device)
        token_ids = self.vocab_size // (positions + 2)
        seen["logits"] = self.logits(token_ids, positions, positions, Mixers(own_values)).cpu()
        return replace(self, fingerprint=digest(seen))

    def settings(self) -> dict[str, Any]:
        rank = get_tensor_model_parallel_rank(), self.vllm_config.parallel_config.tensor_parallel_size
        return {"config": self.vllm_config.model_config.hf_config.to_dict(), "rank": rank}

    def _matrix(self, linear: Any) -> Tensor | None:
        return matrix_of_linear(linear) if isinstance(linear, LinearBase) else None

    @torch.no_grad()
    def logits(self, token_ids: Tensor, positions: Tensor, rows: Tensor, mixers: Mixers) -> Tensor:
        def forward(layer: int, *qkv: Tensor, **_: object) -> Tensor:
            assert mixers.attend is not None
            q, k, v = (x.flatten(1) for x in qkv[:3])
            return mixers.attend(layer, q, k, v, None)

        own = [vars(layer).get("forward") for layer in self.layers]
        try:
            for index, layer in enumerate(self.layers):
                layer.forward = partial(forward, index)
            with set_forward_context(None, self.vllm_config, num_tokens=len(token_ids), skip_compiled=True):
                hidden = self.model(input_ids=token_ids, positions=positions)
        finally:
            for layer, previous in zip(self.layers, own, strict=True):
                vars(layer).pop("forward", None)
                vars(layer).update({"forward": previous} if previous else {})
        logits: Tensor = self.model.compute_logits(hidden[rows]).float()
        return logits


def _shape(layer: Any) -> AttentionShape:
    impl = layer.impl
    if getattr(impl, "alibi_slopes", None) is not None or layer.kv_sharing_target_layer_name:
        raise UnsupportedError(f"{layer.layer_name} uses ALiBi or another layer's keys, which cannot be calibrated")
    sinks, cap = getattr(impl, "sinks", None), getattr(impl, "logits_soft_cap", None) or None
    sizes = layer.num_heads, layer.num_kv_heads, layer.head_size, layer.head_size_v
    return AttentionShape(*sizes, impl.scale, layer.sliding_window, cap, None if sinks is None else sinks.float())
