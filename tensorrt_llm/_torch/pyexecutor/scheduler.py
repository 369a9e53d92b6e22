"""Chooses each step's work: first come, first served, within the token budget and the pool.

Nothing here walks the queue, so a step costs the same however many requests wait.
"""

from collections import OrderedDict, deque
from collections.abc import Iterable
from typing import NamedTuple

from tensorrt_llm._torch.kv_cache.reuse import ReusingPool
from tensorrt_llm._torch.pyexecutor.pacing import CHUNK_UNIT, PREFILL_SECONDS, Pacer, Span
from tensorrt_llm._torch.pyexecutor.sequence import Sequence

# Scoring a prompt takes a row of the vocabulary for each token, so a step scores at most this many.
MAX_SCORED_TOKENS = 512


class Chunk(NamedTuple):
    """The next `tokens` uncached tokens of a sequence."""

    sequence: Sequence
    tokens: int

    @property
    def span(self) -> Span:
        """Until the chunk has run."""
        return Span(self.sequence.cached, self.tokens, self.sequence.scoring)


class Batch(NamedTuple):
    contexts: list[Chunk]
    generations: list[Chunk]
    preempted: int
    restored: list[Sequence]  # Their pages have just come from another engine, so the model has nothing to read.

    @property
    def sequences(self) -> list[Sequence]:
        return [chunk.sequence for chunk in self.contexts + self.generations]


class Scheduler:
    def __init__(
        self, pool: ReusingPool, max_batch_size: int, max_num_tokens: int, chunked_prefill: bool, pacer: Pacer | None
    ) -> None:
        self._pool = pool
        self._pacer = pacer
        self._max_running = min(max_batch_size, max_num_tokens)
        self._max_num_tokens = max_num_tokens
        self._chunked_prefill = chunked_prefill
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: dict[Sequence, None] = {}  # Oldest first.
        # So far: the prompts' blocks that the cache had and lacked, and the sequences that lost their pages.
        self.reused_blocks = self.missed_blocks = self.preemptions = 0

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        self.waiting.pop(sequence, None)
        self.running.pop(sequence, None)
        self._pool.release(sequence.id)

    def schedule(self) -> Batch:
        """Every decoding sequence advances, unless it waits for its grammar. Prompts share what is left of the budget.

        With a pacer they also share a time, while another call's sequences decode. So the chunks of a call that has
        the engine to itself never depend on a clock.
        """
        preempted = self._make_room()
        generations = [Chunk(s, 1) for s in self.running if s.decoding and not s.paused]
        prefilling = deque(s for s in self.running if not s.decoding)
        contexts: list[Chunk] = []
        restored: list[Sequence] = []
        budget, scoring_budget = self._max_num_tokens - len(generations), MAX_SCORED_TOKENS
        # However slow the step is, prompts get a share of it that grows with the batch, or the batch could not refill.
        seconds, owed = PREFILL_SECONDS, max(CHUNK_UNIT, 2 * len(generations))
        submissions = {s.submission for s in self.running if s.decoding} if self._pacer else set()
        while budget > 0 and (seconds > 0 or owed > 0):
            # After a preemption, any newcomer would only be the next to go.
            sequence = (
                prefilling.popleft() if prefilling else None if preempted else self._admit(budget, scoring_budget)
            )
            if sequence is None:
                break
            if sequence.paused:  # It was preempted while it waited for its grammar.
                continue
            if sequence.scoring and not scoring_budget:  # Prompts that are not scored need not wait for it.
                continue
            if sequence.uncached == 0:
                restored.append(sequence)
                continue
            tokens = min(sequence.uncached, budget, self._pool.geometry.lookahead)
            if sequence.scoring:
                tokens = min(tokens, scoring_budget)
            if self._pacer and any(each != sequence.submission for each in submissions):
                span = Chunk(sequence, tokens).span
                tokens = min(tokens, max(self._pacer.tokens_within(span, seconds), owed, CHUNK_UNIT))
                seconds = seconds - self._pacer.seconds_for(span) if tokens == span.tokens else 0
                owed -= tokens
            if sequence.scoring:
                scoring_budget -= tokens
            (generations if sequence.decoding else contexts).append(Chunk(sequence, tokens))
            budget -= tokens
        return Batch(contexts, generations, preempted, restored)

    def note_cached(self, batch: Batch) -> None:
        for sequence in batch.sequences:
            self._pool.advance(sequence.id, sequence.cached)

    def fork(self, leader: Sequence, followers: Iterable[Sequence]) -> None:
        """They go on from the leader's pages. Those that find no room are next in line, as if preempted."""
        for follower in followers:
            if len(self.running) < self._max_running and self._pool.fork(leader.id, follower.id, follower.names):
                self.running[follower] = None
            else:
                self._put_first(follower)

    def _put_first(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)

    def _make_room(self) -> int:
        """Gives each running sequence room for its next step, at the cost of the youngest ones.

        A preempted sequence waits on the host, or else keeps only its tokens. The oldest always fits, so all finish.
        """
        preempted = 0
        for sequence in list(self.running):
            while sequence in self.running and not self._pool.reserve(sequence.id, len(sequence.token_ids)):
                youngest, _ = self.running.popitem()
                if not self._pool.swap_out(youngest.id):
                    self._pool.release(youngest.id)
                self._put_first(youngest)
                preempted += 1
        self.preemptions += preempted
        return preempted

    def _admit(self, budget: int, scoring_budget: int) -> Sequence | None:
        """Starts the next waiting sequence, if the pool holds all its tokens: a half-read prompt is wasted work."""
        if not self.waiting or len(self.running) >= self._max_running:
            return None
        sequence = next(iter(self.waiting))
        if sequence.scoring and not scoring_budget:
            return None
        tokens = len(sequence.token_ids)
        if parcel := sequence.parcel:
            fits = self._pool.restore(sequence.id, tokens, sequence.names, parcel.pages, parcel.exact_from)
            cached = tokens if fits else None
        elif not self._chunked_prefill and tokens > budget and not sequence.generated:
            return None
        else:
            reusable = sequence.scored if sequence.scoring else tokens
            cached = self._pool.start(sequence.id, tokens, sequence.names, reusable)
        if cached is None:
            return None
        sequence.cached = cached
        self.running[sequence] = self.waiting.pop(sequence)
        if not sequence.admitted:
            blocks_for, reused = self._pool.geometry.blocks_for, parcel.reused if parcel else cached
            sequence.admitted, sequence.update.reused = True, reused
            self.reused_blocks += blocks_for(reused)
            self.missed_blocks += blocks_for(tokens) - blocks_for(reused)
        return sequence
