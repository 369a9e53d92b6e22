"""How a layer multiplies by its weights: chosen once, from its quantization config and its device."""

import itertools
from collections.abc import Sequence
from typing import Any, Protocol
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from tensorrt_llm._torch.kernels import ops
from tensorrt_llm._torch.kernels.cpu.linear import grouped_linear
from tensorrt_llm._torch.kernels.cpu.packed_linear import TiledWeights
from tensorrt_llm._torch.kernels.cuda import runtime
from tensorrt_llm._torch.kernels.cuda.linear import GroupedGemm, ScaledGemm, UnpackingGemm, has_scaled_gemm
from tensorrt_llm._torch.kernels.reference.activations import Quantized
from tensorrt_llm.quantization.config import QuantConfig
from tensorrt_llm.quantization.weights.packed import PackedWeight

Weight = Tensor | PackedWeight  # [out_features, in_features]


class Gemm(Protocol):
    @property
    def description(self) -> str: ...

    def matrix(self) -> Tensor:
        """The weight in floats."""

    def __call__(self, x: Tensor, ends: Any = None) -> Tensor:
        """With experts, x is sorted by them, and `ends` [experts] says where each one's rows end."""


class UnquantizedGemm:
    description = "not quantized"

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight, self._bias = weight, bias

    def matrix(self) -> Tensor:
        return self._weight

    def __call__(self, x: Tensor, ends: None = None) -> Tensor:
        return ops.linear(x, self._weight, self._bias)


class _CpuExperts:
    description = UnquantizedGemm.description

    def __init__(self, weights: Tensor, bias: Tensor | None) -> None:
        self._weights, self._bias = weights, bias

    def matrix(self) -> Tensor:
        return self._weights[0]

    def __call__(self, x: Tensor, ends: Any = None) -> Tensor:
        return grouped_linear(x, self._weights, self._bias, ends)


class _Opaque:
    """Runs a GEMM as one op, so that a compiler sees neither its raw addresses nor its reading of `ends`."""

    def __init__(self, gemm: Gemm, rows: int) -> None:
        self.gemm, self._rows, self._handle = gemm, rows, next(_handles)
        self.description, self.matrix = gemm.description, gemm.matrix
        self.input_format = gemm.input_format if isinstance(gemm, ScaledGemm) else None
        _gemms[self._handle] = gemm

    def __call__(self, x: Tensor, ends: Tensor | None = None) -> Tensor:
        out: Tensor = _GEMM(x, ends, self._handle, self._rows)
        return out

    def multiply(self, x: Tensor, quantized: Quantized) -> Tensor:
        """If it has an `input_format`, in which the op before it has given x too."""
        out: Tensor = _SCALED_GEMM(x, *quantized, self._handle, self._rows)
        return out

    def rows(self, indices: Tensor, scale: float, columns: int) -> Tensor:
        out: Tensor = _ROWS(indices, scale, self._handle, columns)
        return out


def choose_method(weight: Weight, bias: Tensor | None, config: QuantConfig) -> Gemm:
    gpu = _gpu_of(weight, config)
    if isinstance(weight, Tensor):
        return UnquantizedGemm(weight, bias)
    if gpu is None:
        return _Opaque(TiledWeights([weight], None if bias is None else bias[None]), weight.shape[0])
    gemm: Gemm
    if has_scaled_gemm(weight, gpu):
        gemm = scaled = ScaledGemm(weight, bias)
        scaled.check()
    elif runtime.uses_triton():
        gemm = _triton_gemm([weight], None if bias is None else bias[None], gpu)
    else:
        gemm = UnpackingGemm(weight, bias)
    return _Opaque(gemm, weight.shape[0])


def choose_grouped_method(weights: Tensor | Sequence[PackedWeight], bias: Tensor | None, config: QuantConfig) -> Gemm:
    """weights: [experts, out_features, in_features]. bias: [experts, out_features]."""
    gemm: Gemm
    if (gpu := _gpu_of(weights[0], config)) is not None:
        gemm = _triton_gemm(weights, bias, gpu) if runtime.uses_triton() else GroupedGemm(weights, bias)
    else:
        gemm = _CpuExperts(weights, bias) if isinstance(weights, Tensor) else TiledWeights(weights, bias)
    return _Opaque(gemm, weights[0].shape[0])


def _triton_gemm(weights: Tensor | Sequence[PackedWeight], bias: Tensor | None, gpu: int) -> Gemm:
    from tensorrt_llm._torch.kernels.cuda.gemm import TritonGemm  # A CPU needs no Triton.

    return TritonGemm(weights, bias, gpu)


def _gpu_of(weight: Weight, config: QuantConfig) -> int | None:
    quantized = config.layer_quant_mode.has_any_quant(exclude_kv_cache=True)
    if isinstance(weight, PackedWeight) != quantized:
        raise ValueError(f"quant_algo is {config.quant_algo} but the weights are {'not ' * quantized}packed")
    return runtime.gpu_index((weight if isinstance(weight, Tensor) else weight.codes).device)


_handles = itertools.count()
_gemms: WeakValueDictionary[int, Any] = WeakValueDictionary()

torch.library.define("trtllm::gemm", "(Tensor x, Tensor? ends, int handle, int rows) -> Tensor")
_run_gemm = torch.compiler.disable(lambda x, ends, handle, rows: _gemms[handle](x, ends))
torch.library.impl("trtllm::gemm", ("cpu", "cuda"), _run_gemm)
torch.library.register_fake("trtllm::gemm", lambda x, ends, handle, rows: x.new_empty((*x.shape[:-1], rows)))
_GEMM = torch.ops.trtllm.gemm.default

torch.library.define(
    "trtllm::scaled_gemm", "(Tensor x, Tensor codes, Tensor scales, Tensor factors, int handle, int rows) -> Tensor"
)
_run_scaled = torch.compiler.disable(lambda x, *rest: _gemms[rest[3]].multiply(x, Quantized(*rest[:3])))
torch.library.impl("trtllm::scaled_gemm", ("cpu", "cuda"), _run_scaled)
torch.library.register_fake("trtllm::scaled_gemm", lambda x, *rest: x.new_empty(x.shape[0], rest[-1]))
_SCALED_GEMM = torch.ops.trtllm.scaled_gemm.default

torch.library.define("trtllm::packed_rows", "(Tensor x, float scale, int handle, int columns) -> Tensor")
_look_up = torch.compiler.disable(lambda x, scale, handle, columns: _gemms[handle].rows(x, scale))
torch.library.impl("trtllm::packed_rows", ("cpu", "cuda"), _look_up)
torch.library.register_fake(
    "trtllm::packed_rows", lambda x, *rest: x.new_empty(x.shape[0], rest[-1], dtype=torch.float32)
)
_ROWS = torch.ops.trtllm.packed_rows.default
