"""LoRA adapters, and the slots on the device that hold those in use."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from tensorrt_llm._torch.kernels import ops
from tensorrt_llm._torch.kernels.cuda import runtime
from tensorrt_llm._torch.kernels.reference.lora import DEPTH_UNIT, RANK_UNIT
from tensorrt_llm._torch.modules.linear import FusedPart, Linear
from tensorrt_llm._torch.modules.parallel import Cut

# By a linear layer's name: A [rank, inputs], and B [outputs, rank] with the adapter's scale in it.
Matrices = Mapping[str, tuple[Tensor, Tensor]]


@dataclass(frozen=True, eq=False)
class Adapter:
    digest: str  # Equal ones mean equal matrices.
    matrices: Matrices


def linears_of(model: nn.Module) -> dict[Linear, dict[str, int]]:
    """Each layer, with the name and the outputs of each of its parts."""
    parts: dict[Linear, dict[int, tuple[str, int]]] = defaultdict(dict)
    for name, module in model.named_modules():
        if isinstance(module, FusedPart):
            parts[module.whole.linear][module.index] = name, module.whole.sizes[module.index]
        elif isinstance(module, Linear) and module not in parts:
            parts[module][0] = name, module.out_features
    return {linear: dict(each[index] for index in sorted(each)) for linear, each in parts.items()}


class LoraSite:
    """One layer's share of all slots."""

    def __init__(self, inputs: int, parts: dict[str, int], slots: int, max_rank: int, like: Tensor) -> None:
        self.parts, ends, max_rank = parts, list(accumulate(parts.values())), max_rank + -max_rank % RANK_UNIT
        # The CPU's kernel reads no row beyond a rank, so those take no memory.
        self._is_read_whole = runtime.gpu_index(like.device) is not None
        make = like.new_zeros if self._is_read_whole else like.new_empty
        self._down = make(slots, len(parts), max_rank, inputs + -inputs % DEPTH_UNIT)
        self._up = make(slots, max_rank, ends[-1])
        self._ranks, self._ends = torch.zeros(slots, len(parts), dtype=torch.long), tuple(ends)

    def load(self, slot: int, matrices: Matrices, cuts: Mapping[str, Cut]) -> None:
        """Slots count from 1."""
        down, up, ranks = self._down[slot - 1], self._up[slot - 1], self._ranks[slot - 1]
        ranks.zero_()
        if self._is_read_whole:
            down.zero_()
            up.zero_()
        for part, (name, end) in enumerate(zip(self.parts, self._ends, strict=True)):
            if name in matrices:
                (a, b), (rows, columns) = matrices[name], cuts.get(name, Cut())
                a = a[:, columns.start : columns.stop] if columns else a
                b = torch.cat([b[span.start : span.stop] for span in rows]) if rows else b
                ranks[part] = rank = len(a) + -len(a) % RANK_UNIT
                down[part, :rank] = pad(a, (0, down.shape[2] - a.shape[1], 0, rank - len(a)))
                up[:rank, end - len(b) : end] = pad(b.T, (0, 0, 0, rank - len(a)))

    def add(self, out: Tensor, x: Tensor, slots: Tensor) -> None:
        rows = x.reshape(len(slots), -1).contiguous()
        ops.add_lora(out.view(len(slots), -1), rows, slots, self._down, self._up, self._ranks, self._ends)
