"""What calibration text shows of each layer's inputs, and of the keys and values."""

from collections import defaultdict

import torch
from torch import Tensor

from tensorrt_llm._torch.models.decoder import Decoder
from tensorrt_llm._torch.models.samples import Samples, run_samples
from tensorrt_llm._torch.modules.fused_moe import ExpertLinear
from tensorrt_llm._torch.modules.linear import Linear

# An expert's own tokens are joined by this many of its layer's average, so that few or none still give a sound answer.
_PRIOR_TOKENS = 16
# No input counts for less than this share of the median one. The text may just not have used it.
_LEAST_IMPORTANCE = 1e-2


class Inputs:
    """Of one linear layer, or one projection of all experts."""

    def __init__(self) -> None:
        self._counts = self._amax = self._squares = torch.empty(0)

    def add(self, x: Tensor, expert_ids: Tensor | None = None, ends: Tensor | None = None) -> None:
        x = x.flatten(0, -2).float()
        if not self._counts.numel():
            experts = 1 if ends is None else len(ends)
            self._counts, self._amax = x.new_zeros(experts), x.new_zeros(experts)
            self._squares = x.new_zeros(experts, x.shape[1])
        owners = x.new_zeros(len(x), dtype=torch.long) if expert_ids is None else expert_ids
        self._counts.index_add_(0, owners, x.new_ones(len(x)))
        self._amax.scatter_reduce_(0, owners, x.abs().amax(1), "amax")
        self._squares.index_add_(0, owners, x.square())

    @property
    def unreached(self) -> int:
        return int((self._counts == 0).sum())

    def amax(self, expert: int) -> float:
        """An expert that few tokens reached takes its layer's."""
        return float(self._amax[expert] if self._counts[expert] >= _PRIOR_TOKENS else self._amax.max())

    def importance(self, expert: int) -> Tensor:
        """[in_features]: in proportion to each input's mean square."""
        squares = self._squares[expert] + _PRIOR_TOKENS * self._squares.sum(0) / self._counts.sum()
        return squares.clamp(min=_LEAST_IMPORTANCE * float(squares.median())) / squares.max().clamp(min=1e-30)


class Statistics:
    def __init__(self, decoder: Decoder, samples: Samples) -> None:
        """The decoder's projections must not be fused."""
        self.inputs: dict[str, Inputs] = defaultdict(Inputs)
        names = {module: name for name, module in decoder.model.named_modules()}
        kv_amax = torch.zeros(len(decoder.shapes), 2, device=decoder.device)

        def observe(layer: int, past: int, q: Tensor, k: Tensor, v: Tensor) -> None:
            kv_amax[layer] = torch.maximum(kv_amax[layer], torch.stack([k.abs().max(), v.abs().max()]))

        hooks = [
            module.register_forward_pre_hook(lambda module, inputs: self.inputs[names[module]].add(*inputs))
            for module in names
            if isinstance(module, Linear | ExpertLinear)
        ]
        run_samples(decoder, samples, observe, "Measuring activations")
        for hook in hooks:
            hook.remove()
        # By attention module: the largest magnitude of a key, and of a value.
        self.kv_amax = {names[each]: row for each, row in zip(decoder.attention_modules, kv_amax.tolist(), strict=True)}
