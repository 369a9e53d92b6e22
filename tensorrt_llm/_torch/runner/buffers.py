"""A plan's tensors on the device. Those of a decode step keep their addresses, so that it can be captured."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from tensorrt_llm._torch.distributed.ranks import Ranks
from tensorrt_llm._torch.kernels.attention import BatchTables
from tensorrt_llm._torch.kernels.cuda import runtime
from tensorrt_llm._torch.kv_cache.pool import PagePool
from tensorrt_llm._torch.models.image_rows import ImageRows
from tensorrt_llm._torch.pyexecutor.plan import StepPlan


class StepInputs(NamedTuple):
    token_ids: Tensor  # int64 [tokens]
    positions: Tensor
    logit_rows: Tensor
    tables: list[BatchTables]  # For each group of layers.
    recurrent: Tensor  # [sequences, 6] as in the plan, or no rows if the model has no recurrent layers.
    one_token_each: bool
    adapter_slots: Tensor | None = None  # int64 [tokens]
    images: ImageRows | None = None
    bidirectional: "Bidirectional | None" = None


class Bidirectional(NamedTuple):
    """For a step in which some sequences' new tokens see each other."""

    tables: list[BatchTables]  # Of those.
    causal_tables: list[BatchTables]  # Of the others, if there are any.
    tokens: Tensor  # bool [tokens, 1]: which are of the first kind.


class PlanBuffers:
    def __init__(self, pool: PagePool, max_sequences: int, ranks: Ranks) -> None:
        self._geometry, self._max_blocks, self._ranks = pool.geometry, pool.max_blocks, ranks
        self._device = pool.memory.device
        # [groups, rows, ring pages + blocks], of all running sequences. It grows with their number and length.
        self._tables = self._zeros(len(pool.geometry.groups), 0, 0)
        self._sampled = self._zeros(max_sequences, dtype=torch.long)  # Each table row's latest token.
        self.make_fixed(0)

    def make_fixed(self, sequences: int) -> None:
        """Makes the buffers of captured steps of up to so many."""
        groups = len(self._geometry.groups)
        self._token_ids, self._positions, self._slots = (self._zeros(sequences, dtype=torch.long) for _ in range(3))
        self._all_rows = torch.arange(sequences, device=self._device)
        self._sequences = self._zeros(sequences, 5)
        self._recurrent = self._zeros(sequences * bool(self._geometry.state_bytes), 6)
        self._blocks = self._zeros(groups, sequences, self._max_blocks)
        self._rings = self._zeros(groups, sequences, self._geometry.ring_pages)

    def fixed(self, sequences: int) -> StepInputs:
        """What a captured step of that size reads. Rows that `load_fixed` has not filled are padding."""
        rows = zip(self._blocks[:, :sequences], self._rings[:, :sequences], strict=True)
        tables = [BatchTables(self._sequences[:sequences], blocks, rings) for blocks, rings in rows]
        token_ids, positions = self._token_ids[:sequences], self._positions[:sequences]
        return StepInputs(
            token_ids,
            positions,
            self._all_rows[:sequences],
            tables,
            self._recurrent[:sequences],
            True,
            self._slots[:sequences],
        )

    def padding(self, sequences: int, token_ids: Tensor, positions: Tensor, logit_rows: Tensor) -> StepInputs:
        """Tokens that belong to no sequence, so that the step reads and writes no state."""
        tables = BatchTables(*(self._zeros(sequences, width) for width in (5, 1, self._geometry.ring_pages)))
        return StepInputs(
            token_ids,
            positions,
            logit_rows,
            [tables] * len(self._geometry.groups),
            self._zeros(1, 6),
            False,
            torch.zeros_like(token_ids),
        )

    def load(self, plan: StepPlan) -> StepInputs:
        token_ids, positions, logit_rows, sequences, recurrent, blocks, rings, slots, *of_images = self._upload(plan)
        tables = [BatchTables(sequences, *each) for each in zip(blocks.contiguous(), rings.contiguous(), strict=True)]
        one_each = len(plan.token_ids) == len(plan.table_rows)
        inputs = StepInputs(token_ids.long(), positions.long(), logit_rows.long(), tables, recurrent, one_each)
        if any(plan.adapter_slots):
            inputs = inputs._replace(adapter_slots=slots.long())
        return self._with_images(inputs, plan, *(x.long() for x in of_images)) if plan.features else inputs

    def _with_images(
        self, inputs: StepInputs, plan: StepPlan, rows: Tensor, heights: Tensor, widths: Tensor, chosen: Tensor
    ) -> StepInputs:
        positions = None
        if plan.heights:
            positions = torch.stack(
                [inputs.positions, *(inputs.positions.index_copy(0, rows, x) for x in (heights, widths))]
            )
        images = ImageRows(rows, runtime.upload(torch.cat(plan.features), self._device), positions)
        if not plan.bidirectional:
            return inputs._replace(images=images)
        others = torch.tensor(sorted(set(range(len(plan.table_rows))) - set(plan.bidirectional)), dtype=torch.long)
        tables, causal = (
            [BatchTables(*(x.index_select(0, some) for x in each)) for each in inputs.tables if len(some)]
            for some in (chosen, runtime.upload(others, self._device))
        )
        tokens = torch.zeros_like(inputs.token_ids, dtype=torch.bool).index_fill(0, rows, True)
        return inputs._replace(images=images, bidirectional=Bidirectional(tables, causal, tokens[:, None]))

    def load_fixed(self, plan: StepPlan, size: int) -> None:
        """For a decode plan of at most `size` sequences."""
        token_ids, positions, _, sequences, recurrent, blocks, rings, slots, *_ = self._upload(plan)
        count = len(plan.table_rows)
        self._token_ids[:count], self._positions[:count], self._sequences[:count] = token_ids, positions, sequences
        self._blocks[:, :count, : blocks.shape[2]], self._rings[:, :count] = blocks, rings
        if len(recurrent):
            self._recurrent[:count] = recurrent
        if len(slots):
            self._slots[:count] = slots
        if count < size:
            self._sequences[count:size].zero_()
            self._recurrent[count:size].zero_()

    def keep_sampled(self, table_rows: list[int], token_ids: Tensor) -> None:
        self._sampled.index_copy_(0, runtime.upload(torch.tensor(table_rows), self._device), token_ids)

    def _upload(self, plan: StepPlan) -> tuple[Tensor, ...]:
        """In one transfer. Returns token ids, positions, logit rows, four tables, and the plan's last arrays."""
        packed = runtime.upload(plan.pack(), self._device)
        token_ids, positions, logit_rows, table_rows, sequences, recurrent, *rest = plan.split(packed)
        cells, pages = rest[:3], rest[3]
        if plan.pages:
            self._grow_tables(max(plan.rows) + 1, max(plan.columns) + 1)
            self._tables.index_put_(tuple(cells), pages)
        if plan.has_sampled_tokens:  # Only the leader samples, so the other ranks add zeros.
            sampled = self._ranks.sum(self._sampled.index_select(0, (-1 - token_ids).clamp(min=0)))
            token_ids = sampled.where(token_ids < 0, token_ids)
        ring = self._geometry.ring_pages
        rows = self._tables[:, :, : ring + self._geometry.blocks_for(plan.longest)].index_select(1, table_rows)
        return (
            token_ids,
            positions,
            logit_rows,
            sequences.view(-1, 5),
            recurrent.view(-1, 6),
            rows[:, :, ring:],
            rows[:, :, :ring],
            *rest[4:],
        )

    def _grow_tables(self, rows: int, columns: int) -> None:
        _, height, width = self._tables.shape
        if rows > height or columns > width:  # By half at least, so that growing costs a constant for each entry.
            more = (
                max(0, wanted - size, size // 2 * (wanted > size))
                for wanted, size in ((columns, width), (rows, height))
            )
            self._tables = pad(self._tables, [side for each in more for side in (0, each)])

    def _zeros(self, *shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self._device)
