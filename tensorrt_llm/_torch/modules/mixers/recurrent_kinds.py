"""Each kind of recurrent layer on packed tokens, made from transformers' own module."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tensorrt_llm._torch.kernels import ops
from tensorrt_llm._torch.kernels.reference.rows import Activation
from tensorrt_llm._torch.modules.linear import joined
from tensorrt_llm._torch.modules.mixers.recurrent import Conv, RecurrentLayer, Scan, flat_floats

_GATES = {"silu": Activation.SILU, "swish": Activation.SILU, "sigmoid": Activation.SIGMOID}


class Division(NamedTuple):
    """How ranks can share the original module."""

    units: int  # The ranks must divide so many heads or groups.
    # The rows of a linear layer, or one axis of a tensor, as runs that are each cut evenly. An empty list is one run.
    runs: dict[str, list[int]]
    counts: tuple[str, ...]  # Attributes that shrink with it.
    output: str = "out_proj"


def _one_run(*names: str) -> dict[str, list[int]]:
    return {name: [] for name in names}


@dataclass(frozen=True, eq=False)
class _GatedNorm:
    activation: int
    weight: Tensor | None
    group: int
    epsilon: float
    gate_first: bool = False

    @classmethod
    def of_heads(cls, norm: Any, heads: int) -> "_GatedNorm":
        weight = flat_floats(norm.weight)
        return cls(_GATES[norm.activation].value, weight.repeat(heads), len(weight), norm.variance_epsilon)

    def __call__(self, x: Tensor, gate: Tensor) -> Tensor:
        return ops.gated_norm(x, gate, self.activation, self.weight, self.group, self.epsilon, self.gate_first)


def _multiply(x: Tensor, y: Tensor) -> Tensor:
    return ops.gated_norm(x, y, Activation.IDENTITY.value, None, 0, 0.0, False)


class ShortConv(RecurrentLayer):
    """LFM2's."""

    in_proj: Any
    out_proj: Any

    def __init__(self, original: Any) -> None:
        super().__init__(original, Conv.of(original.conv, None))

    def run(self, x: Tensor) -> Tensor:
        before, after, x = self.in_proj(x).chunk(3, 1)
        out: Tensor = self.out_proj(_multiply(self._recur(_multiply(x, before)), after))
        return out

    @staticmethod
    def division(original: Any) -> Division:
        width = len(original.conv.weight)
        return Division(width, {"in_proj": [width] * 3, "conv.weight": [], "conv.bias": []}, ())


class GatedDeltaNet(RecurrentLayer):
    """Qwen3-Next has two projections, whose outputs come key head by key head. Later Qwens have four."""

    in_proj_qkvz: Any
    in_proj_ba: Any
    in_proj_qkv: Any
    in_proj_z: Any
    in_proj_a: Any
    in_proj_b: Any
    out_proj: Any

    def __init__(self, original: Any) -> None:
        key_heads, heads = original.num_k_heads, original.num_v_heads
        key_dim, value_dim = original.head_k_dim, original.head_v_dim
        scan = Scan(key_heads, key_dim, value_dim, -flat_floats(original.A_log).exp(), flat_floats(original.dt_bias))
        super().__init__(original, Conv.of(original.conv1d, original.activation), scan)
        self._norm, self._widths = _GatedNorm.of_heads(original.norm, heads), [original.conv_dim, scan.width]

        def part_by_part(*widths: int) -> Tensor:
            columns = torch.arange(key_heads * sum(widths), device=scan.rates.device).view(key_heads, -1)
            return torch.cat([each.flatten() for each in columns.split(widths, 1)])

        group = heads // key_heads
        orders = part_by_part(key_dim, key_dim, group * value_dim, group * value_dim), part_by_part(group, group)
        self._orders = orders if hasattr(original, "in_proj_qkvz") else None

    def run(self, x: Tensor) -> Tensor:
        if self._orders:
            qkv, z = ops.gather_columns(self.in_proj_qkvz(x), self._orders[0]).split(self._widths, 1)
            b, a = ops.gather_columns(self.in_proj_ba(x), self._orders[1]).chunk(2, 1)
        else:
            qkv, z, a, b = self.in_proj_qkv(x), self.in_proj_z(x), self.in_proj_a(x), self.in_proj_b(x)
        out: Tensor = self.out_proj(self._norm(self._recur(qkv, a, b), z))
        return out

    @staticmethod
    def division(original: Any) -> Division:
        qkv = [original.key_dim, original.key_dim, original.value_dim]
        whole = "in_proj_qkvz", "in_proj_ba", "in_proj_z", "in_proj_a", "in_proj_b", "A_log", "dt_bias"
        runs = {"in_proj_qkv": qkv, "conv1d.weight": qkv} | _one_run(*whole)
        return Division(original.num_k_heads, runs, ("num_k_heads", "num_v_heads", "key_dim", "value_dim", "conv_dim"))


class DeltaAttention(RecurrentLayer):
    """Kimi's: the delta rule with a decay for each key channel."""

    forget_gate: Any
    b_proj: Any
    g_a_proj: Any
    g_b_proj: Any
    o_proj: Any

    def __init__(self, original: Any) -> None:
        heads, dim, forget = original.num_heads, original.head_dim, original.forget_gate
        scan = Scan(heads, dim, dim, -flat_floats(forget.A_log).exp(), flat_floats(forget.dt_bias))
        super().__init__(original, Conv.of(original.conv1d, original.activation), scan)
        self._norm = _GatedNorm.of_heads(original.o_norm, heads)
        self._qkv = joined(original, ("q_proj", "k_proj", "v_proj"))

    def run(self, x: Tensor) -> Tensor:
        a = self.forget_gate.f_b_proj(self.forget_gate.f_a_proj(x))
        mixed = self._recur(self._qkv(x), a, self.b_proj(x))
        out: Tensor = self.o_proj(self._norm(mixed, self.g_b_proj(self.g_a_proj(x))))
        return out

    @staticmethod
    def division(original: Any) -> Division:
        whole = "q_proj", "k_proj", "v_proj", "b_proj", "g_b_proj", "forget_gate.f_b_proj", "forget_gate.dt_bias"
        runs = {"conv1d.weight": [original.qkv_dim] * 3, "forget_gate.A_log": []} | _one_run(*whole)
        return Division(original.num_heads, runs, ("num_heads", "qkv_dim", "conv_dim"), "o_proj")


class Mamba2(RecurrentLayer):
    in_proj: Any
    out_proj: Any

    def __init__(self, original: Any) -> None:
        sizes = original.n_groups, original.ssm_state_size, original.head_dim
        rates, (least, largest) = -flat_floats(original.A_log).exp(), original.time_step_limit
        vectors = rates, flat_floats(original.dt_bias), flat_floats(original.D)
        scan = Scan(*sizes, *vectors, (float(least), float(largest)), values_first=True)
        super().__init__(original, Conv.of(original.conv1d, original.activation), scan)
        self._widths, norm = [scan.width, original.conv_dim, len(rates)], original.norm
        weight = flat_floats(norm.weight) if hasattr(norm, "weight") else None
        group, epsilon = (
            getattr(norm, "group_size", scan.width // scan.key_heads),
            getattr(norm, "variance_epsilon", 0.0),
        )
        self._norm = _GatedNorm(
            Activation.SILU.value, weight, group, epsilon, not getattr(norm, "norm_before_gate", False)
        )
        # Falcon-H1's multipliers.
        self._input_scale = getattr(original, "ssm_in_multiplier", 1)
        self._scales = original.mup_vector.flatten() if hasattr(original, "mup_vector") else None

    def run(self, x: Tensor) -> Tensor:
        projected = self.in_proj(x if self._input_scale == 1 else x * self._input_scale)
        if self._scales is not None:
            projected = (projected * self._scales).to(x.dtype)
        gate, inputs, steps = projected.split(self._widths, 1)
        out: Tensor = self.out_proj(self._norm(self._recur(inputs, steps), gate))
        return out

    @staticmethod
    def division(original: Any) -> Division:
        """A group's heads share a norm, so they stay on one rank."""
        values, keys = original.intermediate_size, original.n_groups * original.ssm_state_size
        conv, projected = [values, keys, keys], [values, values, keys, keys, original.num_heads]
        runs = {"in_proj": projected, "mup_vector": projected, "conv1d.weight": conv, "conv1d.bias": conv}
        runs |= _one_run("A_log", "D", "dt_bias", "norm.weight")
        counts = "num_heads", "intermediate_size", "n_groups", "conv_dim", "norm.n_groups"
        return Division(original.n_groups, runs, counts)


Kind = type[ShortConv | GatedDeltaNet | DeltaAttention | Mamba2]
_DELTA_NETS = "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "qwen4_text", "qwen4_moe_text"
# The families with recurrent layers that we serve, by the text config's model_type.
HYBRIDS: dict[str, Kind] = {
    **dict.fromkeys(("lfm2", "lfm2_moe"), ShortConv),
    **dict.fromkeys(_DELTA_NETS, GatedDeltaNet),
    **dict.fromkeys(("bamba", "falcon_h1", "granitemoehybrid", "nemotron_h"), Mamba2),
    "kimi_linear": DeltaAttention,
}


def recurrent_modules(model: Any) -> dict[str, tuple[Any, Kind]]:
    """transformers' own, by name. In these families they are the modules with a convolution."""
    if (kind := HYBRIDS.get(model.config.get_text_config(decoder=True).model_type)) is None:
        return {}
    inside = set(model.get_decoder().modules())
    return {
        name: (module, kind)
        for name, module in model.named_modules()
        if module in inside and any(isinstance(child, torch.nn.Conv1d) for child in module.children())
    }
