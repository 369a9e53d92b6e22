"""The page pool: its memory, and which sequence holds which page."""

import heapq
import mmap
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch import Tensor

from tensorrt_llm._torch.kernels.attention import BatchTables, LayerCache
from tensorrt_llm._torch.kernels.cuda import runtime
from tensorrt_llm.logger import logger
from tensorrt_llm.quantization.recipes import EXACT_FIRST, EXACT_RECENT
from tensorrt_llm.quantization.spec import LayerSpec


@dataclass(frozen=True)
class PageGeometry:
    """All that the engine knows about the cache format. A page holds its tokens for every layer."""

    tokens_per_block: int
    page_bytes: int
    ring_pages: int

    @classmethod
    def of(cls, specs: Sequence[LayerSpec]) -> "PageGeometry":
        if len({spec.tokens_per_block for spec in specs}) != 1:
            raise ValueError("a pool needs at least one layer, and the same tokens_per_block in all")
        return cls(specs[0].tokens_per_block, sum(s.page_bytes for s in specs), max(s.ring_pages for s in specs))

    @property
    def bytes_per_token(self) -> int:
        return self.page_bytes // self.tokens_per_block

    def pages_for(self, tokens: int) -> int:
        """The pages of one running sequence, with its ring."""
        return self.ring_pages + -(-tokens // self.tokens_per_block)

    def tokens_in(self, pages: int) -> int:
        """The longest sequence that fits."""
        return max(0, pages - self.ring_pages) * self.tokens_per_block


@dataclass
class _Holding:
    ring: "array[int]"
    blocks: "array[int]" = field(default_factory=lambda: array("i"))


class PagePool:
    def __init__(
        self, specs: Sequence[LayerSpec], num_pages: int, device: torch.device | str = "cpu", max_seq_len: int = 0
    ) -> None:
        """`max_seq_len`, if given, bounds the tables of CUDA graphs."""
        self.geometry = PageGeometry.of(specs)
        self.num_pages = num_pages
        self._max_blocks = min(num_pages, -(-max_seq_len // self.geometry.tokens_per_block) or num_pages)
        # Layer by layer, so that what one kernel call reads lies close together.
        self.memory = _allocate(num_pages * self.geometry.page_bytes, torch.device(device))
        parts = self.memory.split([num_pages * spec.page_bytes for spec in specs])
        self.layers = [LayerCache(spec, part.view(num_pages, -1)) for spec, part in zip(specs, parts, strict=True)]
        self._holdings: dict[int, _Holding] = {}
        # The lowest free page goes first, so that memory beyond the peak demand is never touched.
        self._returned: list[int] = []
        self._never_used = 0

    @property
    def free_pages(self) -> int:
        return len(self._returned) + self.num_pages - self._never_used

    def reserve(self, sequence_id: int, tokens: int) -> bool:
        """Makes room for the sequence to hold `tokens` in all. Without room it changes nothing and says so."""
        holding = self._holdings.get(sequence_id)
        missing = self.geometry.pages_for(tokens) - (len(holding.ring) + len(holding.blocks) if holding else 0)
        if missing > self.free_pages:
            return False
        pages = [self._take() for _ in range(missing)]
        if holding is None:
            ring, pages = pages[: self.geometry.ring_pages], pages[self.geometry.ring_pages :]
            holding = self._holdings[sequence_id] = _Holding(array("i", ring))
        holding.blocks.extend(pages)
        return True

    def release(self, sequence_id: int) -> None:
        """Frees whatever the sequence holds."""
        if holding := self._holdings.pop(sequence_id, None):
            for page in holding.ring + holding.blocks:
                heapq.heappush(self._returned, page)

    def blocks_of(self, sequence_id: int) -> list[int]:
        return self._holding(sequence_id).blocks.tolist()

    def tables(self, sequence_ids: Sequence[int], past: Sequence[int], new_tokens: Sequence[int]) -> BatchTables:
        """The tables of a step in which each sequence, with `past` tokens cached, appends `new_tokens`."""
        holdings = [self._holding(each) for each in sequence_ids]
        starts = [0, *accumulate(new_tokens)][:-1]
        rows = []
        for each, holding, start, cached, new in zip(sequence_ids, holdings, starts, past, new_tokens, strict=True):
            room = len(holding.blocks) * self.geometry.tokens_per_block
            if cached + new > room:
                raise ValueError(f"request {each} has pages for {room} tokens but needs {cached + new}")
            rows.append(array("i", (start, new, cached, EXACT_FIRST, min(cached, EXACT_RECENT))))
        tables = rows, [holding.blocks for holding in holdings], [holding.ring for holding in holdings]
        return BatchTables(*(runtime.upload(_table(each), self.memory.device) for each in tables))

    def padding_tables(self, rows: int) -> BatchTables:
        """Tables of rows without tokens, wide enough for any sequence."""
        widths = 5, self._max_blocks, self.geometry.ring_pages
        return BatchTables(*(self.memory.new_zeros(rows, width, dtype=torch.int32) for width in widths))

    def _holding(self, sequence_id: int) -> _Holding:
        if sequence_id not in self._holdings:
            raise ValueError(f"request {sequence_id} holds no pages in this cache")
        return self._holdings[sequence_id]

    def _take(self) -> int:
        if self._returned:
            return heapq.heappop(self._returned)
        self._never_used += 1
        return self._never_used - 1


def _table(rows: "list[array[int]]") -> Tensor:
    """Pads the rows with -1."""
    width = max(map(len, rows), default=0)
    if width == 0:
        return torch.empty(len(rows), 0, dtype=torch.int32)
    flat = array("i", [-1]) * (len(rows) * width)
    for index, row in enumerate(rows):
        flat[index * width : index * width + len(row)] = row
    return torch.frombuffer(flat, dtype=torch.int32).view(len(rows), width)


def _allocate(size: int, device: torch.device) -> Tensor:
    """On a CPU the system backs this memory only once it is written."""
    if device.type != "cpu" or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(size, dtype=torch.uint8, device=device)
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    try:
        memory.madvise(mmap.MADV_HUGEPAGE)  # One head's tiles are scattered, which small pages make slow.
    except OSError as error:
        logger.debug("The KV cache is on small memory pages: %s", error)
    return torch.frombuffer(memory, dtype=torch.uint8)
