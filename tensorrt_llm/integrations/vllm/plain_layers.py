"""A quantization method for vLLM that quantizes nothing, but keeps weights as plain matrices between `Tap`s.

vLLM's own methods repack their weights, and hide the experts' intermediate values inside one kernel.
"""

from collections.abc import Callable
from fnmatch import fnmatch
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import (
    LinearBase,
    LinearMethodBase,
    UnquantizedLinearMethod,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from tensorrt_llm.errors import UnsupportedError

METHOD = "trtllm_plain"
# Output layers and routers, which ModelOpt's presets leave alone too.
_LEFT_ALONE = ("*lm_head*", "*output_layer*", "*proj_out", "*.gate", "*.shared_expert_gate", "*router*", "*mtp.*")
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu2": lambda x: x.relu().square(),
}


class Tap(nn.Module):
    """A place to watch or replace. Among experts it also gets each row's expert, and where each expert's rows end."""

    def forward(self, x: Tensor, *_: Tensor) -> Tensor:
        return x


@register_weight_loader_v2_supported_method
class PlainLinear(LinearMethodBase):
    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        UnquantizedLinearMethod.create_weights(self, layer, *args, **kwargs)
        layer.input_quantizer, layer.output_quantizer = Tap(), Tap()

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        out: Tensor = layer.output_quantizer(functional.linear(layer.input_quantizer(x), layer.weight, bias))
        return out


class PlainExperts(FusedMoEMethodBase):
    """w13 is each expert's gate and up projections, and w2 its down projection."""

    def create_weights(self, layer: Any, **kwargs: Any) -> None:
        name = layer.activation.value
        if name.removesuffix("_no_mul") not in _ACTIVATIONS or layer.swiglu_limit or self.moe.has_bias:
            raise UnsupportedError(
                f"{layer.layer_name} has biases, or a clamped or unknown activation ({name}); "
                f"only experts with {', '.join(_ACTIVATIONS)} can be quantized inside vLLM"
            )
        self._activation = _ACTIVATIONS[name.removesuffix("_no_mul")]
        UnquantizedFusedMoEMethod.create_weights(self, layer, **kwargs)
        for tap in ("w13_input", "w13_output", "w2_input", "w2_output"):
            setattr(layer, f"{tap}_quantizer", Tap())

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: object) -> Tensor:
        ids = topk_ids.flatten().long()  # Negative for padding, and for another rank's expert.
        if layer.expert_map is not None:
            ids = torch.where(ids < 0, ids, layer.expert_map[ids])
        order = ids.argsort(stable=True)[int((ids < 0).sum()) :]
        ids, tokens, weights = ids[order], order // topk_ids.shape[1], topk_weights.flatten()[order, None]
        counts = ids.bincount(minlength=len(layer.w13_weight))

        def project(name: str, rows: Tensor) -> Tensor:
            parts = getattr(layer, f"{name}_input_quantizer")(rows, ids, counts.cumsum(0)).split(counts.tolist())
            out = torch.cat(list(map(functional.linear, parts, getattr(layer, f"{name}_weight"))))
            result: Tensor = getattr(layer, f"{name}_output_quantizer")(out)
            return result

        early = layer.apply_router_weight_on_input
        hidden = project("w13", (x[tokens] * weights).to(x.dtype) if early else x[tokens])
        gate, up = hidden.chunk(2, -1) if layer.activation.is_gated else (hidden, 1)
        out = project("w2", self._activation(gate) * up).float()
        return out.new_zeros(x.shape).index_add_(0, tokens, out if early else out * weights).to(x.dtype)


@register_quantization_config(METHOD)
class PlainConfig(QuantizationConfig):
    def get_name(self) -> str:
        return METHOD

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "PlainConfig":
        raise UnsupportedError("the checkpoint is quantized already; start from the unquantized model")

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        if isinstance(layer, RoutedExperts):
            return PlainExperts(layer.moe_config)
        if isinstance(layer, LinearBase):
            return UnquantizedLinearMethod() if any(fnmatch(prefix, each) for each in _LEFT_ALONE) else PlainLinear()
        return None
