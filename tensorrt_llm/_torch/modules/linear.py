"""Linear layers on any weight format, and the fusing of those that read the same input."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tensorrt_llm._torch.modules.linear_methods import Weight, choose_method
from tensorrt_llm.quantization.config import QuantConfig
from tensorrt_llm.quantization.weights.packed import PackedWeight, join

Layer = Callable[[Tensor], Tensor]  # [tokens, inputs] -> [tokens, outputs]


class Projection(NamedTuple):
    """All that a checkpoint holds of one linear layer."""

    weight: Weight
    bias: Tensor | None = None
    input_factors: Tensor | None = None  # [in_features]: multiplies the input first, as AWQ and SmoothQuant ask.


def can_fuse(parts: Sequence[Projection]) -> bool:
    first = parts[0]

    def is_like_first(part: Projection) -> bool:
        ours, theirs = first.weight, part.weight
        if isinstance(ours, PackedWeight):
            alike = isinstance(theirs, PackedWeight) and theirs.has_layout_of(ours)
        else:
            alike = isinstance(theirs, Tensor) and (theirs.shape[1], theirs.dtype) == (ours.shape[1], ours.dtype)
        if first.input_factors is None or part.input_factors is None:
            return alike and first.input_factors is part.input_factors
        return alike and first.input_factors.equal(part.input_factors)

    return all(map(is_like_first, parts))


def fuse(parts: Sequence[Projection], interleave: bool = False) -> Projection:
    """One layer of all the parts' outputs: one part after another, or taking turns."""
    packed = [part.weight for part in parts if isinstance(part.weight, PackedWeight)]
    weight = join(packed) if packed else torch.cat([part.weight for part in parts if isinstance(part.weight, Tensor)])
    bias = next((part.bias for part in parts if part.bias is not None), None)
    if bias is not None:
        bias = torch.cat([bias.new_zeros(part.weight.shape[0]) if part.bias is None else part.bias for part in parts])
    if interleave:
        order = torch.arange(weight.shape[0]).view(len(parts), -1).T.flatten()
        weight = weight[order] if isinstance(weight, Tensor) else weight.by_row(lambda x: x[order])
        bias = None if bias is None else bias[order]
    return Projection(weight, bias, parts[0].input_factors)


class Linear(nn.Module):
    """Only the weights' half of `quant_config` decides its method."""

    def __init__(self, projection: Projection, quant_config: QuantConfig) -> None:
        super().__init__()
        weight, bias, self.input_factors = projection
        self.out_features, self.in_features = weight.shape
        self.quant_config = quant_config
        self.quant_method = choose_method(weight, bias, quant_config)
        if isinstance(weight, Tensor):  # Some families read these.
            self.weight, self.bias = weight, bias

    def matrix(self) -> Tensor:
        """[out_features, in_features] in floats."""
        matrix = self.quant_method.matrix()
        return matrix if self.input_factors is None else matrix * self.input_factors

    def forward(self, x: Tensor) -> Tensor:
        return self.quant_method(x if self.input_factors is None else x * self.input_factors)


class FusedLinear(nn.Module):
    """Runs once for all its `parts`, which stand where the model calls each projection by itself."""

    def __init__(self, linear: Linear, sizes: Sequence[int]) -> None:
        super().__init__()
        self.linear, self._sizes = linear, list(sizes)
        self._waiting: list[tuple[Tensor, Tensor] | None] = [None] * len(sizes)  # An input, and a part's output.

    def parts(self) -> list[nn.Module]:
        return [_Part(self, index) for index in range(len(self._sizes))]

    def part(self, index: int, x: Tensor) -> Tensor:
        waiting, self._waiting[index] = self._waiting[index], None
        if waiting is not None and waiting[0] is x:
            return waiting[1]
        outputs: Sequence[Tensor] = self.linear(x).split(self._sizes, -1)
        if torch.compiler.is_compiling():  # To view a slice, Inductor would ask whether there is only one token.
            outputs = [each.clone(memory_format=torch.contiguous_format) for each in outputs]
        for other, output in enumerate(outputs):
            self._waiting[other] = None if other == index else (x, output)
        return outputs[index]


class _Part(nn.Module):
    def __init__(self, whole: FusedLinear, index: int) -> None:
        super().__init__()
        self.whole, self._index = whole, index

    def forward(self, x: Tensor) -> Tensor:
        return self.whole.part(self._index, x)


def joined(module: Any, names: Sequence[str]) -> Layer:
    """One layer for a module's projections of the same input. Those that are not fused stay separate GEMMs."""
    first, *others = parts = [getattr(module, each) for each in names]
    if isinstance(first, _Part):
        return first.whole.linear.forward
    return (lambda x: torch.cat([part(x) for part in parts], 1)) if others else first
