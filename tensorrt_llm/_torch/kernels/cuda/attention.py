"""Turns one attention call into launches. They depend on the tensors' shapes alone, never on their contents."""

import ctypes
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tensorrt_llm._torch.kernels.cuda import compiler, driver, runtime
from tensorrt_llm.errors import GpuError

_SIDE = ("dim", "padded_dim", "scale", "mean", "basis", "reader", "feedback")
# `Params` in cpp/kernels/nvfp4_kv/cuda/call.h. Every field has 8 bytes.
_FIELDS = (
    *("q", "k", "v", "out", "dtype", "tokens", "q_stride", "k_stride", "v_stride", "heads", "kv_heads"),
    *("pages", "num_pages", "page_stride", "tokens_per_block", "ring_pages", "num_ring_pages", "format"),
    *(f"{side}_{name}" for side in ("key", "value") for name in _SIDE),
    *("search_scales", "segment_means", "num_segments", "query_map"),
    *("sequences", "block_table", "ring_table", "num_sequences", "block_table_width", "ring_table_width"),
    *("ring_first", "ring_recent", "spare_ring_rows"),
    *("softmax_scale", "soft_cap", "sinks", "window", "causal", "splits", "chunk"),
    *("writes_pages", "updates_ring", "latent", "chosen", "chosen_width"),
    *("layer_scales", "staged", "displaced", "queries", "query_scales", "pieces", "pieces_of", "row_tiles"),
    *("partial_softmax", "partial_sums", "piece_budget", "max_pieces", "max_row_tiles"),
)
_FLOATS = {"key_scale", "value_scale", "softmax_scale", "soft_cap"}


class _Params(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_double if name in _FLOATS else ctypes.c_int64) for name in _FIELDS)


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def launch(index: int, fields: Mapping[str, Any], decode_only: bool) -> Tensor | None:
    """Enqueues the call on torch's current stream. `fields` are those of the CPU kernels, and `layer_scales`.

    Returns the new tokens as rows of the ring, if there is one.
    """
    tokens, sequences, heads, kv_heads = (fields[name] for name in ("tokens", "num_sequences", "heads", "kv_heads"))
    if tokens == 0:
        return None
    key_dim, value_dim = fields["key_padded_dim"], fields["value_padded_dim"]
    dim = min(size for size in compiler.HEAD_DIMS if size >= max(key_dim, value_dim))
    gpu = driver.gpu(index)
    params_bytes, kernels = gpu.module(fields["format"], dim)
    if params_bytes != ctypes.sizeof(_Params):
        raise GpuError("the CUDA sources and the Python package are of different versions; install the package again")

    values: dict[str, Any] = dict.fromkeys(_FIELDS) | dict(fields)

    def scratch(name: str, dtype: torch.dtype, *shape: int) -> None:
        """torch reuses it only for later work on this stream."""
        values[name] = fields["pages"].new_empty(shape, dtype=dtype)

    if has_ring := fields["ring_table"] is not None:
        scratch("staged", torch.float16, tokens, kv_heads, key_dim + value_dim)
        scratch("displaced", torch.float16, 0 if decode_only else tokens, kv_heads, key_dim + value_dim)
    blocks = {"append": 1 + kv_heads * 2 * _ceil_div(tokens, kernels["append"].rows)}

    if fields["q"] is not None:
        group = heads // kv_heads
        warps = kv_heads * _ceil_div(group, kernels["decode"].rows)  # For each piece.
        # Each sequence rounds its number of pieces up. If that can fit too, all pieces run in a single wave.
        wave = kernels["decode"].resident_blocks // warps
        budget = values["piece_budget"] = max(wave - sequences, wave // 2, 1)
        pieces = values["max_pieces"] = has_ring * sequences + (fields["splits"] * sequences or budget + sequences)
        row_tiles = values["max_row_tiles"] = (
            0 if decode_only else tokens * group // kernels["prefill"].rows + min(sequences, _ceil_div(tokens, 2))
        )
        scratch("queries", torch.int16, tokens, heads, dim)
        scratch("query_scales", torch.float32, tokens, heads, 2)
        scratch("pieces", torch.int32, pieces, 4)
        scratch("pieces_of", torch.int32, sequences, 2)
        scratch("row_tiles", torch.int32, row_tiles, 2)
        scratch("partial_softmax", torch.float32, pieces, heads, 2)
        scratch("partial_sums", torch.float32, pieces, heads, dim)
        blocks["append"] += kv_heads * _ceil_div(tokens * group, kernels["append"].rows)
        blocks["decode_capped" if fields["soft_cap"] else "decode"] = pieces * warps
        blocks["combine"] = kv_heads * _ceil_div(sequences * group, kernels["combine"].rows)
        blocks["prefill"] = kv_heads * row_tiles

    params = _Params(*(x.data_ptr() if isinstance(x := values[name], Tensor) else x or 0 for name in _FIELDS))
    stream = runtime.current_stream(index)
    with gpu.current():
        for name, count in blocks.items():
            if count:
                kernels[name].launch(count, params, stream)
    return values["staged"] if has_ring else None
