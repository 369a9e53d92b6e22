"""Turns vLLM's description of a step into the kernels' tables, and runs a layer on them. It needs no vLLM."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from tensorrt_llm._torch.kernels.attention import AttentionOptions, BatchTables, LayerCache, append, paged_attention
from tensorrt_llm._torch.kernels.cuda.runtime import upload
from tensorrt_llm.integrations.vllm.rings import TAIL_PAGES, RingTable, Row
from tensorrt_llm.integrations.vllm.schedule import Scheduled


class Batch(NamedTuple):
    tables: BatchTables
    tokens: int
    decode_only: bool
    early: BatchTables | None = None
    copies: Tensor | None = None  # [from and to, ring pages]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, layer: LayerCache, options: AttentionOptions) -> Tensor:
        if self.copies is not None and layer.ring_pages is not None:
            layer.ring_pages[self.copies[1]] = layer.ring_pages[self.copies[0]]
        if self.early is not None:
            append(k, v, layer, self.early)
        return paged_attention(q, k, v, layer, self.tables, options._replace(decode_only=self.decode_only))


class Batches:
    """Of one group of layers. The tables keep their addresses, as CUDA graphs need."""

    def __init__(self, rings: RingTable | None, tokens_per_block: int, most_rows: int, device: torch.device) -> None:
        self.rings, self._tokens_per_block, self._device = rings, tokens_per_block, device
        self._sequences = torch.zeros(most_rows, 5, dtype=torch.int32, device=device)
        self._ring_table = self._sequences.new_zeros(most_rows, 1 + TAIL_PAGES if rings else 0)

    def make(self, scheduled: Sequence[Scheduled], blocks: Tensor, tokens: int, decode_only: bool) -> Batch:
        """blocks: [rows, any], on the device. The rows after the `scheduled` ones are padding."""
        rows = [*scheduled, *[Scheduled(0, 0, ())] * (len(blocks) - len(scheduled))]
        tables = BatchTables(self._sequences[: len(rows)], blocks.contiguous(), self._ring_table[: len(rows)])
        batch, starts = Batch(tables, tokens, decode_only), accumulate((row.new for row in rows), initial=0)
        places = [(start * bool(new), new, past) for start, (new, past, _) in zip(starts, rows, strict=False)]
        if self.rings is None:
            tables.sequences[:, :3] = self._on_device(places)
            return batch
        written = (self._slot(row, at) for row in scheduled for at in range(row.past, row.past + row.new))
        step = self.rings.step([self._ring_row(row) for row in rows], written)
        table = self._on_device([[*a, *b, *c] for a, b, c in zip(places, step.exact, step.pages, strict=True)])
        tables.sequences[:], tables.rings[:] = table[:, :5], table[:, 5:]
        if any(step.early):
            early = tables.sequences.clone()
            early[:, 1] = self._on_device(step.early)
            batch = batch._replace(early=tables._replace(sequences=early))
        return batch._replace(copies=self._on_device(step.copies).T.long()) if step.copies else batch

    def _slot(self, row: Scheduled, position: int) -> int:
        block, offset = divmod(max(position, 0), self._tokens_per_block)
        return row.blocks[block] * self._tokens_per_block + offset

    def _ring_row(self, row: Scheduled) -> Row:
        new, past, blocks = row
        return (
            Row(new, past, blocks[0], self._slot(row, past - 1), self._slot(row, past + new - 1))
            if new
            else Row(*[0] * 5)
        )

    def _on_device(self, numbers: object) -> Tensor:
        return upload(torch.tensor(numbers, dtype=torch.int32, device="cpu"), self._device)
