"""The low-rank updates of one layer, with an adapter of its own for each token."""

from itertools import pairwise

import torch
from torch import Tensor

RANK_UNIT = 4
DEPTH_UNIT = 16


def add_lora(
    out: Tensor, x: Tensor, slots: Tensor, down: Tensor, up: Tensor, ranks: Tensor, ends: tuple[int, ...]
) -> None:
    """Adds to out [tokens, outputs] in place. x: [tokens, inputs]. slots: int64 [tokens], from 1, or 0 for none.

    A fused layer has several parts, each with its own matrices. down: [slots, parts, max rank, inputs rounded up to
    DEPTH_UNIT]. up: [slots, max rank, outputs]. ranks: int64 [slots, parts], multiples of RANK_UNIT, beyond which all
    rows are zero. ends: where each part's outputs end.

    Every token meets all slots, and a mask keeps its own. So no shape depends on the slots, as a CUDA graph requires.
    """
    low = (x @ down.flatten(0, 2)[:, : x.shape[1]].T).unflatten(1, down.shape[:3])
    is_own = slots[:, None] == torch.arange(1, len(down) + 1, device=x.device)
    low = low.where(is_own[..., None, None], 0)
    for part, (begin, end) in enumerate(pairwise([0, *ends])):
        out[:, begin:end].addmm_(low[:, :, part].flatten(1), up.flatten(0, 1)[:, begin:end])
