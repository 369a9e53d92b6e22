"""GEMMs by torch on a GPU: its scaled matmul where the hardware has one, and the references of gemm.py."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import ScalingType, SwizzleType

from tensorrt_llm._torch.kernels import ops
from tensorrt_llm._torch.kernels.cuda import runtime
from tensorrt_llm._torch.kernels.reference.activations import InputFormat, Quantized, swizzled, unswizzled
from tensorrt_llm._torch.kernels.reference.moe import expert_of_rows, grouped_gemm
from tensorrt_llm._torch.kernels.weight_only import WEIGHT_ONLY, is_weight_only
from tensorrt_llm.errors import GpuError
from tensorrt_llm.quantization.mode import QuantAlgo
from tensorrt_llm.quantization.weights.formats import E4M3, E4M3_SCALES
from tensorrt_llm.quantization.weights.packed import PackedWeight, join

_GATHERED_WEIGHTS = 2**26  # At a time, which bounds the temporaries of a grouped GEMM.


class _Recipe(NamedTuple):
    scaling: ScalingType
    group_size: int | None
    capabilities: tuple[tuple[int, int], tuple[int, int]]  # The first and last that have it.


_ROWS = _Recipe(ScalingType.RowWise, None, ((8, 9), (12, 9)))
_RECIPES = {
    QuantAlgo.FP8: _ROWS,  # Fused parts keep their own scales, so these go by row too.
    QuantAlgo.FP8_PER_CHANNEL_PER_TOKEN: _ROWS,
    QuantAlgo.FP8_BLOCK_SCALES: _Recipe(ScalingType.BlockWise1x128, 128, ((9, 0), (9, 0))),
    QuantAlgo.MXFP8: _Recipe(ScalingType.BlockWise1x32, 32, ((10, 0), (12, 9))),
    QuantAlgo.MXFP4: _Recipe(ScalingType.BlockWise1x32, 32, ((10, 0), (10, 9))),
    QuantAlgo.NVFP4: _Recipe(ScalingType.BlockWise1x16, 16, ((10, 0), (12, 9))),
}


def _some_rows(weight: PackedWeight, indices: Tensor) -> PackedWeight:
    """Indexing is not implemented for every 8-bit float type."""
    return weight.by_row(lambda x: x.view(torch.uint8)[indices].view(x.dtype) if x.itemsize == 1 else x[indices])


class UnpackingGemm:
    description = "unpacked a layer at a time, which saves memory but not time; activations are not quantized"

    def __init__(self, weight: PackedWeight, bias: Tensor | None) -> None:
        self._weight, self._bias = weight, bias

    def matrix(self) -> Tensor:
        return self._weight.unpack()

    def rows(self, indices: Tensor, scale: float) -> Tensor:
        return _some_rows(self._weight, indices).unpack() * scale

    def __call__(self, x: Tensor, ends: None = None) -> Tensor:
        return torch.nn.functional.linear(x, self._weight.unpack(x.dtype), self._bias)


class GroupedGemm:
    """The GEMMs of all experts, on float or packed weights. It copies, or unpacks, only the experts that have rows."""

    def __init__(self, weights: Tensor | Sequence[PackedWeight], bias: Tensor | None) -> None:
        self._bias, self._shape = bias, weights[0].shape
        if isinstance(weights, Tensor):
            self._weights: Tensor | PackedWeight = weights
            self.description = "not quantized"
        else:
            self._weights = join(weights).by_row(lambda x: x.unflatten(0, (len(weights), -1)))
            self.description = UnpackingGemm.description

    def _matrices(self, experts: Tensor, dtype: torch.dtype) -> Tensor:
        if isinstance(self._weights, Tensor):
            return self._weights[experts]
        chosen = _some_rows(self._weights, experts).by_row(lambda x: x.flatten(0, 1))
        return chosen.unpack(dtype).view(-1, *self._shape)

    def matrix(self) -> Tensor:
        return self._weights[0] if isinstance(self._weights, Tensor) else self._weights.by_row(lambda x: x[0]).unpack()

    def __call__(self, x: Tensor, ends: Any = None) -> Tensor:
        tiles_at_once = max(1, _GATHERED_WEIGHTS // math.prod(self._shape))
        out = grouped_gemm(x, ends, lambda experts: self._matrices(experts, x.dtype), tiles_at_once)
        return out if self._bias is None else out + self._bias[expert_of_rows(ends, len(x))]


def has_scaled_gemm(weight: PackedWeight, gpu: int) -> bool:
    recipe, (rows, columns) = _RECIPES.get(weight.format.algo), weight.shape
    if recipe is None or not weight.format.quantizes_inputs or is_weight_only():
        return False
    fits = rows % 16 == 0 and columns % max(recipe.group_size or 1, 128 // weight.format.element.bits) == 0
    first, last = recipe.capabilities
    return fits and weight.format.group_size == recipe.group_size and first <= runtime.capability(gpu) <= last


def _row_scales_ignore_the_stream(device: torch.device) -> bool:
    """Before 2.12, torch launches sm_89's row-wise FP8 GEMM on the default stream, where no CUDA graph captures it."""
    gpu = runtime.gpu_index(device)
    return gpu is not None and runtime.capability(gpu) == (8, 9) and torch.__version__ < "2.12"


class ScaledGemm:
    description = (
        f"multiplied by torch's scaled matmul, with activations quantized too ({WEIGHT_ONLY}=1 turns that off)"
    )

    def __init__(self, weight: PackedWeight, bias: Tensor | None) -> None:
        if weight.format.group_size and weight.format.scale_dtype != E4M3_SCALES:
            weight = replace(weight, input_scale=None)  # Each group of inputs finds its own.
        self._weight, self._bias = weight.by_row(Tensor.contiguous), bias
        self.input_format = InputFormat(weight.format.algo.value, float(weight.input_scale or 0))
        self._scaling = _RECIPES[weight.format.algo].scaling
        self._element = torch.float8_e4m3fn if weight.format.element is E4M3 else torch.float4_e2m1fn_x2
        self._swizzle = SwizzleType.SWIZZLE_32_4_4 if weight.format.scale_dtype else SwizzleType.NO_SWIZZLE
        if weight.format.scale_dtype:
            self._scales = self._typed(swizzled(weight.scales))
            self._weight = replace(self._weight, scales=weight.scales.new_empty(0))
        else:
            scales = weight.scales.float() * weight.factors[:, None]
            self._scales = _by_column(scales) if weight.format.group_size else scales.view(1, -1)
        self._one: Tensor | None = None  # Set if the GEMM runs unscaled, and its output is scaled instead.
        if self._scaling == ScalingType.RowWise and _row_scales_ignore_the_stream(weight.codes.device):
            self._scaling, self._one = ScalingType.TensorWise, self._scales.new_ones(())

    def _typed(self, scales: Tensor) -> Tensor:
        return scales.view(E4M3_SCALES if self._weight.format.scale_dtype == E4M3_SCALES else torch.float8_e8m0fnu)

    def matrix(self) -> Tensor:
        weight = self._weight
        if dtype := weight.format.scale_dtype:
            scales = unswizzled(self._scales.view(torch.uint8), *weight.format.scale_shape(*weight.shape))
            weight = replace(weight, scales=scales.view(dtype))
        return weight.unpack()

    def __call__(self, x: Tensor, ends: None = None) -> Tensor:
        shape = (*x.shape[:-1], self._weight.shape[0])
        if not x.numel():
            return x.new_empty(shape)
        rows = x.reshape(-1, x.shape[-1])
        return self.multiply(rows, Quantized(*ops.quantize(rows, *self.input_format))).view(shape)

    def multiply(self, x: Tensor, quantized: Quantized) -> Tensor:
        """x [tokens, columns] has been quantized already."""
        return self._multiply(quantized, len(x), self._bias, x.dtype)

    def _multiply(self, quantized: Quantized, tokens: int, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        weight, (codes, scales, factors) = self._weight, quantized
        ours, theirs = self._typed(scales) if weight.format.scale_dtype else scales.T, self._scales
        by_token, by_column = (factors[:tokens], weight.factors) if len(factors) else (None, None)
        if self._one is not None:
            ours, theirs, by_token, by_column = self._one, self._one, scales[0, :tokens], self._scales[0]
        elif self._scaling == ScalingType.RowWise:
            ours = scales.view(-1, 1)
        out = runtime.scaled_mm(
            *(
                codes.view(self._element),
                weight.codes.view(self._element).T,
                ours,
                self._scaling,
                theirs,
                self._scaling,
            ),
            swizzle_a=self._swizzle,
            swizzle_b=self._swizzle,
            output_dtype=torch.bfloat16,
        )[:tokens]
        is_finished = by_token is None and bias is None and dtype == out.dtype
        return out if is_finished else ops.rescale(out, by_token, by_column, bias, dtype)

    def check(self) -> None:
        """Compares it with the unpacked weight, on inputs that every format holds exactly."""
        weight, generator = self._weight, torch.Generator().manual_seed(0)
        size = 384 * (weight.input_scale or 1)
        signs = torch.randint(2, (3, weight.columns), generator=generator) * 2.0 - 1
        x = (signs * size).to(weight.codes.device)
        expected, quantized = x @ self.matrix().T, Quantized(*ops.quantize(x, *self.input_format))
        try:
            out = self._multiply(quantized, len(x), None, x.dtype)
        except (RuntimeError, ValueError, NotImplementedError) as error:
            raise GpuError(
                f"torch's scaled matmul fails on {weight.format.algo} weights; set {WEIGHT_ONLY}=1. The cause: {error}"
            ) from error
        if not (out - expected).norm() <= 0.03 * expected.norm():
            raise GpuError(
                f"torch's scaled matmul gives wrong results on {weight.format.algo} weights; set {WEIGHT_ONLY}=1"
            )


def _by_column(x: Tensor) -> Tensor:
    return x.new_empty(x.shape[::-1]).T.copy_(x)
