"""Finds how each layer's RoPE turns its keys, by showing the model the same tokens at several positions.

Measuring it serves every family and every RoPE scaling alike, in our engine, in transformers and in vLLM.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from tensorrt_llm._torch.calibration.samples import Batch
from tensorrt_llm._torch.models.decoder import Decoder
from tensorrt_llm.quantization.turning import Turning

_TOKENS = 8
_RATIO = 8  # From one position to the next. The frequency found so far then tells how many whole turns lie between.
_MOST_UNEXPLAINED = 0.05  # Of any channel pair's energy.
_LEAST_ANGLE = 0.05  # Over the whole context. Less is rounding.


@torch.no_grad()
def find_turnings(decoder: Decoder) -> list[Turning]:
    """A token that is alone attends to itself, so nothing but RoPE changes its keys with position."""
    last, keys = decoder.max_seq_len - 1, []
    positions = sorted({0, *(min(_RATIO**power, last) for power in range(9))})
    token_ids = (decoder.vocab_size // torch.arange(2, 2 + _TOKENS)).repeat(len(positions))[:, None]
    batch = Batch(
        decoder, torch.zeros(len(token_ids), dtype=torch.long), 1, lambda _, __, q, k, v: keys.append(k.cpu())
    )
    batch.read_at(token_ids, torch.tensor(positions).repeat_interleave(_TOKENS)[:, None])
    return [
        fit_turning(k.double().reshape(len(positions), -1, shape.key_dim), positions)
        for k, shape in zip(keys, decoder.shapes, strict=True)
    ]


def fit_turning(keys: Tensor, positions: list[int]) -> Turning:
    """keys: [positions, samples, dim]. Where no pairing explains them, as with learned positions, nothing turns."""
    dim, at = keys.shape[-1], torch.tensor(positions, dtype=torch.float64)
    for partners in _pairings(dim):
        pairs = torch.complex(keys, -keys[..., partners])
        angles = (pairs * pairs[0].conj()).sum(1).angle()
        frequencies = torch.zeros(dim, dtype=torch.float64)
        for position, angle in zip(positions[1:], angles[1:], strict=True):
            frequencies += ((angle - frequencies * position + torch.pi) % (2 * torch.pi) - torch.pi) / position
        turns = (frequencies.abs() * positions[-1] > _LEAST_ANGLE) & (partners != torch.arange(dim))
        turning = Turning(partners, frequencies * turns)
        unexplained = (turning.undo(keys.transpose(0, 1), at) - keys[0, :, None]).square().sum((0, 1))
        if (unexplained <= _MOST_UNEXPLAINED * pairs.abs().square().sum((0, 1))).all():
            return turning
    return Turning.none(dim)


def _pairings(dim: int) -> Iterator[Tensor]:
    """Each channel's partner: in the other half of the head, beside it, or in the other half of the first channels."""
    channels = torch.arange(dim)
    for rotary_dim in range(dim // 2 * 2, 0, -2):
        yield torch.where(channels < rotary_dim, (channels + rotary_dim // 2) % rotary_dim, channels)
        if rotary_dim == dim:
            yield channels ^ 1
