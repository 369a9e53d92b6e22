"""Turns vLLM's description of a step into the kernels' tables, and runs a layer on them. It needs no vLLM."""

from typing import NamedTuple

import torch
from torch import Tensor

from tensorrt_llm._torch.kernels.attention import AttentionOptions, BatchTables, LayerCache, append, paged_attention
from tensorrt_llm._torch.kernels.cuda.runtime import upload
from tensorrt_llm.integrations.vllm.rings import TAIL_PAGES, RingTable, Row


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

    def make(self, starts: Tensor, lengths: Tensor, blocks: Tensor, slots: Tensor, decode_only: bool) -> Batch:
        """starts: [rows + 1], into the step's tokens. lengths: [rows], with them. blocks: [rows, any]. slots: [tokens].

        Negative slots mark the tokens of a dummy run, whose blocks may be a live request's.
        """
        rows, size = len(lengths), self._tokens_per_block
        new = starts.diff() * (slots[starts[:-1].clamp(max=len(slots) - 1).long()] >= 0)
        past = (lengths - new) * (new > 0)
        sequences = self._sequences[:rows]
        sequences[:, :3] = torch.stack([starts[:-1] * (new > 0), new, past], 1)
        batch = Batch(BatchTables(sequences, blocks.contiguous(), self._ring_table[:rows]), len(slots), decode_only)
        if self.rings is None:
            return batch
        ends = torch.stack([past - 1, past + new - 1], 1).clamp(min=0).long()
        end_slots = blocks.gather(1, ends // size) * size + ends % size
        fields = torch.cat([sequences[:, 1:3], blocks[:, :1], end_slots], 1).tolist()  # On a GPU, this waits.
        return self._with_rings(batch, self.rings, [Row(*each) for each in fields], slots.tolist())

    def _with_rings(self, batch: Batch, rings: RingTable, rows: list[Row], slots: list[int]) -> Batch:
        step, tables = rings.step(rows, slots), batch.tables
        tables.sequences[:, 3:] = self._on_device(step.exact)
        tables.rings[:] = self._on_device(step.pages)
        if any(step.early):
            early = tables.sequences.clone()
            early[:, 1] = self._on_device(step.early)
            batch = batch._replace(early=tables._replace(sequences=early))
        return batch._replace(copies=self._on_device(step.copies).T.long()) if step.copies else batch

    def _on_device(self, numbers: object) -> Tensor:
        return upload(torch.tensor(numbers, dtype=torch.int32, device="cpu"), self._device)
