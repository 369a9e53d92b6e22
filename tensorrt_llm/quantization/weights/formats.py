"""The weight formats. In each, a weight is ((code - zero point) * its group's scale + offset) * its row's factor."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tensorrt_llm.quantization import nvfp4
from tensorrt_llm.quantization.mode import QuantAlgo

E4M3_SCALES = torch.float8_e4m3fn
E8M0_SCALES = torch.uint8  # 2 ** (byte - 127)
E8M0_BIAS = 127
BLOCK_SCALES = torch.int8  # Each is multiplied by a float16 that BLOCK_COLUMNS share, as in GGUF's K types.
BLOCK_COLUMNS = 256
WIDE_COLUMNS = 32  # Codes of 5 or 6 bits are packed so many at a time.


@dataclass(frozen=True)
class Element:
    """What one code means. This class is the integers, in two's complement. Codes are uint8, one for each value."""

    name: str
    kernel_id: int  # WeightElement in cpp/kernels/gemm/params.h.
    bits: int
    largest: float

    def round(self, x: Tensor) -> Tensor:
        """The nearest values that a code has, ties to even."""
        return x.round().clamp_(-self.largest - 1, self.largest)

    def encode(self, x: Tensor) -> Tensor:
        return self.round(x).to(torch.int8).view(torch.uint8) & ((1 << self.bits) - 1)

    def decode(self, codes: Tensor) -> Tensor:
        spare = 8 - self.bits
        return ((codes << spare).view(torch.int8) >> spare).float()


class _E2m1(Element):
    def round(self, x: Tensor) -> Tensor:
        # Adding a float whose last place is the grid's step lets the FPU do the rounding.
        x = x.clamp(-self.largest, self.largest)
        magic = (x.view(torch.int32) & 0x7F800000).view(torch.float32).clamp_(min=1).mul_(1.5 * 2**22)
        return x.add_(magic).sub_(magic)

    def encode(self, x: Tensor) -> Tensor:
        return nvfp4.to_e2m1(x)

    def decode(self, codes: Tensor) -> Tensor:
        return nvfp4.from_e2m1(codes)


class _E4m3(Element):
    def round(self, x: Tensor) -> Tensor:
        return self.decode(self.encode(x))

    def encode(self, x: Tensor) -> Tensor:
        return nvfp4.to_e4m3(x)

    def decode(self, codes: Tensor) -> Tensor:
        return nvfp4.from_e4m3(codes)


@dataclass(frozen=True)
class _Biased(Element):
    """Only read, never made."""

    bias: int = 0

    def decode(self, codes: Tensor) -> Tensor:
        return codes.float() - self.bias


INT4 = Element("INT4", 0, 4, 7)
E2M1 = _E2m1("E2M1", 1, 4, nvfp4.E2M1_MAX)
INT8 = Element("INT8", 2, 8, 127)
E4M3 = _E4m3("E4M3", 3, 8, nvfp4.E4M3_MAX)
UINT4 = _Biased("UINT4", 4, 4, 15)
UINT5 = _Biased("UINT5", 5, 5, 31)
INT5 = _Biased("INT5", 6, 5, 15, 16)
INT6 = _Biased("INT6", 7, 6, 31, 32)


@dataclass(frozen=True)
class WeightFormat:
    algo: QuantAlgo
    element: Element
    group_size: int | None = None  # The columns that share a scale. None is all of them.
    group_rows: int | None = 1  # The rows that do.
    scale_dtype: torch.dtype | None = None  # None is any float of 16 bits or more.
    has_zero_point: bool = False
    quantizes_inputs: bool = False  # Whether the checkpoint was made to run with them quantized too.

    @property
    def indivisible_columns(self) -> int | None:
        return WIDE_COLUMNS if self.element.bits in (5, 6) else self.group_size

    def scale_shape(self, rows: int, columns: int) -> tuple[int, int]:
        return -(-rows // (self.group_rows or rows)), -(-columns // (self.group_size or columns))


WEIGHT_FORMATS = {
    each.algo: each
    for each in (
        WeightFormat(QuantAlgo.W4A16, INT4, 128),
        WeightFormat(QuantAlgo.W8A16, INT8),
        WeightFormat(QuantAlgo.FP8, E4M3, group_rows=None, quantizes_inputs=True),
        WeightFormat(QuantAlgo.FP8_PER_CHANNEL_PER_TOKEN, E4M3, quantizes_inputs=True),
        WeightFormat(QuantAlgo.FP8_BLOCK_SCALES, E4M3, 128, 128, quantizes_inputs=True),
        WeightFormat(QuantAlgo.MXFP8, E4M3, 32, scale_dtype=E8M0_SCALES, quantizes_inputs=True),
        WeightFormat(QuantAlgo.MXFP4, E2M1, 32, scale_dtype=E8M0_SCALES, quantizes_inputs=True),
        WeightFormat(QuantAlgo.NVFP4, E2M1, nvfp4.BLOCK, scale_dtype=E4M3_SCALES, quantizes_inputs=True),
    )
}


def scale_values(scales: Tensor) -> Tensor:
    """Scales of any stored type, in float32."""
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == E8M0_SCALES else scales).float()
