"""The page pool under upstream's name and signature, for code that drives an attention backend itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from torch import Tensor

from tensorrt_llm._torch.kv_cache.geometry import PageGeometry
from tensorrt_llm._torch.kv_cache.pool import PagePool
from tensorrt_llm._torch.loading.device import choose_device
from tensorrt_llm._torch.loading.memory import pool_size
from tensorrt_llm.config.kv_cache import KvCacheConfig
from tensorrt_llm.config.mapping import Mapping
from tensorrt_llm.errors import UnsupportedError, choose
from tensorrt_llm.quantization.formats import FORMATS
from tensorrt_llm.quantization.recipes import RECIPES
from tensorrt_llm.quantization.spec import LayerSpec, SideSpec


class CacheType(Enum):
    SELF = auto()


class DataType(Enum):
    FLOAT = "float32"
    BF16 = "bfloat16"
    HALF = "float16"
    FP8 = "fp8"
    NVFP4 = "nvfp4"


@dataclass
class DummyRequest:
    py_request_id: int
    num_tokens: int

    def get_num_tokens(self, beam: int = 0) -> int:
        return self.num_tokens


class KVCacheManager(PagePool):
    """A request is anything with `py_request_id` and `get_num_tokens(beam)`.

    The format is `kv_cache_config.dtype`, or `dtype` if that is auto. With no model to calibrate on, the recipe
    is `plain` unless the config asks for `rotated`. The pool is on the current GPU if there is one, or on `device`.
    """

    def __init__(
        self,
        kv_cache_config: KvCacheConfig,
        kv_cache_type: CacheType = CacheType.SELF,
        *,
        num_layers: int,
        num_kv_heads: int | Sequence[int],
        head_dim: int,
        tokens_per_block: int,
        max_seq_len: int,
        max_batch_size: int,
        mapping: Mapping | None = None,
        dtype: DataType = DataType.HALF,
        device: str | None = None,
    ) -> None:
        cache_format = FORMATS[dtype.value if kv_cache_config.dtype == "auto" else kv_cache_config.dtype]
        recipe = RECIPES[kv_cache_config.recipe or "plain"]
        if recipe.calibrated or kv_cache_config.calibration_file:
            raise UnsupportedError("calibration belongs to a model; use LLM, or recipe='rotated'")
        kv_cache_config.check_ring(cache_format, recipe)
        if kv_cache_config.host_cache_size or kv_cache_config.max_attention_window:
            raise UnsupportedError(
                "host_cache_size and max_attention_window need a scheduler; use LLM, or leave them out"
            )
        heads = [num_kv_heads] * num_layers if isinstance(num_kv_heads, int) else num_kv_heads
        if len(heads) != num_layers:
            raise ValueError(f"num_kv_heads has {len(heads)} entries but num_layers is {num_layers}")
        ranks = mapping.tp_size if mapping else 1
        if uneven := [count for count in heads if count % ranks and ranks % count]:
            raise ValueError(f"tp_size is {ranks} but must divide the {uneven[0]} KV heads, or be a multiple of them")
        heads = [max(1, count // ranks) for count in heads]
        side, place = SideSpec(head_dim), choose_device(device)
        ring = kv_cache_config.ring_sizes(max_seq_len)
        specs = [
            LayerSpec(cache_format, recipe, count, side, side, tokens_per_block, None, 0, *ring) for count in heads
        ]
        if recipe.changes_basis:
            specs = [spec.with_fixed_rotation(place) for spec in specs]
        pages, _ = pool_size(kv_cache_config, PageGeometry.of(specs), max_seq_len, max_batch_size, place)
        super().__init__(specs, pages, place, max_seq_len)

    def prepare_resources(self, scheduled_batch: Any) -> None:
        """Makes room for all tokens of the batch's `context_requests` and `generation_requests`."""
        for request in (*scheduled_batch.context_requests, *scheduled_batch.generation_requests):
            self._make_room(request)

    def update_resources(self, scheduled_batch: Any) -> None:
        """Upstream rewinds rejected draft tokens here. Without drafts a step leaves nothing to undo."""

    def free_resources(self, request: Any) -> None:
        self.release(request.py_request_id)

    def add_dummy_requests(
        self, request_ids: Sequence[int], token_nums: Sequence[int] | None = None
    ) -> list[DummyRequest]:
        requests = [DummyRequest(*each) for each in zip(request_ids, token_nums or [1] * len(request_ids), strict=True)]
        for request in requests:
            self._make_room(request)
        return requests

    def _make_room(self, request: Any) -> None:
        if not self.allocate(request.py_request_id, tokens := request.get_num_tokens(0)):
            raise ValueError(
                f"request {request.py_request_id} has {tokens:,} tokens but only {self.free_pages} pages are free; "
                "free other requests or raise the cache's limits"
            )

    def get_cache_indices(self, request: Any) -> list[int]:
        return self.blocks_of(request.py_request_id)

    def get_batch_cache_indices(self, request_ids: Sequence[int]) -> list[list[int]]:
        return [self.blocks_of(each) for each in request_ids]

    def get_num_free_blocks(self) -> int:
        return self.free_pages

    def get_cache_bytes_per_token(self) -> int:
        return self.geometry.bytes_per_token

    def get_buffers(self, layer_idx: int, kv_layout: str = "NHD") -> Tensor:
        """A view [page, 2, token, head, dim] of a layer's cache; "HND" swaps token and head."""
        layer = self.layers[layer_idx]
        spec = layer.spec
        if spec.format.scale_bytes(spec.key.padded_dim):
            raise UnsupportedError(
                f"{spec.format.name} pages mix codes and scales, so they have no such view; "
                "use pack and unpack of tensorrt_llm._torch.kv_cache.layout"
            )
        pages: Tensor = layer.pages.view(spec.format.element).unflatten(
            1, (spec.kv_heads, 2, spec.tokens_per_block, -1)
        )
        pages = pages[..., : spec.key.dim].transpose(1, 2)
        return choose("kv_layout", kv_layout, {"NHD": pages.transpose(2, 3), "HND": pages})

    def shutdown(self) -> None:
        self.layers.clear()
        self._tiers = self._new_tiers(0, 0, self.memory.device)
