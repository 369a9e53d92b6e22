"""What calibration text shows of each layer's inputs, and of the keys and values."""

from collections import defaultdict

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from tensorrt_llm._torch.calibration.samples import Samples, run_samples
from tensorrt_llm._torch.kernels.reference.moe import expert_of_rows
from tensorrt_llm._torch.models.decoder import Decoder
from tensorrt_llm._torch.modules.fused_moe import ExpertLinear
from tensorrt_llm._torch.modules.linear import Linear

# An expert sees few calibration tokens, so its statistics are blended with the layer's average, worth so many tokens.
_PRIOR_TOKENS = 16
# No input counts for less than this share of the median one. The text may just not have used it.
_LEAST_IMPORTANCE = 1e-2


class Inputs:
    """Of one linear layer, or one projection of all experts."""

    def __init__(self) -> None:
        self._counts = self._amax = self._squares = torch.empty(0)

    def add(self, x: Tensor, ends: Tensor | None = None) -> None:
        x = x.flatten(0, -2).float()
        if not self._counts.numel():
            experts = 1 if ends is None else len(ends)
            self._counts, self._amax = x.new_zeros(experts), x.new_zeros(experts)
            self._squares = x.new_zeros(experts, x.shape[1])
        owners = x.new_zeros(len(x), dtype=torch.long) if ends is None else expert_of_rows(ends, len(x))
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
    def __init__(self) -> None:
        self.inputs: dict[str, Inputs] = defaultdict(Inputs)
        self.kv_amax: dict[str, Tensor] = {}  # By attention module: the largest magnitude of a key, and of a value.

    def watch(self, module: nn.Module, name: str) -> RemovableHandle:
        return module.register_forward_pre_hook(lambda _, inputs: self.inputs[name].add(*inputs))

    def add_kv(self, name: str, k: Tensor, v: Tensor) -> None:
        amax = torch.stack([k.abs().max(), v.abs().max()]).float()
        self.kv_amax[name] = amax.maximum(self.kv_amax.get(name, amax))


def measure(decoder: Decoder, samples: Samples) -> Statistics:
    """The decoder's projections must not be fused."""
    statistics, names = Statistics(), {module: name for name, module in decoder.model.named_modules()}

    def observe(layer: int, past: int, q: Tensor, k: Tensor, v: Tensor) -> None:
        if decoder.shapes[layer].latent:  # Engines give all of it the keys' scale.
            k = v = torch.cat([k, v], -1)
        statistics.add_kv(names[decoder.attention_modules[layer]], k, v)

    hooks = [statistics.watch(each, name) for each, name in names.items() if isinstance(each, Linear | ExpertLinear)]
    run_samples(decoder, samples, observe, "Measuring activations")
    for hook in hooks:
        hook.remove()
    return statistics
