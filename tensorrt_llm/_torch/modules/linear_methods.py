"""How a layer multiplies by its weights: chosen once, from its quantization config and its device."""

import itertools
from collections.abc import Sequence
from typing import Any, Protocol
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from tensorrt_llm._torch.kernels.cuda import runtime
from tensorrt_llm._torch.kernels.cuda.linear import ScaledProduct, UnpackingProduct, has_scaled_product
from tensorrt_llm._torch.kernels.cpu.linear import linear
from tensorrt_llm._torch.kernels.cpu.packed_linear import TiledWeights
from tensorrt_llm.quantization.config import QuantConfig
from tensorrt_llm.quantization.weights.packed import PackedWeight

Weight = Tensor | PackedWeight  # [out_features, in_features]


class Product(Protocol):
    @property
    def description(self) -> str: ...

    def matrix(self) -> Tensor:
        """The weight in floats."""

    def __call__(self, x: Tensor, ends: Any = None) -> Tensor:
        """With experts, x is sorted by them, and `ends` [experts] says where each one's rows end."""


class UnquantizedProduct:
    description = "not quantized"

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight, self._bias = weight, bias

    def matrix(self) -> Tensor:
        return self._weight

    def __call__(self, x: Tensor, ends: None = None) -> Tensor:
        return linear(x, self._weight, self._bias)


class _EachExpert:
    def __init__(self, products: Sequence[Product]) -> None:
        self._products = products
        self.description, self.matrix = products[0].description, products[0].matrix

    def __call__(self, x: Tensor, ends: Any = None) -> Tensor:
        spans = zip(self._products, itertools.pairwise([0, *ends.tolist()]), strict=True)
        return torch.cat([product(x[first:end]) for product, (first, end) in spans if first < end])


class _Opaque:
    """Runs a product as one op, so that a compiler sees neither its raw addresses nor its reading of `ends`."""

    def __init__(self, product: Product, rows: int) -> None:
        self.product, self._rows, self._handle = product, rows, next(_handles)
        self.description, self.matrix = product.description, product.matrix
        _products[self._handle] = product

    def __call__(self, x: Tensor, ends: Tensor | None = None) -> Tensor:
        out: Tensor = _PRODUCT(x, ends, self._handle, self._rows)
        return out


def choose_method(weights: Sequence[Any], bias: Tensor | None, config: QuantConfig, experts: bool = False) -> Product:
    """One weight, or one for each of the `experts`. bias: [len(weights), out_features]."""
    quantized = config.layer_quant_mode.has_any_quant(exclude_kv_cache=True)
    if any(isinstance(each, PackedWeight) != quantized for each in weights):
        raise ValueError(f"quant_algo is {config.quant_algo} but the weights are {'not ' * quantized}packed")
    gpu = runtime.gpu_index((weights[0].codes if quantized else weights[0]).device)
    if quantized and gpu is None:
        return _Opaque(TiledWeights(weights, bias), weights[0].shape[0])
    kind: Any = UnquantizedProduct
    if quantized and gpu is not None:
        kind = ScaledProduct if has_scaled_product(weights[0], gpu) else UnpackingProduct
    products = [kind(each, None if bias is None else bias[i]) for i, each in enumerate(weights)]
    if kind is ScaledProduct:
        products[0].check()
    product: Product = _EachExpert(products) if experts else products[0]
    return _Opaque(product, weights[0].shape[0]) if quantized or experts else product


_handles = itertools.count()
_products: WeakValueDictionary[int, Product] = WeakValueDictionary()

torch.library.define("trtllm::product", "(Tensor x, Tensor? ends, int handle, int rows) -> Tensor")
torch.library.impl("trtllm::product", ("cpu", "cuda"), lambda x, ends, handle, rows: _products[handle](x, ends))
torch.library.register_fake("trtllm::product", lambda x, ends, handle, rows: x.new_empty((*x.shape[:-1], rows)))
_PRODUCT = torch.ops.trtllm.product.default
