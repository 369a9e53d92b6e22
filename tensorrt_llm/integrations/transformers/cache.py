"""A transformers `Cache` on our pages and kernels."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy, deepcopy
from functools import partial
from os import PathLike
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, CacheLayerMixin, DynamicCache, LinearAttentionLayer

from tensorrt_llm._torch.kernels.attention import AttentionOptions, BatchTables, paged_attention
from tensorrt_llm._torch.kv_cache.growing import GrowingPool
from tensorrt_llm._torch.models.text_model import text_model
from tensorrt_llm.config.kv_cache import KvCacheConfig
from tensorrt_llm.errors import UnsupportedError
from tensorrt_llm.integrations.transformers.layers import layers_of
from tensorrt_llm.integrations.transformers.routing import AttendingCache, BatchAttend, route


class Nvfp4Cache(Cache, AttendingCache):
    """Pass it to `generate` as `past_key_values`. The keywords are those of `KvCacheConfig`.

    A hybrid's recurrent layers keep their states in transformers' own cache layers, beside ours.
    """

    def __init__(
        self,
        model: Any,
        *,
        dtype: str = "nvfp4",
        recipe: str | None = None,
        calibration_file: str | PathLike[str] | None = None,
    ) -> None:
        config = KvCacheConfig.model_validate({"dtype": dtype, "recipe": recipe, "calibration_file": calibration_file})
        self._shapes, self._cache_layers, self._specs = layers_of(model, config)
        self._body, self._device = text_model(model), model.device
        route(model, self._body)
        super().__init__(layers=[])
        self.reset()

    @property
    def nbytes(self) -> int:
        """All memory that it holds for keys and values. The model's caches share a calibration, which is left out."""
        return self._pool.memory.nbytes

    @property
    def batch_size(self) -> int:
        return len(self._ids) or -1

    def reset(self) -> None:
        self._pool = GrowingPool(self._specs, self._device)
        self._ids: list[int] = []  # Each row's sequence in the pool. Padding is never stored.
        self._extent = _Extent()
        self.layers = [_layer_for(each, self._extent) for each in DynamicCache(config=self._body.config).layers]
        self._has_failed = False

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._extent.real.shape[1]

    @property
    def _recurrent_layers(self) -> list[LinearAttentionLayer]:
        return [each for each in self.layers if isinstance(each, LinearAttentionLayer)]

    def crop(self, tokens_to_remove: int) -> None:
        """Takes back the last `-tokens_to_remove` positions."""
        if tokens_to_remove > 0:
            raise ValueError(f"crop({tokens_to_remove}) needs a negative number: crop(-n) takes back n tokens")
        real = self._extent.real[:, : max(0, self.get_seq_length() + int(tokens_to_remove))]
        lengths = dict(zip(self._ids, real.sum(1).tolist(), strict=True))
        if not all(self._pool.can_truncate(*each) for each in lengths.items()):
            raise ValueError(
                f"crop({tokens_to_remove}) needs tokens that a sliding window has dropped; "
                "take back at most the last call's tokens, or start a new cache"
            )
        for layer in self._recurrent_layers:
            LinearAttentionLayer.crop(layer, tokens_to_remove)
        for each in lengths.items():
            self._pool.truncate(*each)
        self._extent.real = real

    def batch_select_indices(self, indices: Tensor | Sequence[int]) -> None:
        """Rows that are chosen twice share their pages."""
        if not self.get_seq_length():
            return
        rows = torch.arange(len(self._ids))[torch.as_tensor(indices).cpu()]
        for layer in self._recurrent_layers:
            LinearAttentionLayer.reorder_cache(layer, cast(torch.LongTensor, rows))
        parents, unused = [self._ids[row] for row in rows.tolist()], max(self._ids) + 1
        for each in set(self._ids) - set(parents):
            self._pool.release(each)
        self._ids, self._extent.real = [], self._extent.real[rows]
        for child, parent in enumerate(parents, unused):
            if parent in self._ids:
                self._pool.branch(parent, child)
            self._ids.append(child if parent in self._ids else parent)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self._ids)).repeat_interleave(repeats))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = copy(self)
        twin._pool, twin._ids, twin._extent, twin.layers = deepcopy((self._pool, self._ids, self._extent, self.layers))
        return twin

    def _real_tokens(self, rows: int, tokens: int, mask: object) -> Tensor:
        """bool [rows, the positions so far and the new ones], on the CPU."""
        before = self._extent.real if self.get_seq_length() else torch.zeros(rows, 0, dtype=torch.bool)
        if len(before) != rows:
            raise ValueError(
                f"the cache holds {len(before)} sequences but the input has {rows}; "
                "start a new cache, or for beams call batch_repeat_interleave first"
            )
        if mask is None:
            return torch.cat([before, before.new_ones(rows, tokens)], 1)
        if not isinstance(mask, Tensor) or mask.shape != (rows, before.shape[1] + tokens):
            raise ValueError(
                f"attention_mask must be a padding mask of shape {[rows, before.shape[1] + tokens]}, "
                "over the cached tokens and the new ones"
            )
        real = mask.cpu().bool().clone()
        if not torch.equal(real[:, : before.shape[1]], before):
            raise ValueError("attention_mask has changed for tokens that are cached; keep that part of it, or crop")
        return real

    @contextmanager
    def _step(self, body: nn.Module, rows: int, tokens: int, mask: object) -> Iterator[BatchAttend]:
        if body is not self._body:
            raise ValueError(_OTHER_MODEL)
        if self._has_failed:
            raise ValueError("a call on this cache failed, and its recurrent states cannot be taken back; reset() it")
        real, pool = self._real_tokens(rows, tokens, mask), self._pool
        if not self.get_seq_length():
            for each in self._ids:
                pool.release(each)
            self._ids = list(range(rows))
        fresh = real[:, real.shape[1] - tokens :]
        past, new = list(map(pool.length, self._ids)), fresh.sum(1).tolist()
        pool.begin_step(dict(zip(self._ids, new, strict=True)))
        try:
            tables = [pool.tables(self._ids, past, new, group) for group in range(len(pool.geometry.groups))]
            chosen = None if fresh.all() else fresh.flatten().nonzero()[:, 0].to(self._device)
            self._extent.in_step = True
            yield partial(self._attend, tables, chosen, max(new) <= 1)
        except BaseException:
            for sequence, length in zip(self._ids, past, strict=True):
                pool.truncate(sequence, length)
            self._has_failed = bool(self._recurrent_layers)
            raise
        finally:
            self._extent.in_step = False
        self._extent.real = real

    def _attend(
        self, tables: list[BatchTables], chosen: Tensor | None, decode_only: bool, layer: int, *qkv: Tensor
    ) -> Tensor:
        shape, (rows, heads, tokens, _) = self._shapes[layer], qkv[0].shape
        q, k, v = (x.detach().to(qkv[2].dtype).transpose(1, 2).reshape(rows * tokens, -1) for x in qkv)
        if chosen is not None:
            q, k, v = q[chosen], k[chosen], v[chosen]
        cached, later = self._cache_layers[layer], self._cache_layers[layer + 1 :]
        options = AttentionOptions(
            *(shape.softmax_scale, shape.window, shape.soft_cap, shape.sinks),
            decode_only=decode_only,
            chunk=shape.chunk,
            writes_pages=shape.source is None,
            updates_ring=cached not in later,
        )
        out = paged_attention(q, k, v, self._pool.layers[cached], tables[self._pool.group_of[cached]], options)
        if chosen is not None:
            out = out.new_zeros(rows * tokens, out.shape[1]).index_copy_(0, chosen, out)
        if any(x.requires_grad for x in qkv):
            out = _NoGradient.apply(out, *qkv)  # type: ignore[no-untyped-call]
        return out.view(rows, tokens, heads, -1)


_OTHER_MODEL = "this Nvfp4Cache was made for another model; make one with Nvfp4Cache(model) for each"


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, *_: Tensor) -> Tensor:
        return out.clone()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        raise UnsupportedError("attention on an Nvfp4Cache has no gradient; train without the cache")


class _Extent:
    """What all layers have in common."""

    def __init__(self) -> None:
        self.real = torch.zeros(0, 0, dtype=torch.bool)  # [rows, positions]: not padding.
        self.in_step = False


class _Layer(CacheLayerMixin):
    """What transformers asks of a layer. Keys and values pass through to our attention, which stores them."""

    is_sliding = False
    is_croppable = True
    supports_early_init = False

    def __init__(self, extent: _Extent) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._extent = extent

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """The pool grows by itself."""

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if not self._extent.in_step:
            raise ValueError(_OTHER_MODEL)
        return key_states, value_states

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_seq_length(self) -> int:
        return self._extent.real.shape[1]

    def get_max_length(self) -> int:
        return -1


class _HybridLayer(_Layer, LinearAttentionLayer):
    """For a layer that is both attention and recurrent."""

    def __init__(self, extent: _Extent, number_of_states: int) -> None:
        _Layer.__init__(self, extent)
        LinearAttentionLayer.__init__(self, number_of_states=number_of_states)

    lazy_initialization = LinearAttentionLayer.lazy_initialization  # type: ignore[assignment]


def _layer_for(theirs: Any, extent: _Extent) -> Any:
    if not isinstance(theirs, CacheLayerMixin):
        return theirs
    return _HybridLayer(extent, theirs.number_of_states) if isinstance(theirs, LinearAttentionLayer) else _Layer(extent)
