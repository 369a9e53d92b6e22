"""What all recurrent layers share: a short convolution, perhaps a scan after it, and their place in a state slot."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tensorrt_llm._torch.kernels import ops
from tensorrt_llm._torch.kernels.reference.recurrent import conv_bytes, scan_bytes
from tensorrt_llm._torch.modules.mixers.interface import recur

_ALIGNMENT = 16


class StateFormat(NamedTuple):
    dtype: torch.dtype = torch.float32  # Of a scan's matrices.
    max_drafts: int = 0


@dataclass(frozen=True, eq=False)
class Conv:
    """The constants of `ops.causal_conv`."""

    weight: Tensor
    bias: Tensor | None
    silu: bool

    @classmethod
    def of(cls, conv1d: Any, activation: str | None) -> "Conv":
        if activation not in (None, "silu", "swish"):
            raise ValueError(f"its convolution's activation is {activation}")
        bias = None if conv1d.bias is None else flat_floats(conv1d.bias)
        return cls(conv1d.weight.detach()[:, 0].T.float().contiguous(), bias, activation is not None)


@dataclass(frozen=True, eq=False)
class Scan:
    """The constants of `ops.scan`, whose q, k and v are the convolution's output."""

    key_heads: int
    key_dim: int
    value_dim: int
    rates: Tensor
    a_bias: Tensor
    skip: Tensor | None = None
    step_limits: tuple[float, float] = (0.0, math.inf)
    values_first: bool = False  # Mamba's order is v, k, q.

    @property
    def width(self) -> int:
        return len(self.rates) * self.value_dim


def flat_floats(x: Tensor) -> Tensor:
    return x.detach().float().flatten().contiguous()


class RecurrentLayer(nn.Module):
    """It takes over the original's modules under their names, by which checkpoints and exports know them."""

    def __init__(self, original: nn.Module | None, conv: Conv, scan: Scan | None = None) -> None:
        super().__init__()
        for name, child in original.named_children() if original else ():
            self.add_module(name, child)
        self._conv, self._scan = conv, scan
        self.layer = 0  # Among the recurrent ones. Whoever installs it counts them.

    def forward(self, hidden_states: Tensor, *_: object, **__: object) -> Tensor:
        """As transformers calls it: [1, tokens, hidden] -> the same."""
        return self.run(hidden_states[0])[None]

    def run(self, x: Tensor) -> Tensor:
        """[tokens, hidden] -> the same."""
        return self._recur(x)

    def _recur(self, x: Tensor, a: Tensor | None = None, b: Tensor | None = None) -> Tensor:
        return recur(x, a, b, self.layer, self._scan.width if self._scan else x.shape[1])

    def mix(
        self, x: Tensor, a: Tensor | None, b: Tensor | None, states: Tensor, table: Tensor, form: StateFormat
    ) -> Tensor:
        """The part that keeps state, which `Mixers.recur` runs. states: uint8 [slots, state_bytes]."""
        (conv_size, scan_size), conv, scan = self._sizes(form), self._conv, self._scan
        x = ops.causal_conv(x, conv.weight, conv.bias, conv.silu, states[:, :conv_size], table, form.max_drafts)
        if scan is None or a is None:
            return x
        keys = scan.key_heads * scan.key_dim
        q, k, v = (
            x.split([scan.width, keys, keys], 1)[::-1] if scan.values_first else x.split([keys, keys, scan.width], 1)
        )
        constants = scan.rates, scan.a_bias, scan.skip, scan.key_heads, *scan.step_limits
        own = states[:, _aligned(conv_size) : _aligned(conv_size) + scan_size]
        return ops.scan(q, k, v, a, b, *constants, form.dtype, own, table, form.max_drafts)

    def state_bytes(self, form: StateFormat) -> int:
        return max(_ALIGNMENT, sum(map(_aligned, self._sizes(form))))

    def _sizes(self, form: StateFormat) -> tuple[int, int]:
        (size, width), scan = self._conv.weight.shape, self._scan
        matrices = scan_bytes(len(scan.rates), scan.key_dim, scan.value_dim, *form) if scan else 0
        return conv_bytes(size, width, form.max_drafts), matrices

    def new_states(self, sequences: int) -> Tensor:
        """For a caller that has no cache."""
        return self._conv.weight.new_empty(sequences, self.state_bytes(StateFormat()), dtype=torch.uint8)

    def mix_equal_sequences(
        self, x: Tensor, a: Tensor | None, b: Tensor | None, states: Tensor, past: int = 0
    ) -> Tensor:
        """There is one for each of `new_states`, all with as many tokens."""
        tokens = len(x) // len(states)
        rows = [[index * tokens, tokens, past, index, 0, 0] for index in range(len(states))]
        return self.mix(x, a, b, states, torch.tensor(rows, dtype=torch.int32).to(x.device), StateFormat())

    def mix_each_token_alone(self, x: Tensor, a: Tensor | None, b: Tensor | None) -> Tensor:
        return self.mix_equal_sequences(x, a, b, self.new_states(len(x)))


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
