"""Gated DeltaNet's short convolution and recurrence, on packed sequences."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class DeltaShape(NamedTuple):
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_size: int

    @property
    def channels(self) -> int:
        """Of q, k and v together, which pass through the convolution."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    def state_shapes(self, max_drafts: int) -> list[tuple[int, ...]]:
        """A slot's float32 parts: the recurrent state, the convolution's last inputs, and the drafts' inputs."""
        return [
            (self.value_heads, self.key_dim, self.value_dim),
            (self.conv_size - 1, self.channels),
            (max_drafts, self.channels + 2 * self.value_heads),
        ]

    def state_bytes(self, max_drafts: int) -> int:
        return 8 * -(-sum(map(math.prod, self.state_shapes(max_drafts))) // 2)  # Slots are copied as 64-bit words.


def gated_delta(
    x: Tensor, conv_weight: Tensor, shape: DeltaShape, states: Tensor, table: Tensor, max_drafts: int
) -> Tensor:
    """x: float32 [tokens, channels + 2 * value_heads], with q, k, v, the log decay and beta -> [tokens, v's width].

    conv_weight: float32 [conv_size, channels]. states: uint8 [slots, bytes], updated in place.
    table: a row for each sequence, as `StepPlan.recurrent` describes. Drafts do not change the state: their inputs
    wait in the slot, and the next step begins with those that were accepted.
    """
    out, shapes = x.new_zeros(len(x), shape.value_heads * shape.value_dim), shape.state_shapes(max_drafts)
    sizes = list(map(math.prod, shapes))
    for start, new, past, slot, accepted, drafts in table.tolist():
        if past == 0:
            states[slot] = 0
        parts = states[slot].view(torch.float32)[: sum(sizes)].split(sizes)
        state, history, waiting = (part.view(each) for part, each in zip(parts, shapes, strict=True))
        rows = torch.cat([waiting[:accepted], x[start : start + new]])
        inputs, decay, beta = rows.split([shape.channels, shape.value_heads, shape.value_heads], 1)
        inputs, certain = torch.cat([history, inputs]), len(rows) - drafts
        convolved = sum((inputs[i : i + len(rows)] * weight for i, weight in enumerate(conv_weight)), x.new_zeros(()))
        steps = list(zip(*_heads(functional.silu(convolved), shape), decay.exp(), beta, strict=True))
        outputs = [_advance(state, *step) for step in steps[:certain]]
        speculative = state.clone() if drafts else state
        outputs += [_advance(speculative, *step) for step in steps[certain:]]
        out[start : start + new] = torch.stack(outputs[accepted:])
        history[:], waiting[:drafts] = inputs[certain : certain + len(history)], rows[certain:]
    return out


def _heads(x: Tensor, shape: DeltaShape) -> tuple[Tensor, Tensor, Tensor]:
    """[tokens, channels] -> q, k and v, each [tokens, value_heads, 1, its dim]."""
    keys = shape.key_heads * shape.key_dim
    qk = x[:, : 2 * keys].unflatten(1, (2, shape.key_heads, 1, -1))
    qk = qk * (qk.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    q, k = qk.repeat_interleave(shape.value_heads // shape.key_heads, 2).unbind(1)
    return q * shape.key_dim**-0.5, k, x[:, 2 * keys :].unflatten(1, (shape.value_heads, 1, -1))


def _advance(state: Tensor, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
    """The delta rule for one token, in place: what the state recalls for k moves towards v."""
    state *= decay[:, None, None]
    state.addcmul_(k.mT, (v - k @ state) * beta[:, None, None])
    return (q @ state).flatten()
