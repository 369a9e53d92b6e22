"""Linear layers on any weight format, and the fusing of those that read the same input."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tensorrt_llm._torch.kernels import ops
from tensorrt_llm._torch.kernels.reference.activations import InputFormat, Quantized
from tensorrt_llm._torch.modules.linear_methods import Weight, choose_method
from tensorrt_llm._torch.modules.mixers.interface import adapt
from tensorrt_llm.quantization.config import QuantConfig
from tensorrt_llm.quantization.weights.packed import PackedWeight, join

Layer = Callable[[Tensor], Tensor]  # [tokens, inputs] -> [tokens, outputs]


class Projection(NamedTuple):
    """All that a checkpoint holds of one linear layer."""

    weight: Weight
    bias: Tensor | None = None
    input_factors: Tensor | None = None  # [in_features]: multiplies the input first, as AWQ and SmoothQuant ask.
    input_order: Tensor | None = None  # int64 [the weight's columns]: the input that each takes.


def can_fuse(parts: Sequence[Projection]) -> bool:
    first = parts[0]

    def is_like_first(part: Projection) -> bool:
        ours, theirs = first.weight, part.weight
        if isinstance(ours, PackedWeight):
            alike = isinstance(theirs, PackedWeight) and theirs.has_layout_of(ours)
        else:
            alike = isinstance(theirs, Tensor) and (theirs.shape[1], theirs.dtype) == (ours.shape[1], ours.dtype)
        pairs = zip(first[2:], part[2:], strict=True)
        return alike and all(a is b if a is None or b is None else a.equal(b) for a, b in pairs)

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
    return Projection(weight, bias, *parts[0][2:])


class Linear(nn.Module):
    """Only the weights' half of `quant_config` decides its method."""

    def __init__(self, projection: Projection, quant_config: QuantConfig) -> None:
        super().__init__()
        weight, bias, self.input_factors, self.input_order = projection
        self.out_features, self.in_features = weight.shape
        if self.input_order is not None:
            self.in_features = int(self.input_order.max()) + 1
        self.lora_site: int | None = None  # Its number among the layers that adapters may change.
        self.quant_config = quant_config
        self.quant_method = choose_method(weight, bias, quant_config)
        if isinstance(weight, Tensor):  # Some families read these.
            self.weight, self.bias = weight, bias

    def matrix(self) -> Tensor:
        """[out_features, in_features] in floats."""
        matrix = self.quant_method.matrix()
        if self.input_order is not None:
            matrix = matrix.new_zeros(self.out_features, self.in_features).index_add_(1, self.input_order, matrix)
        return matrix if self.input_factors is None else matrix * self.input_factors

    def forward(self, x: Tensor, quantized: Quantized | None = None) -> Tensor:
        """`quantized` is x in the layer's `input_format_of`."""
        inputs = x if self.input_factors is None else x * self.input_factors
        if self.input_order is not None:
            rows = ops.gather_columns(inputs.reshape(-1, self.in_features).contiguous(), self.input_order)
            inputs = rows.view(*x.shape[:-1], len(self.input_order))
        method: Any = self.quant_method
        out: Tensor = method(inputs) if quantized is None else method.multiply(inputs, quantized)
        return out if self.lora_site is None else adapt(out, x, self.lora_site)


class FusedLinear(nn.Module):
    """Runs once for all its `parts`, which stand where the model calls each projection by itself."""

    def __init__(self, linear: Linear, sizes: Sequence[int]) -> None:
        super().__init__()
        self.linear, self.sizes = linear, list(sizes)
        self._waiting: list[tuple[Tensor, Tensor] | None] = [None] * len(sizes)  # An input, and a part's output.

    def parts(self) -> list[nn.Module]:
        return [FusedPart(self, index) for index in range(len(self.sizes))]

    def part(self, index: int, x: Tensor) -> Tensor:
        waiting, self._waiting[index] = self._waiting[index], None
        if waiting is not None and waiting[0] is x:
            return waiting[1]
        outputs: Sequence[Tensor] = self.linear(x).split(self.sizes, -1)
        if torch.compiler.is_compiling():  # To view a slice, Inductor would ask whether there is only one token.
            outputs = [each.clone(memory_format=torch.contiguous_format) for each in outputs]
        for other, output in enumerate(outputs):
            self._waiting[other] = None if other == index else (x, output)
        return outputs[index]


class FusedPart(nn.Module):
    def __init__(self, whole: FusedLinear, index: int) -> None:
        super().__init__()
        self.whole, self.index = whole, index

    def forward(self, x: Tensor) -> Tensor:
        return self.whole.part(self.index, x)


def input_format_of(layer: Layer) -> InputFormat | None:
    """The format that a layer would quantize its input to, if the op before it can do that in its place."""
    linear = getattr(layer, "__self__", layer)
    if not isinstance(linear, Linear) or linear.input_factors is not None or linear.input_order is not None:
        return None
    return getattr(linear.quant_method, "input_format", None)


def apply(layer: Callable[..., Tensor], x: Tensor, quantized: Quantized | None) -> Tensor:
    return layer(x) if quantized is None else layer(x, quantized)


def joined(module: Any, names: Sequence[str]) -> Layer:
    """One layer for a module's projections of the same input. Those that are not fused stay separate GEMMs."""
    first, *others = parts = [getattr(module, each) for each in names]
    if isinstance(first, FusedPart):
        return first.whole.linear.forward
    return (lambda x: torch.cat([part(x) for part in parts], 1)) if others else first
