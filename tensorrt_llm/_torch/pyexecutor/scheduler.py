"""Chooses each step's work: first come, first served, within the token budget and the pool."""

from collections import deque
from typing import NamedTuple

from tensorrt_llm._torch.kv_cache.pool import PagePool
from tensorrt_llm._torch.pyexecutor.sequence import Sequence

# Scoring a prompt takes a row of the vocabulary for each token, so a step scores at most this many.
MAX_SCORED_TOKENS = 512


class Chunk(NamedTuple):
    """The next `tokens` uncached tokens of a sequence."""

    sequence: Sequence
    tokens: int


class Batch(NamedTuple):
    contexts: list[Chunk]
    generations: list[Chunk]
    preempted: int


class Scheduler:
    def __init__(self, pool: PagePool, max_batch_size: int, max_num_tokens: int, chunked_prefill: bool) -> None:
        self._pool = pool
        self._max_running = min(max_batch_size, max_num_tokens)
        self._max_num_tokens = max_num_tokens
        self._chunked_prefill = chunked_prefill
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # Oldest first.
        self.prompt_pages = 0  # How many pages all admissions so far had to compute.

    def schedule(self) -> Batch:
        """Every decoding sequence advances. Prompts share what is left of the budget."""
        preempted = self._make_room()
        generations = [Chunk(s, 1) for s in self.running if s.uncached == 1 and s.generated]
        prefilling = deque(s for s in self.running if s.uncached > 1 or not s.generated)
        contexts = []
        budget, scoring_budget = self._max_num_tokens - len(generations), MAX_SCORED_TOKENS
        while budget > 0 and scoring_budget > 0:
            sequence = prefilling.popleft() if prefilling else self._admit(budget)
            if sequence is None:
                break
            tokens = min(sequence.uncached, budget)
            if sequence.scoring:
                tokens = min(tokens, scoring_budget)
                scoring_budget -= tokens
            contexts.append(Chunk(sequence, tokens))
            budget -= tokens
        return Batch(contexts, generations, preempted)

    def drop_finished(self, among_waiting: bool) -> list[Sequence]:
        """Removes and returns the finished sequences, and frees their pages."""
        finished = [s for s in self.running if s.finished]
        self.running = [s for s in self.running if not s.finished]
        if among_waiting:
            finished += [s for s in self.waiting if s.finished]
            self.waiting = deque(s for s in self.waiting if not s.finished)
        for sequence in finished:
            self._pool.release(sequence.id)
        return finished

    def _make_room(self) -> int:
        """Gives each running sequence room for its newest token, at the cost of the youngest ones.

        A preempted sequence keeps its tokens and is computed again. The oldest always fits, so all finish.
        """
        before, index = len(self.running), 0
        while index < len(self.running):
            if self._pool.reserve(self.running[index].id, len(self.running[index].token_ids)):
                index += 1
                continue
            youngest = self.running.pop()
            self._pool.release(youngest.id)
            youngest.cached = 0
            self.waiting.appendleft(youngest)
        return before - len(self.running)

    def _admit(self, budget: int) -> Sequence | None:
        """Starts the next waiting sequence, if the pool holds all its tokens: a half-read prompt is wasted work."""
        if not self.waiting or len(self.running) >= self._max_running:
            return None
        sequence = self.waiting[0]
        if not self._chunked_prefill and sequence.uncached > budget and not sequence.generated:
            return None
        if not self._pool.reserve(sequence.id, len(sequence.token_ids)):
            return None
        self.running.append(self.waiting.popleft())
        self.prompt_pages += len(self._pool.blocks_of(sequence.id))
        return sequence
