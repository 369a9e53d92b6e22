"""Feed-forwards in a lowered model: MLPs, and mixtures of experts."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tensorrt_llm._torch.kernels import ops
from tensorrt_llm._torch.kernels.reference.activations import InputFormat, Quantized
from tensorrt_llm._torch.kernels.reference.rows import Activation
from tensorrt_llm._torch.models.blocks import Body, Norm, StepValues, gated
from tensorrt_llm._torch.models.families import CannotLower, Family
from tensorrt_llm._torch.modules.fused_moe import FusedMoE
from tensorrt_llm._torch.modules.linear import Layer, Linear, apply, input_format_of, joined

_ACTIVATIONS = {
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "gelu_new": Activation.GELU_TANH,
    "relu2": Activation.RELU,
}
# What widens an MLP's input, and what narrows it again.
_MLPS = (
    (("gate_proj", "up_proj"), "down_proj"),
    (("gate_up_proj",), "down_proj"),
    (("up_proj",), "down_proj"),
    (("w1", "w3"), "w2"),
    (("input_linear",), "output_linear"),
)


@dataclass(frozen=True, eq=False)
class GatedActivation:
    kind: int  # An `Activation`. With RELU the input is its own gate, which squares it.
    alpha: float = 0.0
    limit: float = 0.0

    def __call__(self, x: Tensor) -> Tensor:
        if self.kind == Activation.RELU.value:
            return gated(x, x, self.kind)
        return ops.gated_activation(x, self.kind, self.alpha, self.limit)

    def quantized(self, x: Tensor, input_format: InputFormat | None) -> tuple[Tensor, Quantized | None]:
        if input_format is None or self.kind == Activation.RELU.value:
            return self(x), None
        out, *quantized = ops.gated_activation_quantized(x, self.kind, self.alpha, self.limit, *input_format)
        return out, Quantized(*quantized)


@dataclass(frozen=True, eq=False)
class GatedMlp:
    gate_up: Layer
    activation: GatedActivation
    down: Layer
    input_format: InputFormat | None
    down_format: InputFormat | None

    def __call__(self, x: Tensor, step: StepValues, quantized: Quantized | None = None) -> Tensor:
        return apply(self.down, *self.activation.quantized(apply(self.gate_up, x, quantized), self.down_format))


@dataclass(frozen=True, eq=False)
class Router:
    """Its GEMM, and the arguments of `ops.route`."""

    weight: Tensor  # [experts, hidden]
    bias: Tensor | None
    top_k: int
    sigmoid: bool = False
    ranking_bias: Tensor | None = None
    groups: int = 1
    top_groups: int = 1
    normalize: bool = True
    scale: float = 1.0
    factors: Tensor | None = None

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if x.dtype != self.weight.dtype:
            x = ops.gather_rows(x, None, 1.0, 0.0, self.weight.dtype)
        logits, groups = ops.linear(x, self.weight, self.bias), (self.groups, self.top_groups)
        return ops.route(
            logits, self.top_k, self.sigmoid, self.ranking_bias, *groups, self.normalize, self.scale, self.factors
        )


@dataclass(frozen=True, eq=False)
class Mixture:
    router: Router
    experts: FusedMoE
    activation: GatedActivation
    shared: GatedMlp | None
    shared_gate: Layer | None
    narrowing: tuple[Layer, Layer] | None  # Into the experts' own width and back, in Nemotron 3's larger models.

    def __call__(self, x: Tensor, step: StepValues) -> Tensor:
        shared = None if self.shared is None else self.shared(x, step)
        if shared is not None and self.shared_gate is not None:
            shared = gated(shared, self.shared_gate(x)[:, :1], Activation.SIGMOID.value)
        if self.narrowing is None:
            return self.experts.mix(x, *self.router(x), self.activation, shared)
        routed = self.narrowing[1](self.experts.mix(self.narrowing[0](x), *self.router(x), self.activation, None))
        return routed if shared is None else _add(routed, shared)


@dataclass(frozen=True, eq=False)
class MlpBesideExperts:
    """Gemma 4's. Each of the two has norms of its own, before and after."""

    mlp: GatedMlp
    mlp_norms: tuple[Norm, Norm]
    router_norm: Norm
    router: Router
    experts: FusedMoE
    expert_norms: tuple[Norm, Norm]

    def __call__(self, x: Tensor, step: StepValues) -> Tensor:
        dense = self.mlp_norms[1](self.mlp(self.mlp_norms[0](x), step))
        routing = self.router(self.router_norm(x))
        return _add(
            dense, self.expert_norms[1](self.experts.mix(self.expert_norms[0](x), *routing, self.mlp.activation, None))
        )


@dataclass(frozen=True, eq=False)
class PerLayerGate:
    """Lets a layer's part of `PerLayerInputs` into the residual stream."""

    gate: Layer
    activation: int
    first: int  # Its first column.
    output: Layer

    def __call__(self, x: Tensor, step: StepValues) -> Tensor:
        assert step.per_layer_inputs is not None
        gate = self.gate(x)
        return self.output(
            gated(step.per_layer_inputs[:, self.first : self.first + gate.shape[1]], gate, self.activation)
        )


def _add(x: Tensor, y: Tensor) -> Tensor:
    return ops.add_norm(ops.gather_rows(x, None, 1.0, 0.0, torch.float32), y, None, 1.0, 1.0, None, 0.0, x.dtype)[1]


class FeedForwards:
    """Lowers one model's."""

    def __init__(self, family: Family, config: Any, epsilon: float) -> None:
        self._family, self._config, self._epsilon = family, config, epsilon

    def of(self, layer: Any) -> Body:
        module, shared = getattr(layer, self._family.feed_forward), getattr(layer, "shared_mlp", None)
        if not hasattr(module, "experts"):
            return self._mlp(module or shared)
        shared = shared or getattr(module, "shared_experts", None) or getattr(module, "shared_expert", None)
        narrow, gate = getattr(module, "fc1_latent_proj", None), getattr(module, "shared_expert_gate", None)
        return Mixture(
            router=self._router(module.gate if hasattr(module, "gate") else module.router),
            experts=module.experts,
            activation=self.activation(module.experts.family),
            shared=None if shared is None else self._mlp(shared),
            shared_gate=None if gate is None else _four_times(gate),
            narrowing=(narrow, module.fc2_latent_proj) if isinstance(narrow, Linear) else None,
        )

    def beside_experts(self, layer: Any) -> Body:
        def norm(weight: Tensor) -> Norm:
            return Norm(weight.float(), len(weight), self._epsilon)

        def norms(*names: str) -> tuple[Norm, Norm]:
            before, after = (norm(getattr(layer, each).weight) for each in names)
            return before, after

        router = layer.router
        return MlpBesideExperts(
            self._mlp(layer.mlp),
            norms("pre_feedforward_layernorm", "post_feedforward_layernorm_1"),
            norm(router.scale.float() * router.scalar_root_size),
            Router(router.proj.matrix(), None, self._config.top_k_experts, factors=router.per_expert_scale.float()),
            layer.experts,
            norms("pre_feedforward_layernorm_2", "post_feedforward_layernorm_2"),
        )

    def activation(self, module: Any = None) -> GatedActivation:
        if self._family.activation_key is None:
            return GatedActivation(Activation.CLAMPED_SWIGLU.value, float(module.alpha), float(module.limit))
        if (name := getattr(self._config, self._family.activation_key, "silu")) not in _ACTIVATIONS:
            raise CannotLower(f"the op table has no activation {name}")
        return GatedActivation(_ACTIVATIONS[name].value)

    def _mlp(self, module: Any) -> GatedMlp:
        for widening, narrowing in _MLPS:
            if all(hasattr(module, each) for each in (*widening, narrowing)):
                activation = self.activation(module)
                if (activation.kind == Activation.RELU) == (widening == ("up_proj",)):
                    gate_up, down = joined(module, widening), getattr(module, narrowing)
                    return GatedMlp(gate_up, activation, down, input_format_of(gate_up), input_format_of(down))
        raise CannotLower(f"the op table has no MLP like {type(module).__name__} with this activation")

    def _router(self, module: Any) -> Router:
        normalize = bool(getattr(module, "norm_topk_prob", True))
        if not self._family.sigmoid_router:
            return Router(module.weight, getattr(module, "bias", None), module.top_k, normalize=normalize)
        ranking = module.e_score_correction_bias.float(), module.num_group, module.topk_group
        return Router(
            module.weight.float(), None, module.top_k, True, *ranking, normalize, float(module.routed_scaling_factor)
        )


def _four_times(linear: Linear) -> Layer:
    """A layer with one output, repeated to the four that the CPU's GEMM needs at least."""
    weight = linear.matrix().repeat(4, 1)
    return lambda x: ops.linear(x, weight.to(x.dtype), None)
