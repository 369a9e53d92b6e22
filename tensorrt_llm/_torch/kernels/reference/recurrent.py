"""The ops that keep a fixed state for each of the packed sequences. They compute in float32.

states: uint8 [slots, the op's bytes], updated in place. table: int32 [sequences, 6], as `StepPlan.recurrent` describes.
A sequence without a past starts from zeros, and tokens of no sequence give zeros.

Drafts do not change the state. What is needed of them waits in the slot, and the next step begins with those that were
accepted.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional


def conv_bytes(size: int, width: int, max_drafts: int) -> int:
    """The last inputs and then the drafts', as float32 rows."""
    return 4 * (size - 1 + max_drafts) * width


def scan_bytes(heads: int, key_dim: int, value_dim: int, dtype: torch.dtype, max_drafts: int) -> int:
    """[heads, max_drafts] float32 rows of a key, its decay, a value and its strength. Then the heads' matrices."""
    return heads * (4 * max_drafts * (2 * key_dim + value_dim + 1) + dtype.itemsize * key_dim * value_dim)


def causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, states: Tensor, table: Tensor, max_drafts: int
) -> Tensor:
    """x: [tokens, width] -> the same. weight: float32 [size, width], whose last row is for the token itself."""
    out, history = x.new_zeros(x.shape), len(weight) - 1
    for tokens, slot, has_past, accepted, drafts in _sequences(states, table):
        stored = slot.view(torch.float32).view(history + max_drafts, x.shape[1])
        before = stored[accepted : accepted + history] if has_past else torch.zeros_like(stored[:history])
        inputs = torch.cat([before, x[tokens].float()])
        sums = (inputs.unfold(0, len(weight), 1) * weight.T).sum(2) + (0 if bias is None else bias)
        out[tokens] = functional.silu(sums) if silu else sums
        stored[: history + drafts] = inputs[len(sums) - drafts :]
    return out


def scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor | None,
    rates: Tensor,
    a_bias: Tensor,
    skip: Tensor | None,
    key_heads: int,
    least_step: float,
    largest_step: float,
    state_dtype: torch.dtype,
    states: Tensor,
    table: Tensor,
    max_drafts: int,
) -> Tensor:
    """Each head's matrix decays, gains the outer product of a key and a value, and is read by a query.

    q, k: [tokens, key_heads * key_dim]. v: [tokens, heads * value_dim] -> the same. rates, skip: float32 [heads].
    a: [tokens, heads], or [tokens, heads * key_dim] for a decay in each key channel. a_bias: float32, one row of that.
    A token's step is softplus(a + a_bias), within the limits, and its decay is exp(rate * step).

    With b [tokens, heads] it is the gated delta rule: q and k are normalized, and what the matrix recalls for k moves
    towards v by sigmoid(b). Without, it is Mamba-2's: v is added `step` times. `skip` times v joins the output.
    """
    heads, out = len(rates), v.new_zeros(v.shape)
    q, k = (x.float().unflatten(1, (key_heads, -1)).repeat_interleave(heads // key_heads, 1) for x in (q, k))
    v, key_dim = v.float().unflatten(1, (heads, -1)), k.shape[2]
    steps = functional.softplus(a.float() + a_bias).clamp(least_step, largest_step).unflatten(1, (heads, -1))
    if b is not None:
        q, k = (x * (x.square().sum(2, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
        q = q * key_dim**-0.5
    strengths = steps if b is None else b.float().sigmoid()[..., None]
    updates = torch.cat([k, (rates[:, None] * steps).exp().expand_as(k), v, strengths], 2)

    def advance(state: Tensor, update: Tensor) -> Tensor:
        key, decay, value, strength = torch.split(update[:, None], [key_dim, key_dim, v.shape[2], 1], 2)
        state = state * decay.mT
        return state + key.mT * strength * (value if b is None else value - key @ state)

    for tokens, slot, has_past, accepted, drafts in _sequences(states, table):
        split = 4 * max_drafts * updates[0].numel()
        waiting = slot[:split].view(torch.float32).view(heads, max_drafts, updates.shape[2]).transpose(0, 1)
        stored = slot[split:].view(state_dtype).view(heads, key_dim, -1)
        state = stored.float() if has_past else torch.zeros_like(stored, dtype=torch.float32)
        for update in waiting[: accepted * has_past]:
            state = advance(state, update)
        certain = state
        for token in range(tokens.start, tokens.stop):
            state = advance(state, updates[token])
            out[token] = (
                (q[token, :, None] @ state)[:, 0] + (0 if skip is None else skip[:, None] * v[token])
            ).flatten()
            certain = state if token < tokens.stop - drafts else certain
        stored[:], waiting[:drafts] = certain, updates[tokens.stop - drafts : tokens.stop]
    return out


def _sequences(states: Tensor, table: Tensor) -> Iterator[tuple[slice, Tensor, bool, int, int]]:
    for start, new, past, slot, accepted, drafts in table.tolist():
        if new:
            yield slice(start, start + new), states[slot], past > 0, accepted, drafts
