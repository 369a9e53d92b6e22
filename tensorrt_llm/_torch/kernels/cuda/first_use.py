"""Compares each variant of a Triton op with its reference, once, before it serves anything."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from tensorrt_llm._torch.kernels.cuda.runtime import GPU_OPS
from tensorrt_llm.errors import GpuError

# Relative RMS. Rounding to bfloat16 stays under a fifth of it, and a wrong index or scale gives ten times as much.
_TOLERANCE = 0.03
_REMEDY = f"Set {GPU_OPS}=torch, which is slower, and please report this with the output of `make gpu-check`"
_passed: set[tuple[str, Hashable]] = set()


def check(op: str, variant: Hashable, trial: Callable[[], tuple[Any, Any]]) -> None:
    """`trial` returns the kernel's results and the reference's. It waits for the GPU, so no graph may contain it."""
    if (op, variant) in _passed:
        return
    from triton.errors import TritonError

    try:
        actual, expected = map(tree_leaves, trial())
    except TritonError as error:
        raise GpuError(f"the Triton op {op} cannot run on this GPU. {_REMEDY}. The cause: {error}") from error
    for ours, theirs in zip(actual, expected, strict=True):
        distance, size = (float(x.norm()) for x in (ours.float() - theirs.float(), theirs.float()))
        if not distance <= _TOLERANCE * size:
            raise GpuError(
                f"the Triton op {op} gives wrong results on this GPU: {distance / (size or 1):.1%} from its "
                f"reference, and the limit is {_TOLERANCE:.0%}. {_REMEDY}"
            )
    _passed.add((op, variant))


def random_like(x: Tensor) -> Tensor:
    """Real inputs may be all zero, or hold NaN. No two of a row's first 512 are equal, so a ranking has no ties."""
    noise = torch.rand(x.shape, generator=torch.Generator().manual_seed(x.numel()), device="cpu")
    width = min(x.shape[-1], 512)
    steps = noise.argsort(-1) % width - (width - 1) // 2 if x.shape[-1] <= width else (noise * width).floor() - 255
    return x.new_empty(x.shape).copy_(steps * 2.0 ** (2 - width.bit_length()) + (width == 1))
