"""The CPU kernel of reference/lora.py. It reads only the rows within the rank of each token's own slot."""

from functools import cache

import torch
from torch import Tensor

from tensorrt_llm._torch.kernels.cpu import native
from tensorrt_llm._torch.kernels.reference.lora import DEPTH_UNIT


@cache
def _as_tensor(ends: tuple[int, ...]) -> Tensor:
    return torch.tensor(ends)


def add_lora(
    out: Tensor, x: Tensor, slots: Tensor, down: Tensor, up: Tensor, ranks: Tensor, ends: tuple[int, ...]
) -> None:
    (tokens, inputs), (count, parts, rank, _), outputs = x.shape, down.shape, out.shape[1]
    native.check_tensor("x", x, x.dtype, tokens, inputs)
    native.check_tensor("the output", out, x.dtype, tokens, outputs)
    native.check_tensor("the slots", slots, torch.long, tokens)
    native.check_tensor("down", down, x.dtype, count, parts, rank, inputs + -inputs % DEPTH_UNIT)
    native.check_tensor("up", up, x.dtype, count, rank, outputs)
    native.check_tensor("the ranks", ranks, torch.long, count, parts)
    part_ends = _as_tensor(ends)
    native.check_tensor("the ends", part_ends, torch.long, parts)
    tensors = {"x": x, "out": out, "slots": slots, "down": down, "up": up, "ranks": ranks, "ends": part_ends}
    sizes = {"tokens": tokens, "num_slots": count, "parts": parts, "max_rank": rank}
    native.launch(
        "lora", {**tensors, **sizes, "in_features": inputs, "out_features": outputs, "dtype": native.DTYPE_IDS[x.dtype]}
    )
