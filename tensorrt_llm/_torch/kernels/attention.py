"""The paged attention op: appends new keys and values to a layer's pages, then attends over them."""

import itertools
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from tensorrt_llm._torch.kernels.cpu import indexer, native
from tensorrt_llm._torch.kernels.cuda import runtime
from tensorrt_llm.errors import UnsupportedError
from tensorrt_llm.quantization.formats import CacheFormat
from tensorrt_llm.quantization.spec import LayerSpec, SideSpec

FOREIGN_RING_ROWS = 4  # In each ring page beside another engine's pool.


class BatchTables(NamedTuple):
    """Where each sequence of a step lives, in int32.

    sequences: [batch, 5], the fields of `Sequence` in cpp/kernels/nvfp4_kv/params.h.
    blocks: [batch, pages], its pages in order. rings: [batch, ring pages].
    The CPU kernels refuse tables that lead outside the pool. A GPU cannot without a wait, and trusts them.
    """

    sequences: Tensor
    blocks: Tensor
    rings: Tensor


class AttentionOptions(NamedTuple):
    softmax_scale: float
    window: int | None = None
    soft_cap: float | None = None
    sinks: Tensor | None = None  # [heads] in float32.
    causal: bool = True
    kv_scales: Tensor | None = None  # [1, key scale, value scale], in place of the spec's.
    decode_only: bool = False  # A promise that no sequence has several new tokens, which spares a GPU one launch.
    chunk: int | None = None  # A query sees only its own chunk of so many positions.
    # Layers that share keys and values all pass the same k and v. The first writes, and the last updates the ring.
    writes_pages: bool = True
    updates_ring: bool = True
    indexer_inputs: Tensor | None = None  # If the layer has an indexer, the x of `choose_tokens`.


class LayerCache:
    """One layer's spec and its part of each page: uint8 [pages, page_bytes].

    The op takes it by `handle`. A compiler may copy a tensor that an op mutates, so the pool stays out of graphs.
    Beside a pool that another engine allots, rings have `ring_pages` of their own: uint8 [pages, four rows' bytes].
    """

    def __init__(self, spec: LayerSpec, pages: Tensor, ring_pages: Tensor | None = None) -> None:
        if pages.dtype != torch.uint8 or pages.shape[1:] != (spec.page_bytes,) or pages.stride(1) != 1:
            raise ValueError(f"pages must be uint8 rows of {spec.page_bytes} bytes, not {list(pages.shape)}")
        if ring_pages is not None and not (
            ring_pages.shape[1:] == (FOREIGN_RING_ROWS * spec.ring_row_bytes,)
            and (ring_pages.dtype, ring_pages.device) == (pages.dtype, pages.device)
            and ring_pages.is_contiguous()
        ):
            raise ValueError(
                f"ring pages must be uint8 rows of {FOREIGN_RING_ROWS * spec.ring_row_bytes} bytes, beside pages"
            )
        if spec.recipe.changes_basis and (spec.key.transform is None or spec.value.transform is None):
            raise ValueError(f"the {spec.recipe.name} recipe needs a transform for keys and one for values")
        bases = [side.transform.basis for side in (spec.key, spec.value) if side.transform]
        if any(basis.device != pages.device for basis in bases):
            raise ValueError(f"the pages are on {pages.device}, so the transforms must be there too")
        self.spec = spec
        self.pages, self.ring_pages = pages, ring_pages
        self.index_pages = pages[:, spec.attention_bytes :]
        self.handle = next(_handles)
        self.fields = {
            "pages": pages,
            "num_pages": len(pages),
            "page_stride": pages.stride(0),
            "tokens_per_block": spec.tokens_per_block,
            "ring_pages": ring_pages,
            "num_ring_pages": len(pages if ring_pages is None else ring_pages),
            "ring_first": spec.exact_first,
            "ring_recent": spec.exact_recent,
            "spare_ring_rows": spec.max_drafts,
            "kv_heads": spec.kv_heads,
            "format": spec.format.kernel_id,
            "latent": spec.latent,
            "search_scales": spec.recipe.searches_scales,
            "segment_means": spec.segment_means,
            "num_segments": 0 if spec.segment_means is None else spec.segment_means.shape[1],
            "query_map": spec.key.transform.query_map if spec.key.transform else None,
            **_side_fields("key", spec.key),
            **_side_fields("value", spec.value),
        }
        _layers[self.handle] = self


_handles = itertools.count()
_layers: WeakValueDictionary[int, LayerCache] = WeakValueDictionary()


def _side_fields(name: str, side: SideSpec) -> dict[str, Tensor | float | None]:
    mean = basis = reader = feedback = None
    if transform := side.transform:
        mean, basis, feedback = transform.mean, transform.basis, transform.feedback
        reader = transform.inverse.mT.contiguous() if name == "key" else transform.inverse
    tensors = {"mean": mean, "basis": basis, "reader": reader, "feedback": feedback}
    numbers = {"dim": side.dim, "padded_dim": side.padded_dim, "scale": side.scale}
    return {f"{name}_{key}": x for key, x in (numbers | tensors).items()}


def paged_attention(
    q: Tensor, k: Tensor, v: Tensor, layer: LayerCache, tables: BatchTables, options: AttentionOptions, splits: int = 0
) -> Tensor:
    """q: [tokens, heads * query_dim]; k, v: [tokens, kv_heads * their dim] -> [tokens, heads * value dim].

    `splits` forces the number of pieces that decode cuts a context into.
    """
    out: Tensor = _ATTENTION(q, k, v, *tables, layer.handle, splits, *options)
    return out


def append(k: Tensor, v: Tensor, layer: LayerCache, tables: BatchTables) -> None:
    """Fills the cache as `paged_attention` would, without attending."""
    _launch(None, k, v, None, layer, tables, AttentionOptions(1.0), 0)


def check_gpu_format(cache_format: CacheFormat) -> None:
    if cache_format.element == torch.float32:
        raise UnsupportedError(
            "the CUDA kernels read no float32 cache, since tensor cores have no such type; "
            "choose a 16-bit or quantized KvCacheConfig(dtype=...), or attn_backend='VANILLA'"
        )


def _rows(name: str, x: Tensor, like: Tensor, width: int, device: torch.device) -> Tensor:
    if x.shape != (len(like), width) or x.dtype != like.dtype or x.device != device:
        raise ValueError(
            f"{name} is {x.dtype} {list(x.shape)} on {x.device} "
            f"but must be {like.dtype} [{len(like)}, {width}] on {device}"
        )
    return x if x.stride(1) == 1 else x.contiguous()


def _launch(
    q: Tensor | None,
    k: Tensor,
    v: Tensor,
    out: Tensor | None,
    layer: LayerCache,
    tables: BatchTables,
    options: AttentionOptions,
    splits: int,
) -> None:
    """The one place that checks the tensors, since the kernels take them by address."""
    spec, device = layer.spec, layer.pages.device
    heads = spec.kv_heads if q is None else q.shape[-1] // spec.query_dim
    if k.dtype not in native.DTYPE_IDS:
        raise ValueError(f"the kernels need float32, bfloat16 or float16 inputs, not {k.dtype}")
    if heads == 0 or heads % spec.kv_heads:
        raise ValueError(f"{heads} query heads cannot share {spec.kv_heads} KV heads evenly")
    q = q if q is None else _rows("q", q, k, heads * spec.query_dim, device)
    k = _rows("k", k, k, spec.kv_heads * spec.key.dim, device)
    v = _rows("v", v, k, spec.kv_heads * spec.value.dim, device)
    batch = tables.sequences.shape[0]
    if tables.sequences.shape != (batch, 5) or not all(
        x.dtype == torch.int32 and x.ndim == 2 and x.shape[0] == batch and x.device == device and x.is_contiguous()
        for x in tables
    ):
        raise ValueError(f"the batch tables must be contiguous int32 on {device}, with a row for each sequence")
    if spec.recipe.has_ring and not tables.rings.shape[1]:
        raise ValueError(f"the {spec.recipe.name} recipe needs {spec.ring_pages} ring pages for each sequence")
    sinks = options.sinks
    if sinks is not None and (sinks.shape != (heads,) or sinks.device != device):
        raise ValueError(f"sinks are {list(sinks.shape)} on {sinks.device} but must be [{heads}] on {device}")

    fields = {
        **layer.fields,
        "q": q,
        "k": k,
        "v": v,
        "out": out,
        "dtype": native.DTYPE_IDS[k.dtype],
        "tokens": k.shape[0],
        "heads": heads,
        "q_stride": 0 if q is None else q.stride(0),
        "k_stride": k.stride(0),
        "v_stride": v.stride(0),
        "sequences": tables.sequences,
        "num_sequences": batch,
        "block_table": tables.blocks,
        "block_table_width": tables.blocks.shape[1],
        "ring_table": tables.rings if spec.recipe.has_ring else None,
        "ring_table_width": tables.rings.shape[1],
        "softmax_scale": options.softmax_scale,
        "soft_cap": options.soft_cap,
        "sinks": None if sinks is None else sinks.float().contiguous(),
        "window": options.window,
        "causal": options.causal,
        "splits": splits,
        "chunk": options.chunk,
        "writes_pages": options.writes_pages,
        "updates_ring": options.updates_ring,
        "chosen": None,
        "chosen_width": 0,
    }
    gpu, scales = runtime.gpu_index(device), options.kv_scales
    if scales is not None and scales.shape != (3,):
        raise ValueError(f"the KV scales are {list(scales.shape)} but must be [3]: 1, the keys' and the values'")
    is_gathered = q is not None and (spec.latent or spec.index is not None)
    if is_gathered:
        _check_gathered(spec, options, len(k))
    if scales is not None and gpu is not None and scales.device == device:
        fields["layer_scales"] = scales.float().contiguous()
    elif scales is not None:
        _, fields["key_scale"], fields["value_scale"] = scales.tolist()
    if gpu is None:
        if options.indexer_inputs is not None:
            chosen = indexer.choose_tokens(
                options.indexer_inputs, spec, layer.index_pages, tables.sequences, tables.blocks
            )
            fields |= {"chosen": chosen, "chosen_width": chosen.shape[1]}
        return native.launch("attention", fields)
    from tensorrt_llm._torch.kernels.cuda.attention import launch  # It needs the [cuda] extra.

    check_gpu_format(spec.format)
    if is_gathered and len(k):
        return _launch_gathered(gpu, fields, layer, tables, options)
    launch(gpu, fields, options.decode_only)
    return None


def _check_gathered(spec: LayerSpec, options: AttentionOptions, tokens: int) -> None:
    others = options.soft_cap, options.sinks, options.kv_scales, options.chunk
    if not options.causal or any(each is not None for each in others):
        raise UnsupportedError("latent and sparse attention are causal, and take no soft cap, sinks, chunks or scales")
    shape = None if options.indexer_inputs is None else tuple(options.indexer_inputs.shape)
    if shape != (expected := spec.index and (tokens, spec.index.input_width)):
        raise ValueError(f"the indexer's inputs are {shape} but must be {expected}")


def _launch_gathered(
    gpu: int, fields: dict[str, Any], layer: LayerCache, tables: BatchTables, options: AttentionOptions
) -> None:
    """Triton attends between two appends: one for the pages, and one for the ring, whose old rows it needs."""
    runtime.require_triton()
    from tensorrt_llm._torch.kernels.cuda import attention, gathered_attention, indexer

    appending = fields | {"q": None, "out": None}
    staged = attention.launch(gpu, appending | {"updates_ring": False}, options.decode_only)
    if options.indexer_inputs is not None:
        chosen = indexer.choose_tokens(
            options.indexer_inputs, layer.spec, layer.index_pages, tables.sequences, tables.blocks
        )
        fields = fields | {"chosen": chosen, "chosen_width": chosen.shape[1]}
    gathered_attention.attend(fields, layer.spec, staged)
    if staged is not None and options.updates_ring:
        attention.launch(gpu, appending | {"writes_pages": False}, options.decode_only)


def _new_output(
    q: Tensor, k: Tensor, v: Tensor, sequences: Tensor, blocks: Tensor, rings: Tensor, handle: int, *_: object
) -> Tensor:
    spec = _layers[handle].spec
    return q.new_empty(q.shape[0], q.shape[1] // spec.query_dim * spec.value.dim)


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sequences: Tensor,
    blocks: Tensor,
    rings: Tensor,
    handle: int,
    splits: int,
    *options: Any,
) -> Tensor:
    out = _new_output(q, k, v, sequences, blocks, rings, handle)
    _launch(q, k, v, out, _layers[handle], BatchTables(sequences, blocks, rings), AttentionOptions(*options), splits)
    return out


torch.library.define(
    "trtllm::paged_attention",
    "(Tensor q, Tensor k, Tensor v, Tensor sequences, Tensor blocks, Tensor rings, int handle, int splits, "
    "float scale, int? window, float? cap, Tensor? sinks, bool causal, Tensor? kv_scales, bool decode_only, "
    "int? chunk, bool writes_pages, bool updates_ring, Tensor? index) -> Tensor",
)
torch.library.impl("trtllm::paged_attention", ("cpu", "cuda"), _attention)
torch.library.register_fake("trtllm::paged_attention", _new_output)
_ATTENTION = torch.ops.trtllm.paged_attention.default
