"""Plans each step: first come, first served, within the token budget and the pool.

Nothing here walks the queue, so a step costs the same however many requests wait.
"""

import heapq
from collections import OrderedDict, deque
from typing import NamedTuple

from tensorrt_llm._torch.kv_cache.allocation import Allocation
from tensorrt_llm._torch.kv_cache.disk import DiskTier
from tensorrt_llm._torch.kv_cache.reuse import ReusingPool
from tensorrt_llm._torch.pyexecutor.adapter_slots import AdapterSlots
from tensorrt_llm._torch.pyexecutor.drafting import Drafting
from tensorrt_llm._torch.pyexecutor.pacing import CHUNK_UNIT, PREFILL_SECONDS, Pacer, Span
from tensorrt_llm._torch.pyexecutor.plan import StepPlan, sampled_token
from tensorrt_llm._torch.pyexecutor.sequence import Sequence

# Scoring a prompt takes a row of the vocabulary for each token, so a step scores at most this many.
MAX_SCORED_TOKENS = 512


class Chunk(NamedTuple):
    """A part of a prefill."""

    sequence: Sequence
    span: Span
    logits: int  # Rows, for its last tokens: the prompt's unscored ones, or else the sequence's very last.


class Batch(NamedTuple):
    """The sequences of a plan. Their logits come in this order."""

    decodes: list[Sequence]
    chunks: list[Chunk]
    loaded: list[Sequence]  # Their connectors have supplied the prompt's state and logits, so they are in no plan.
    preempted: int
    drafts: dict[Sequence, list[int]]  # Of some decodes. Each draft has a row of logits, after its sequence's first.

    @property
    def sequences(self) -> list[Sequence]:
        return self.decodes + [chunk.sequence for chunk in self.chunks]


class Scheduler:
    def __init__(
        self,
        pool: ReusingPool,
        max_batch_size: int,
        max_num_tokens: int,
        chunked_prefill: bool,
        pacer: Pacer | None,
        adapter_slots: int = 0,
        disk: DiskTier | None = None,
        drafting: Drafting | None = None,
    ) -> None:
        self._pool, self._disk, self._drafting = pool, disk, drafting
        self._pacer = pacer
        self._adapters = AdapterSlots(adapter_slots)
        self._max_num_tokens = max_num_tokens
        self._chunked_prefill = chunked_prefill
        self._free_rows = list(range(min(max_batch_size, max_num_tokens)))  # Of the runner's tables, as a heap.
        self.plan = StepPlan(pool.geometry.exact_first, pool.geometry.exact_recent)
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: dict[Sequence, None] = {}  # Oldest first.
        # So far: the prompts' blocks that the cache had and lacked, and the sequences that lost their pages.
        self.reused_blocks = self.missed_blocks = self.preemptions = 0

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None
        if self._disk and sequence.hashes:
            self._disk.look_up(sequence.id, sequence.hashes, sequence.length)

    def remove(self, sequence: Sequence) -> None:
        self.waiting.pop(sequence, None)
        self._stop_running(sequence)
        if self._drafting:
            self._drafting.remove(sequence)
        if self._disk:
            self._disk.keep(sequence.id)
            self._disk.forget(sequence.id)
        self._pool.release(sequence.id)

    def schedule(self, may_preempt: bool) -> Batch | None:
        """Fills `plan`, and reserves its tokens. Returns None if that would need a preemption, and none may be made.

        Every decoding sequence advances, unless it waits for its grammar. Prefills share what is left of the budget.
        """
        if (preempted := self._make_room(may_preempt)) is None:
            return None
        self.plan.clear()
        decodes: list[Sequence] = []
        prefills: deque[Sequence] = deque()
        for sequence in self.running:
            left = sequence.length - sequence.allocation.scheduled
            if left and not (sequence.guide and sequence.paused):
                (decodes if left == 1 and sequence.length > sequence.prompt_length else prefills).append(sequence)
        batch = Batch(decodes, [], [], preempted, {})
        if prefills or self.waiting:
            self._add_prefills(batch, prefills)
        if self._drafting and decodes and may_preempt:  # Then no step is in flight, and all tokens are known.
            spare = self._max_num_tokens - len(decodes) - sum(chunk.span.tokens for chunk in batch.chunks)
            room = {sequence: min(self._room_for_drafts(sequence), spare // len(decodes)) for sequence in decodes}
            batch.drafts.update(self._drafting.draft(room, is_timed=not batch.chunks))
        self._fill_plan(batch)
        return batch

    def launched(self, batch: Batch) -> None:
        """Once the runner has the plan."""
        self._adapters.unloaded = {}
        due = batch.sequences if self._pool.geometry.state_bytes else [chunk.sequence for chunk in batch.chunks]
        if due:
            self._pool.snapshot(sequence.id for sequence in due)

    def commit(self, batch: Batch) -> None:
        """But for the sequences with drafts, whose tokens have to be known first."""
        commit = self._pool.commit
        for sequence in batch.decodes:
            if sequence not in batch.drafts:
                commit(sequence.id, 1)
        for chunk in batch.chunks:
            commit(chunk.sequence.id, chunk.span.tokens)
            if self._disk and chunk.logits and chunk.sequence in self.running:
                self._disk.keep(chunk.sequence.id)

    def fork(self, parent: Sequence, children: list[Sequence]) -> None:
        """They go on from the parent's pages. Those that find no room are next in line, as if preempted."""
        has_slot = not parent.request.adapter or self._adapters.has_room(parent.request.adapter)
        hashes = {child.id: child.hashes for child in children[: len(self._free_rows) * has_slot]}
        forked = self._pool.fork_with_hashes(parent.id, hashes) if hashes else 0
        for child in children[:forked]:
            self._start_running(child, self._pool.allocation(child.id))
        for child in children[forked:]:
            self._put_first(child)

    def _add_prefills(self, batch: Batch, prefills: deque[Sequence]) -> None:
        """With a pacer they also share a time, while another call's sequences decode.

        So the chunks of a call that has the engine to itself never depend on a clock.
        """
        budget, scoring_budget = self._max_num_tokens - len(batch.decodes), MAX_SCORED_TOKENS
        # However slow the step is, prompts get a share of it that grows with the batch, or the batch could not refill.
        seconds, owed = PREFILL_SECONDS, max(CHUNK_UNIT, 2 * len(batch.decodes))
        decoding = {s.submission for s in self.running.keys() - prefills if s.generated} if self._pacer else set()
        while budget > 0 and (seconds > 0 or owed > 0):
            # After a preemption, any newcomer would only be the next to go.
            sequence = (
                prefills.popleft() if prefills else None if batch.preempted else self._admit(budget, scoring_budget)
            )
            if sequence is None:
                break
            if sequence.paused:  # It was preempted while it waited for its grammar.
                continue
            if sequence.scoring and not scoring_budget:  # Prompts that are not scored need not wait for it.
                continue
            start = sequence.allocation.scheduled
            if (left := sequence.length - start) == 0:
                batch.loaded.append(sequence)
                continue
            if left == 1 and sequence.generated:
                batch.decodes.append(sequence)
                budget -= 1
                continue
            tokens = min(
                left, budget, self._pool.longest_step(sequence.id), scoring_budget if sequence.scoring else left
            )
            if tokens == 0:  # Its window has no room until the step in flight is committed.
                continue
            if self._pacer and any(each != sequence.submission for each in decoding):
                span = Span(start, tokens, sequence.scoring)
                tokens = min(tokens, max(self._pacer.tokens_within(span, seconds), owed, CHUNK_UNIT))
                seconds = seconds - self._pacer.seconds_for(span) if tokens == span.tokens else 0
                owed -= tokens
            if (images := sequence.request.images) and (cut := images.next_cut(start))[0] is not None:
                tokens = cut[0] - start if cut[1] else min(tokens, cut[0] - start)
                if tokens > min(budget, self._pool.room_for_step(sequence.id)):
                    break
            logits = max(0, start + tokens - sequence.scored) if sequence.scoring else int(tokens == left)
            batch.chunks.append(Chunk(sequence, Span(start, tokens, sequence.scoring), logits))
            scoring_budget = max(0, scoring_budget - tokens * sequence.scoring)
            budget -= tokens

    def _room_for_drafts(self, sequence: Sequence) -> int:
        geometry = self._pool.geometry
        room = min(sequence.max_length - 1 - sequence.length, geometry.lookahead - 1)
        if geometry.state_bytes and sequence.hashes:  # A snapshot needs a step without drafts, at a page's end.
            room = min(room, max(0, -sequence.length % geometry.tokens_per_block - 1))
        return room

    def _fill_plan(self, batch: Batch) -> None:
        reserve, add_decode = self._pool.reserve, self.plan.add_decode
        for sequence in batch.decodes:
            token_ids, row = sequence.token_ids, sequence.table_row
            if (drafts := batch.drafts.get(sequence)) and reserve(sequence.id, 1 + len(drafts), len(drafts)):
                self.plan.add(
                    sequence.allocation, row, [token_ids[-1], *drafts], 1 + len(drafts), sequence.position_shift
                )
                continue
            batch.drafts.pop(sequence, None)
            reserve(sequence.id, 1)
            token_id = token_ids[-1] if len(token_ids) == sequence.length else sampled_token(row)
            add_decode(sequence.allocation, row, token_id, sequence.position_shift)
        for sequence, (start, tokens, _), logits in batch.chunks:
            reserve(sequence.id, tokens)
            self.plan.add(sequence.allocation, sequence.table_row, sequence.token_ids[start : start + tokens], logits)
            if sequence.request.images:
                self.plan.add_images(sequence.request.images, start, tokens)
        if self._adapters.count:
            self.plan.new_adapters = self._adapters.unloaded
            for sequence in batch.decodes:
                self.plan.adapter_slots.extend([sequence.adapter_slot] * (1 + len(batch.drafts.get(sequence, ()))))
            for sequence, span, _ in batch.chunks:
                self.plan.adapter_slots.extend([sequence.adapter_slot] * span.tokens)

    def _start_running(self, sequence: Sequence, allocation: Allocation) -> None:
        sequence.allocation, sequence.table_row = allocation, heapq.heappop(self._free_rows)
        sequence.adapter_slot = self._adapters.hold(sequence.request.adapter) if sequence.request.adapter else 0
        self.running[sequence] = None

    def _stop_running(self, sequence: Sequence) -> None:
        if sequence in self.running:
            del self.running[sequence]
            heapq.heappush(self._free_rows, sequence.table_row)
            if sequence.adapter_slot:
                self._adapters.drop(sequence.adapter_slot)

    def _put_first(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)

    def _make_room(self, may_preempt: bool) -> int | None:
        """Gives each running sequence room for its next step, at the cost of the youngest ones. Returns their number.

        A preempted sequence waits on the host, or else keeps only its tokens. The oldest always fits, so all finish.
        """
        preempted = 0
        for sequence in [each for each in self.running if each.length > each.allocation.capacity]:
            while sequence in self.running and not self._pool.allocate(sequence.id, sequence.length):
                if not may_preempt:
                    return None
                youngest = next(reversed(self.running))
                self._stop_running(youngest)
                if not self._pool.swap_out(youngest.id):
                    self._pool.release(youngest.id)
                self._put_first(youngest)
                preempted += 1
            # A window allots pages from the committed length on, so its next one may have to wait for a commit.
            if not may_preempt and sequence.allocation.scheduled == sequence.allocation.capacity:
                return None
        self.preemptions += preempted
        return preempted

    def _admit(self, budget: int, scoring_budget: int) -> Sequence | None:
        """Starts the next waiting sequence, if the pool holds all its tokens: half a prefill is wasted work."""
        if not self.waiting or not self._free_rows:
            return None
        sequence = next(iter(self.waiting))
        if sequence.scoring and not scoring_budget:
            return None
        if sequence.request.adapter and not self._adapters.has_room(sequence.request.adapter):
            return None
        tokens, connector = sequence.length, sequence.request.connector
        if saved := connector.saved if connector and not sequence.generated else None:
            allocation = self._pool.start_from(sequence.id, tokens, sequence.hashes, saved.state, saved.exact_from)
        elif not self._chunked_prefill and tokens > budget and not sequence.generated:
            return None
        else:
            reusable = sequence.scored if sequence.scoring else tokens
            if (
                self._disk
                and sequence.hashes
                and not self._disk.has_loaded(sequence.id, sequence.hashes, tokens, reusable)
            ):
                return None
            shared = images.spans[-1].end if (images := sequence.request.images) else 0
            allocation = self._pool.start(sequence.id, tokens, sequence.hashes, reusable, shared)
        if allocation is None:
            return None
        del self.waiting[sequence]
        self._start_running(sequence, allocation)
        if not sequence.admitted:
            blocks_for, reused = self._pool.geometry.blocks_for, saved.reused if saved else allocation.committed
            sequence.admitted, sequence.update.reused = True, reused
            self.reused_blocks += blocks_for(reused)
            self.missed_blocks += blocks_for(tokens) - blocks_for(reused)
        return sequence
