"""NVFP4 in plain torch: 16 E2M1 codes to one E4M3 scale. The kernels compute the same."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

BLOCK = 16
E2M1_MAX = 6.0
E4M3_MAX = 448.0
_E4M3_SMALLEST = 2.0**-9
_E4M3_MAX_CODE = 0x7E
_NAN_SCALE = 0xFF  # Of E4M3's two NaN codes, the one that the kernels read as NaN.
_SEARCHED_CODES = (-4, 11)


def to_e4m3(x: Tensor) -> Tensor:
    """The uint8 codes of x, saturating."""
    return x.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn).view(torch.uint8)


def from_e4m3(codes: Tensor) -> Tensor:
    return codes.view(torch.float8_e4m3fn).float()


def to_e2m1(x: Tensor) -> Tensor:
    """One uint8 code for each value: nearest, ties to even, saturating. Bit 3 is the sign."""
    magnitude = x.abs()
    # The grid's step is 0.5 up to 2, then 1 up to 4, then 2.
    code = torch.where(
        magnitude < 2,
        (magnitude * 2).round(),
        torch.where(magnitude < 4, magnitude.round() + 2, (magnitude / 2).round() + 4),
    )
    return code.nan_to_num(7).clamp(max=7).to(torch.uint8) | ((x < 0).to(torch.uint8) << 3)


def from_e2m1(codes: Tensor) -> Tensor:
    # With its bits in E4M3's places, a code has a 64th of its value.
    return from_e4m3(((codes & 7) << 2) | ((codes & 8) << 4)) * 64


def join_nibbles(low: Tensor, high: Tensor) -> Tensor:
    return low | (high << 4)


def split_nibbles(packed: Tensor, dim: int = -1) -> Tensor:
    """Stacks the low and the high nibbles along a new dimension."""
    return torch.stack([packed & 15, packed >> 4], dim)


def _nearest_scale(block: Tensor, global_scale: Tensor) -> Tensor:
    """block: [..., 16] -> E4M3 codes [..., 1]."""
    wanted = block.abs().amax(-1, keepdim=True) / (E2M1_MAX * global_scale)
    # As in ModelOpt, a scale is never 0, and a block of zeros has scale 1.
    return to_e4m3(torch.where(wanted == 0, 1.0, wanted).clamp(min=_E4M3_SMALLEST))


class _Aim(NamedTuple):
    """Steers a key's rounding so that one query's logit stays right. All tensors but `drift` are [..., tokens, dim].

    The search minimizes sum(weight * error^2) + drift^2, where the drift is sum(error * query). The channels from i on
    can cancel a drift at the cost drift^2 / leverage[i], each by its share.
    """

    query: Tensor
    shares: Tensor
    leverage_after: Tensor
    drift: Tensor  # [..., tokens, 1], of the blocks so far. The search updates it.

    @classmethod
    def of(cls, x: Tensor, query_map: Tensor, feedback: Tensor) -> "_Aim":
        query = x @ query_map[..., :-1, :] + query_map[..., -1:, :]
        weighed = query / (1 + feedback.diagonal(dim1=-2, dim2=-1)[..., None, :])
        leverage = 1 + pad(query * weighed, (0, 1)).flip(-1).cumsum(-1).flip(-1)
        return cls(query, -weighed / leverage[..., :-1], leverage[..., 1:], torch.zeros_like(x[..., :1]))

    def at(self, block: slice) -> "_Aim":
        return _Aim(self.query[..., block], self.shares[..., block], self.leverage_after[..., block], self.drift)


def _search_scale(
    block: Tensor, global_scale: Tensor, within: Tensor | None, aim: _Aim | None
) -> tuple[Tensor, Tensor]:
    """Rounds the block under each candidate. Returns the best scale [..., 1], and the codes under it [..., 16]."""
    offsets = torch.arange(_SEARCHED_CODES[0], _SEARCHED_CODES[1] + 1, device=block.device)
    candidates = (_nearest_scale(block, global_scale) + offsets).clamp(1, _E4M3_MAX_CODE).to(torch.uint8)
    steps = from_e4m3(candidates) * global_scale
    scaled = block.movedim(-1, 0).contiguous()[..., None] / steps  # [16, ..., candidates]
    if within is None:
        errors = (_round(scaled) - scaled).square().sum(0)
    else:
        within = within.movedim((-2, -1), (0, 1))[..., None, None]
        gains, drift = [], aim.drift / steps if aim else steps
        for i in range(BLOCK):
            target = scaled[i].addcmul(drift, aim.shares[..., i, None]) if aim else scaled[i]
            gains.append(_round(target) - scaled[i])
            scaled[i + 1 :].addcmul_(gains[i], within[i, i + 1 :])
            if aim:
                scaled[i], drift = target, drift.addcmul(gains[i], aim.query[..., i, None])
        errors = (torch.stack(gains).square() * (1 + within.diagonal().movedim(-1, 0))).sum(0)
        if aim:
            errors += drift.square() / aim.leverage_after[..., -1:]
    best = (errors * steps.square()).argmin(-1, keepdim=True)
    if aim:
        aim.drift.copy_((drift * steps).gather(-1, best))
    codes = to_e2m1(scaled.movedim(0, -1).take_along_dim(best[..., None], -2)[..., 0, :])
    return torch.where(block.any(-1, keepdim=True), candidates.gather(-1, best), 1), codes


def _round(x: Tensor) -> Tensor:
    """`from_e2m1(to_e2m1(x))`, in fewer passes."""
    x = x.clamp(-E2M1_MAX, E2M1_MAX)
    step = (x.view(torch.int32) & 0x7F800000).view(torch.float32).clamp(min=1) / 2
    return (x / step).round() * step


def quantize(
    x: Tensor,
    global_scale: float = 1.0,
    search: bool = False,
    feedback: Tensor | None = None,
    query_map: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """x: [..., tokens, dim] -> codes [..., tokens, dim / 2], even channels in the low nibbles, and scales.

    `search` picks each scale by squared error. `feedback` [..., dim, dim] moves each block's error into the later
    blocks. Its diagonal blocks serve the search: above their diagonal they move each channel's error into the rest of
    the block, and on it they hold that error's weight less 1.

    `query_map` [..., dim + 1, dim] needs both. (x, 1) @ query_map stands for the query that is expected to attend to
    x: it says how far each channel's error, after feedback, moves that query's logit. See `_Aim`.
    """
    x = x.to(torch.float32, copy=True)
    factor = torch.tensor(global_scale, dtype=torch.float32, device=x.device)
    aim = _Aim.of(x, query_map, feedback) if search and query_map is not None and feedback is not None else None
    codes, scales = [], []
    for start in range(0, x.shape[-1], BLOCK):
        block, later = slice(start, start + BLOCK), slice(start + BLOCK, None)
        if search:
            within = None if feedback is None else feedback[..., block, block]
            scale, code = _search_scale(x[..., block], factor, within, aim.at(block) if aim else None)
        else:
            scale = _nearest_scale(x[..., block], factor)
            code = to_e2m1(x[..., block] / (from_e4m3(scale) * factor))
        scales.append(scale.where(x[..., block].isfinite().all(-1, keepdim=True), _NAN_SCALE))
        codes.append(code)
        if feedback is not None:
            error = x[..., block] - from_e2m1(code) * (from_e4m3(scale) * factor)
            x[..., later] -= error @ feedback[..., block, later]
    joined = torch.cat(codes, -1)
    return join_nibbles(joined[..., 0::2], joined[..., 1::2]), torch.cat(scales, -1)


def dequantize(codes: Tensor, scales: Tensor, global_scale: float = 1.0) -> Tensor:
    blocks: Tensor = from_e2m1(split_nibbles(codes).flatten(-2)).unflatten(-1, (-1, BLOCK))
    return (blocks * (from_e4m3(scales) * global_scale)[..., None]).flatten(-2)
