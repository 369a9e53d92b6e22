"""The CPU's GEMM on quantized weights: their layout for the kernel, and its launch."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from tensorrt_llm._torch.kernels.cpu import native
from tensorrt_llm._torch.kernels.memory import HUGE_PAGE, allocate_bytes
from tensorrt_llm._torch.kernels.weight_only import WEIGHT_ONLY, is_weight_only
from tensorrt_llm.errors import UnsupportedError
from tensorrt_llm.quantization.weights.formats import BLOCK_SCALES, E4M3_SCALES, E8M0_SCALES, INT8
from tensorrt_llm.quantization.weights.packed import PackedWeight

# These mirror cpp/kernels/gemm/params.h.
_TILE_ROWS = 32
_STEP_COLUMNS = 8
_SCALE_TYPES = native.DTYPE_IDS | {E4M3_SCALES: 3, E8M0_SCALES: 4, BLOCK_SCALES: 5}
_OPTIONAL = ("zero_points", "offsets", "block_scales")
_ROUNDED_COLUMNS = 16  # The fewest activations that share a scale.
ROUNDS_INPUTS = f"read packed, with 16-bit activations rounded to int8 ({WEIGHT_ONLY}=1 turns that off)"


def _tiled(matrices: Sequence[Tensor]) -> Tensor:
    """Each [rows, n] -> [experts, tiles, n, _TILE_ROWS], with rows of zeros to fill the last tile."""
    rows, width = matrices[0].shape
    whole, rest = divmod(rows, _TILE_ROWS)
    tiles = matrices[0].new_empty(len(matrices), whole + bool(rest), width, _TILE_ROWS)
    if tiles.nbytes >= HUGE_PAGE:
        tiles = allocate_bytes(tiles.nbytes, tiles.device).view(tiles.dtype).view(tiles.shape)
    tiles[:, whole:] = 0
    for target, matrix in zip(tiles, matrices, strict=True):
        target[:whole] = matrix[: rows - rest].reshape(whole, _TILE_ROWS, width).mT
        target[whole:, :, :rest] = matrix[rows - rest :].T
    return tiles


def _as_words(codes: Tensor, word: torch.dtype) -> Tensor:
    """A view into a file may start at any byte."""
    aligned = codes.is_contiguous() and codes.storage_offset() % word.itemsize == 0
    return (codes if aligned else codes.clone(memory_format=torch.contiguous_format)).view(word)


class TiledWeights:
    """One matrix, or one for each expert, all of the same shape and layout. `bias` is [experts, rows]."""

    def __init__(self, weights: Sequence[PackedWeight], bias: Tensor | None) -> None:
        first = weights[0]
        element, group_size = first.format.element, first.format.group_size
        if not all(each.has_layout_of(first) and each.shape == first.shape for each in weights):
            raise ValueError("the experts of one GEMM must have the same shape and format")
        if group_size and group_size % _STEP_COLUMNS:
            raise UnsupportedError(f"the weights' group size is {group_size} but must be a multiple of {_STEP_COLUMNS}")
        self._rows, self._columns = first.shape
        self._spare_columns = -self._columns % _STEP_COLUMNS
        self._experts = len(weights)
        padded = self._columns + self._spare_columns
        # Beside weights of 8 bits, rounded activations would be a large part of the loss.
        is_coarse = element.bits < 8 or (element is INT8 and first.format.quantizes_inputs)
        fits = (padded | (group_size or 0)) % _ROUNDED_COLUMNS == 0
        self._rounds_inputs = is_coarse and fits and not is_weight_only()
        self.description = ROUNDS_INPUTS if self._rounds_inputs else "read packed, with activations not quantized"
        word = torch.uint8 if element.bits == 8 else torch.int32
        spare_bytes = padded * element.bits // 8 - first.codes.shape[1]
        codes = [pad(each.codes, (0, spare_bytes)) if spare_bytes else each.codes for each in weights]
        self._tensors = {
            "codes": _tiled([_as_words(each, word) for each in codes]),
            "scales": _tiled([each.scales for each in weights]),
            "factors": _tiled([each.factors[:, None] for each in weights]),
            **{x: _tiled([getattr(each, x) for each in weights]) for x in _OPTIONAL if getattr(first, x) is not None},
        }
        self._fields = {
            **dict.fromkeys(_OPTIONAL),
            **self._tensors,
            "bias": None if bias is None else _tiled(bias.float()[..., None].unbind()),
            "element": element.kernel_id,
            "scale_type": _SCALE_TYPES[first.scales.dtype],
            "experts": self._experts,
            "in_features": padded,
            "group_size": group_size or padded,
            "out_features": self._rows,
            "rounds_inputs": 0,
        }
        self._outline = first.by_row(lambda x: x.new_empty(0))

    def matrix(self) -> Tensor:
        """The first matrix, in float32."""
        rows = {name: x[0].mT.flatten(0, 1)[: self._rows].contiguous() for name, x in self._tensors.items()}
        return replace(
            self._outline,
            codes=rows["codes"].flatten().view(torch.uint8).view(self._rows, -1),
            scales=rows["scales"],
            factors=rows["factors"][:, 0],
            zero_points=rows.get("zero_points"),
            offsets=rows.get("offsets"),
            block_scales=rows.get("block_scales"),
        ).unpack()

    def rows(self, indices: Tensor, scale: float) -> Tensor:
        """indices: int64 [tokens] -> those rows times `scale`, as float32 [tokens, columns]."""
        native.check_tensor("the rows", indices, torch.long, len(indices))
        out = torch.empty(len(indices), self._columns + self._spare_columns)
        inputs = {"x": indices, "ends": None, "out": out, "dtype": native.DTYPE_IDS[out.dtype], "tokens": len(indices)}
        native.launch("packed_rows", {**self._fields, **inputs, "scale": scale})
        return out[:, : self._columns].contiguous()

    def __call__(self, x: Tensor, ends: Tensor | None = None) -> Tensor:
        """x: [..., columns]. With experts it is sorted by them, and `ends` [experts] says where each one's rows end."""
        if x.shape[-1] != self._columns or x.dtype not in native.DTYPE_IDS or not x.is_cpu:
            raise ValueError(
                f"the input is {x.dtype} {list(x.shape)} but must be floats [..., {self._columns}] on the CPU"
            )
        if (self._experts > 1) if ends is None else (ends.shape != (self._experts,) or ends.dtype != torch.long):
            raise ValueError(f"the experts' ends must be int64 [{self._experts}]")
        out = x.new_empty((*x.shape[:-1], self._rows))
        inputs = {
            "x": pad(x, (0, self._spare_columns)).contiguous() if self._spare_columns else x.contiguous(),
            "ends": ends if ends is None else ends.contiguous(),
            "out": out,
            "dtype": native.DTYPE_IDS[x.dtype],
            "tokens": x.numel() // self._columns,
            "rounds_inputs": int(self._rounds_inputs and x.dtype != torch.float32),
        }
        native.launch("packed_linear", self._fields | inputs)
        return out
