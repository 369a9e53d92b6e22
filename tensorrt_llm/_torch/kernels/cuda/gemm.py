"""The GPU's GEMM on packed weights, and that of all experts on any weights, in Triton."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import linear

from tensorrt_llm._torch.kernels.cuda import first_use, runtime, tiles
from tensorrt_llm._torch.kernels.cuda.weight_tiles import (
    BOTH_HALVES,
    TILE_COLUMNS,
    TILE_ROWS,
    WeightTiles,
    lay_out,
    read_tile,
)
from tensorrt_llm.quantization.weights.packed import PackedWeight

_CHECKED_ROWS = 8
_SMALLEST_ROW = 1e-3  # Below it, float16 has no digits left for the products.
_MOST_SPLITS, _FEWEST_STEPS = 8, 4  # The latter in each split.
_MOST_UNPACKED = 2**28  # Weights at a time, which bounds the temporary.
_NO_LAYOUT = dict.fromkeys(("element", "bits", "zero", "run", "group", "piece", "scale_type"))


class TritonGemm:
    """`weights` are one matrix, or one for each expert. `bias` is [experts, rows]."""

    def __init__(self, weights: Tensor | Sequence[PackedWeight], bias: Tensor | None, gpu: int) -> None:
        self._experts, (self._rows, self._columns) = len(weights), weights[0].shape
        self._bias = None if bias is None else bias.contiguous()
        self._steps, self._sms = math.ceil(self._columns / TILE_COLUMNS), runtime.multiprocessors(gpu)
        # Left to itself, Blackwell's assembler spills to save a few registers.
        self._registers = 255 if runtime.capability(gpu) >= (10, 0) else None
        self._floats: Tensor | None = None
        self._tiles: WeightTiles | None = None
        self._layout: dict[str, Any] = _NO_LAYOUT
        if isinstance(weights, Tensor):
            self._floats, self.description = weights, "not quantized"
        else:
            self._tiles, self._layout = lay_out(weights, runtime.capability(gpu))
            self.description = "read packed, with activations not quantized"
        device = (weights if isinstance(weights, Tensor) else weights[0].codes).device
        most_programs = self._sms * max(each.waves for each in tiles.GEMM_TILES)
        self._arrivals = torch.zeros(most_programs, dtype=torch.int32, device=device)

        # For the check at first use, some rows of the first and the last matrix, by the reference.
        self._sampled = torch.linspace(0, self._rows - 1, _CHECKED_ROWS, device="cpu").long()
        self._sample = [_on_the_host(weights[expert], self._sampled.tolist()) for expert in (0, -1)]
        parts = [weights] if isinstance(weights, Tensor) else self._tiles or ()
        self._variant = (self._experts, self._rows, self._columns, *self._layout.values(), bias is None)
        self._variant += tuple(x if x is None else x.dtype for x in parts)

    def matrix(self) -> Tensor:
        return self._unpack(None, 1.0, torch.float32) if self._floats is None else self._floats[0]

    def rows(self, indices: Tensor, scale: float) -> Tensor:
        return self._unpack(indices.contiguous(), scale, torch.float32)

    def __call__(self, x: Tensor, ends: Tensor | None = None) -> Tensor:
        if x.shape[-1] != self._columns or x.device != self._arrivals.device:
            raise ValueError(
                f"the input is {list(x.shape)} on {x.device} but must be [..., {self._columns}] on the weights' GPU"
            )
        if (self._experts > 1) if ends is None else (ends.shape != (self._experts,) or ends.dtype != torch.long):
            raise ValueError(f"the experts' ends must be int64 [{self._experts}]")
        shape, x = (*x.shape[:-1], self._rows), x.reshape(-1, self._columns)
        if not len(x):
            return x.new_empty(shape)
        x = x if x.stride(1) == 1 else x.contiguous()
        if ends is None and len(x) >= tiles.UNPACKING_TOKENS and self._rows * self._columns <= _MOST_UNPACKED:
            bias = None if self._bias is None else self._bias[0].to(x.dtype)
            return linear(x, self._unpack(None, 1.0, x.dtype), bias).view(shape)
        tile = tiles.gemm_tile(len(x) / self._experts)
        if x.dtype == torch.float32:  # Its tiles are twice as large.
            tile = tiles.GEMM_TILES[0]._replace(warps=8, stages=2)
        elif self._floats is not None:  # And these four times.
            tile = tile._replace(rows=TILE_ROWS, stages=min(tile.stages, 3))
        splits = self._splits(len(x), tile)
        variant = self._variant, x.dtype, x.device, ends is None, tile, splits
        first_use.check("gemm", variant, partial(self._trial, x, ends is not None, tile, splits))
        return self._multiply(x, None if ends is None else ends.contiguous(), tile, splits).view(shape)

    def _grid(self, tokens: int, tile: tiles.GemmTile) -> tuple[int, int]:
        """Each expert's tokens are padded to whole tiles."""
        token_tiles = (tokens + min(self._experts, tokens) * (tile.tokens - 1)) // tile.tokens
        return token_tiles, math.ceil(self._rows / tile.rows)

    def _splits(self, tokens: int, tile: tiles.GemmTile) -> int:
        room = min(self._sms * tile.waves, len(self._arrivals)) // math.prod(self._grid(tokens, tile))
        most = min(room, _MOST_SPLITS, self._steps // _FEWEST_STEPS)
        return max(splits for splits in range(1, max(most, 1) + 1) if self._steps % splits == 0)

    def _multiply(self, x: Tensor, ends: Tensor | None, tile: tiles.GemmTile, splits: int) -> Tensor:
        out = x.new_empty(len(x), self._rows)
        partials = x.new_empty(splits, len(x), self._rows, dtype=torch.float32) if splits > 1 else None
        gemm_kernel[(*self._grid(len(x), tile), splits)](
            *(x, self._tiles, self._floats, self._bias, ends, out, partials, self._arrivals, len(x), x.stride(0)),
            *((0, 0, 0) if self._floats is None else self._floats.stride()),
            both=BOTH_HALVES,
            experts=self._experts,
            expert_block=triton.next_power_of_2(self._experts),
            rows=self._rows,
            columns=self._columns,
            **self._layout,
            tile_tokens=tile.tokens,
            tile_rows=tile.rows,
            splits=splits,
            num_warps=tile.warps,
            num_stages=tile.stages,
            maxnreg=self._registers,
        )
        return out

    def _trial(self, like: Tensor, grouped: bool, tile: tiles.GemmTile, splits: int) -> tuple[Tensor, Tensor]:
        """The first expert gets half of the tokens, and the last the others."""
        x, middle = first_use.random_like(like), len(like) // 2
        ends = torch.tensor([middle] * (self._experts - 1) + [len(x)], device=x.device) if grouped else None
        out = self._multiply(x, ends, tile, splits)[:, self._sampled].cpu()
        halves = zip((0, -1), x.cpu().float().tensor_split([middle]), strict=True)
        biases = torch.zeros(1, self._rows, device="cpu") if self._bias is None else self._bias.cpu().float()
        expected, sizes = [], []  # Each row counts alike, so that one product that cancels cannot fail the check.
        for expert, y in halves:
            rows, bias = self._sampled_rows(expert), biases[expert, self._sampled]
            expected.append(linear(y, rows, bias))
            sizes.append((rows.norm(dim=1) + bias.abs() + _SMALLEST_ROW).expand(len(y), -1))
        return out / torch.cat(sizes), torch.cat(expected) / torch.cat(sizes)

    def _sampled_rows(self, expert: int) -> Tensor:
        sample = self._sample[expert]
        return sample.float() if isinstance(sample, Tensor) else sample.unpack()

    def _unpack(self, indices: Tensor | None, scale: float, dtype: torch.dtype) -> Tensor:
        device = self._arrivals.device

        def run(indices: Tensor | None, scale: float) -> Tensor:
            out = torch.empty(
                self._rows if indices is None else len(indices), self._columns, dtype=dtype, device=device
            )
            unpack_kernel[triton.cdiv(len(out), TILE_ROWS), self._steps](
                *(self._tiles, indices, out, len(out), scale, BOTH_HALVES),
                columns=self._columns,
                maxnreg=255,  # Left to itself, the assembler spills to save a few registers.
                **self._layout,
            )
            return out

        def trial() -> tuple[Tensor, Tensor]:
            out = run(None, 1.0)[self._sampled] if indices is None else run(self._sampled.to(device), 1.0)
            return out.cpu(), self._sampled_rows(0)

        first_use.check("unpack", (self._variant, dtype, device, indices is None), trial)
        return run(indices, scale)


def _on_the_host(weight: Tensor | PackedWeight, rows: list[int]) -> Tensor | PackedWeight:
    def some(x: Tensor) -> Tensor:
        return torch.stack([x[row] for row in rows]).cpu()

    return some(weight) if isinstance(weight, Tensor) else weight.by_row(some)


@triton.jit(do_not_specialize=["tokens"])
def gemm_kernel(
    x: tl.tensor,
    packed: WeightTiles,
    floats: tl.tensor,
    bias: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    tokens: tl.tensor,
    x_stride: tl.tensor,
    expert_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    both: tl.tensor,
    experts: tl.constexpr,
    expert_block: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
    element: tl.constexpr,
    bits: tl.constexpr,
    zero: tl.constexpr,
    run: tl.constexpr,
    group: tl.constexpr,
    piece: tl.constexpr,
    scale_type: tl.constexpr,
    tile_tokens: tl.constexpr,
    tile_rows: tl.constexpr,
    splits: tl.constexpr,
) -> None:
    """Weights are the tensor cores' first operand, which may come from registers, and of which a tile has most rows."""
    expert, first, end = 0, tl.program_id(0) * tile_tokens, tokens
    if ends is not None:
        expert, first, end = _find_expert(ends, tl.program_id(0), experts, expert_block, tile_tokens)
    if first >= end:
        return
    token, row = first + tl.arange(0, tile_tokens), tl.program_id(1) * tile_rows + tl.arange(0, tile_rows)
    is_token, is_row, token = token < end, row < rows, token.to(tl.int64)
    padded_rows: tl.constexpr = (rows + 63) // 64 * 64
    stored_row = (expert * padded_rows + row % padded_rows).to(tl.int64)
    norms = 1.0
    if packed is not None:  # noqa: SIM102 - both are known when it compiles, but `and` would read the second.
        if packed.norms is not None:
            norms = tl.load(packed.norms + stored_row)

    steps: tl.constexpr = (columns + 127) // 128
    dtype: tl.constexpr = x.dtype.element_ty
    total = tl.zeros((tile_rows, tile_tokens), tl.float32)
    for index in range(steps // splits):
        step = tl.program_id(2) * (steps // splits) + index
        column = step * 128 + tl.arange(0, 128)
        is_column = (column < columns) | (columns % 128 == 0)
        inputs = tl.load(x + token[None, :] * x_stride + column[:, None], is_token[None, :] & is_column[:, None], 0.0)
        if packed is None:
            at = expert.to(tl.int64) * expert_stride + row[:, None] * row_stride + column[None, :] * column_stride
            weights = tl.load(floats + at, is_row[:, None] & is_column[None, :], 0.0).to(dtype)
        else:
            weights = read_tile(
                packed, stored_row, step, norms, both, steps, element, bits, zero, run, group, piece, scale_type, dtype
            )
        total = tl.dot(weights, inputs, total, input_precision="tf32x3")

    place, inside = token[None, :] * rows + row[:, None], is_token[None, :] & is_row[:, None]
    if splits > 1:  # The last to arrive adds all parts up, always in the same order.
        tl.store(partials + tl.program_id(2) * tokens * rows + place, total, inside)
        tl.debug_barrier()
        counter = arrivals + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
        if tl.atomic_add(counter, 1, sem="acq_rel") < splits - 1:
            return
        tl.store(counter, 0)
        total = tl.zeros_like(total)
        for split in tl.static_range(splits):
            total += tl.load(partials + split * tokens * rows + place, inside, 0.0, cache_modifier=".cg")
    if packed is not None:
        total *= tl.load(packed.factors + stored_row)[:, None]
    if bias is not None:
        total += tl.load(bias + expert * rows + row, is_row, 0.0).to(tl.float32)[:, None]
    tl.store(out + place, total.to(dtype), inside)


@triton.jit
def _find_expert(
    ends: tl.tensor, tile: tl.tensor, experts: tl.constexpr, block: tl.constexpr, tile_tokens: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's expert, its first token, and the end of that expert's tokens. All are 0 for a spare tile."""
    expert = tl.arange(0, block)
    end = tl.load(ends + expert, expert < experts, 0).to(tl.int32)
    begin = tl.load(ends + expert - 1, (expert > 0) & (expert < experts), 0).to(tl.int32)
    counts = (end - begin + tile_tokens - 1) // tile_tokens
    within = tile - (tl.cumsum(counts, 0) - counts)
    is_it = ((within >= 0) & (within < counts)).to(tl.int32)
    return tl.sum(is_it * expert), tl.sum(is_it * (begin + within * tile_tokens)), tl.sum(is_it * end)


@triton.jit(do_not_specialize=["count"])
def unpack_kernel(
    packed: WeightTiles,
    indices: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    both: tl.tensor,
    columns: tl.constexpr,
    element: tl.constexpr,
    bits: tl.constexpr,
    zero: tl.constexpr,
    run: tl.constexpr,
    group: tl.constexpr,
    piece: tl.constexpr,
    scale_type: tl.constexpr,
) -> None:
    place, step = tl.program_id(0).to(tl.int64) * 64 + tl.arange(0, 64), tl.program_id(1)
    row = place
    if indices is not None:
        row = tl.load(indices + place, place < count, 0).to(tl.int64)
    norms = 1.0
    if packed.norms is not None:
        norms = tl.load(packed.norms + row)
    steps: tl.constexpr = (columns + 127) // 128
    x = read_tile(packed, row, step, norms, both, steps, element, bits, zero, run, group, piece, scale_type, tl.float32)
    x *= (tl.load(packed.factors + row) * scale)[:, None]
    column = step * 128 + tl.arange(0, 128)[None, :]
    tl.store(out + place[:, None] * columns + column, x, (place < count)[:, None] & (column < columns))
