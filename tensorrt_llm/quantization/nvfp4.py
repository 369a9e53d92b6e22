"""NVFP4 in plain torch: 16 E2M1 codes to one E4M3 scale. The kernels compute the same."""

import torch
from torch import Tensor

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


def _search_scale(block: Tensor, global_scale: Tensor, within: Tensor | None) -> tuple[Tensor, Tensor]:
    """Rounds the block under each candidate. Returns the best scale [..., 1], and the codes under it [..., 16]."""
    offsets = torch.arange(_SEARCHED_CODES[0], _SEARCHED_CODES[1] + 1, device=block.device)
    candidates = (_nearest_scale(block, global_scale) + offsets).clamp(1, _E4M3_MAX_CODE).to(torch.uint8)
    steps = from_e4m3(candidates) * global_scale
    scaled = block.movedim(-1, 0).contiguous()[..., None] / steps  # [16, ..., candidates]
    weights = torch.ones((), device=block.device)
    if within is not None:
        within = within.movedim((-2, -1), (0, 1))[..., None, None]
        weights = 1 + within.diagonal().movedim(-1, 0)
        for i in range(BLOCK - 1):
            scaled[i + 1 :].addcmul_(_round(scaled[i]) - scaled[i], within[i, i + 1 :])
    errors = ((_round(scaled) - scaled).square() * weights).sum(0) * steps.square()
    best = errors.argmin(-1, keepdim=True)
    codes = to_e2m1(scaled.movedim(0, -1).take_along_dim(best[..., None], -2)[..., 0, :])
    return torch.where(block.any(-1, keepdim=True), candidates.gather(-1, best), 1), codes


def _round(x: Tensor) -> Tensor:
    """`from_e2m1(to_e2m1(x))`, in fewer passes."""
    x = x.clamp(-E2M1_MAX, E2M1_MAX)
    step = (x.view(torch.int32) & 0x7F800000).view(torch.float32).clamp(min=1) / 2
    return (x / step).round() * step


def quantize(
    x: Tensor, global_scale: float = 1.0, search: bool = False, feedback: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """x: [..., tokens, dim] -> codes [..., tokens, dim / 2], even channels in the low nibbles, and scales.

    `search` picks each scale by squared error. `feedback` [..., dim, dim] moves each block's error into the later
    blocks. Its diagonal blocks serve the search: above their diagonal they move each channel's error into the rest of
    the block, and on it they hold that error's weight less 1.
    """
    x = x.to(torch.float32, copy=True)
    factor = torch.tensor(global_scale, dtype=torch.float32, device=x.device)
    codes, scales = [], []
    for start in range(0, x.shape[-1], BLOCK):
        block, later = slice(start, start + BLOCK), slice(start + BLOCK, None)
        if search:
            scale, code = _search_scale(
                x[..., block], factor, None if feedback is None else feedback[..., block, block]
            )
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
