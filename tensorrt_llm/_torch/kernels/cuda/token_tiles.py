"""How Triton kernels find a step's tokens, and read single tokens from tiles. docs/kernels.md draws the layout."""

import torch
import triton
import triton.language as tl
from torch import Tensor


def token_places(sequences: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """Each token's row of `BatchTables.sequences`, and its position, which is -1 for padding. Both are [tokens]."""
    starts, counts, pasts = sequences[:, :3].unbind(1)
    numbers = torch.arange(tokens, dtype=torch.int32, device=sequences.device)
    ends = (starts + counts).where(counts > 0, 0).cummax(0).values
    owners = torch.searchsorted(ends, numbers, right=True).clamp(max=len(sequences) - 1)
    offsets = numbers - starts[owners]
    return owners, (pasts[owners] + offsets).where((offsets >= 0) & (offsets < counts[owners]), -1)


@triton.jit
def e4m3_to_float(codes: tl.tensor) -> tl.tensor:
    """Of uint8. Ampere has no such type, so the bits move to their places in a float16."""
    codes = codes.to(tl.int32)
    bits = tl.where((codes & 127) == 127, 0x7E00, (codes & 128) << 8 | (codes & 127) << 7)
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256


@triton.jit
def read_tokens(
    tiles: tl.tensor,
    token: tl.tensor,
    valid: tl.tensor,
    dim: tl.constexpr,
    block: tl.constexpr,
    kind: tl.constexpr,
    are_keys: tl.constexpr,
) -> tl.tensor:
    """float32 [tokens, block], without the layer's scale, and zeros where it is not `valid` or beyond `dim`.

    tiles: each token's tile, as a byte pointer. token: its place there. kind: the format's name.
    """
    tiles, token, channel = tiles[:, None], token[:, None], tl.arange(0, block)[None, :]
    inside = valid[:, None] & (channel < dim)
    if kind == "nvfp4":
        if are_keys:
            word, inner = token, channel % 16
        else:
            word, inner = channel % 16, token
        codes = tl.load(tiles + channel // 16 * 128 + inner // 8 * 64 + word * 4 + inner % 4, inside, 0).to(tl.int32)
        codes = codes >> (inner & 4)
        bits = ((codes & 8) << 12 | (codes & 7) << 9).to(tl.uint16)
        scales = e4m3_to_float(tl.load(tiles + 8 * dim + channel // 16 * 16 + token, inside, 0))
        x = bits.to(tl.float16, bitcast=True).to(tl.float32) * 16384 * scales
    elif kind == "bfloat16":
        words = tl.load(tiles.to(tl.pointer_type(tl.uint16)) + token * dim + channel, inside, 0)
        x = (words.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif kind == "float16":
        x = tl.load(tiles.to(tl.pointer_type(tl.float16)) + token * dim + channel, inside, 0.0).to(tl.float32)
    else:
        x = e4m3_to_float(tl.load(tiles + token * dim + channel, inside, 0))
        if kind == "fp8_dynamic":
            x *= tl.load((tiles + 16 * dim).to(tl.pointer_type(tl.float32)) + token, valid[:, None], 0.0)
    return x
