"""The KV cache formats: their sizes, and their meaning in plain torch."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tensorrt_llm.quantization import nvfp4
from tensorrt_llm.quantization.mode import QuantAlgo
from tensorrt_llm.quantization.recipes import Transform


class Encoded(NamedTuple):
    """Vectors in the canonical order, as uint8: codes [..., code_bytes] and scales [..., scale_bytes]."""

    codes: Tensor
    scales: Tensor


def saturating_cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A cast in which a large finite value does not become infinity or NaN."""
    limit = torch.finfo(dtype).max
    return x.clamp(-limit, limit).to(dtype)


@dataclass(frozen=True)
class CacheFormat:
    """Values stored as `element`, over the layer's scale. Subclasses add scales of their own."""

    name: str
    kernel_id: int  # CacheFormat in cpp/kernels/nvfp4_kv/params.h.
    element: torch.dtype
    quant_algo: QuantAlgo | None = None

    def default_recipe(self, has_kv_scales: bool = False) -> str:
        """A checkpoint that brings KV scales was calibrated for plain FP8. Without them plain FP8 ruins some models."""
        return "plain" if self.quant_algo is None or has_kv_scales else "calibrated"

    def code_bytes(self, dim: int) -> int:
        return dim * self.element.itemsize

    def scale_bytes(self, dim: int) -> int:
        return 0

    def encode(self, x: Tensor, scale: float, search: bool, transform: Transform | None) -> Encoded:
        """x: [heads, tokens, dim] in float32. `search` and the transform's feedback concern formats with blocks."""
        codes = saturating_cast(x / scale, self.element).contiguous().view(torch.uint8)
        return Encoded(codes, codes[..., :0])

    def decode(self, encoded: Encoded, scale: float) -> Tensor:
        return encoded.codes.contiguous().view(self.element).float() * scale


class DynamicFp8Format(CacheFormat):
    """FP8 with a float32 scale for each token and head, in place of the layer's."""

    def scale_bytes(self, dim: int) -> int:
        return 4

    def encode(self, x: Tensor, scale: float, search: bool, transform: Transform | None) -> Encoded:
        scales = (x.abs().amax(-1, keepdim=True) / nvfp4.E4M3_MAX).clamp(min=torch.finfo(torch.float32).tiny)
        return Encoded(nvfp4.to_e4m3(x / scales), scales.view(torch.uint8))

    def decode(self, encoded: Encoded, scale: float) -> Tensor:
        return nvfp4.from_e4m3(encoded.codes) * encoded.scales.contiguous().view(torch.float32)


class Nvfp4Format(CacheFormat):
    def default_recipe(self, has_kv_scales: bool = False) -> str:
        return "calibrated"

    def code_bytes(self, dim: int) -> int:
        return dim // 2

    def scale_bytes(self, dim: int) -> int:
        return dim // nvfp4.BLOCK

    def encode(self, x: Tensor, scale: float, search: bool, transform: Transform | None) -> Encoded:
        feedback, query_map = (transform.feedback, transform.query_map) if transform else (None, None)
        return Encoded(*nvfp4.quantize(x, scale, search, feedback, query_map))

    def decode(self, encoded: Encoded, scale: float) -> Tensor:
        return nvfp4.dequantize(*encoded, scale)


FORMATS = {
    each.name: each
    for each in (
        CacheFormat("float32", 0, torch.float32),
        CacheFormat("bfloat16", 1, torch.bfloat16),
        CacheFormat("float16", 2, torch.float16),
        CacheFormat("fp8", 3, torch.float8_e4m3fn, QuantAlgo.FP8),
        DynamicFp8Format("fp8_dynamic", 4, torch.float8_e4m3fn, QuantAlgo.FP8_DYNAMIC),
        Nvfp4Format("nvfp4", 5, torch.uint8, QuantAlgo.NVFP4),
    )
}
