"""A launched step, from its logits to its sequences' new tokens."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from tensorrt_llm._torch.kv_cache.reuse import ReusingPool
from tensorrt_llm._torch.pyexecutor.connector import SavedPrompt
from tensorrt_llm._torch.pyexecutor.scheduler import Batch, Chunk, Scheduler
from tensorrt_llm._torch.pyexecutor.sequence import Sequence
from tensorrt_llm._torch.sampling.logprobs import positions_of, score_tokens
from tensorrt_llm._torch.sampling.sampler import GPU_ERRORS, Sampled, Samples
from tensorrt_llm._torch.sampling.transfer import Transfer

Fail = Callable[[Sequence, BaseException], None]


class _Scores(NamedTuple):
    """What a request asks to know about a chunk of its prompt, on its way to the host."""

    sequence: Sequence
    first: int  # The position of the first logits.
    table: Callable[[], Tensor] | None
    logits: Callable[[], Tensor] | None


class Step:
    """Making it starts the sampling, on the device.

    The previous step must have finished, so that penalties, processors and grammars know every earlier token.
    """

    def __init__(self, batch: Batch, logits: Tensor | None, device: torch.device, started: float, fail: Fail) -> None:
        """`logits` are the plan's, or None if there was none or it has failed."""
        self.batch, self.started, self.ran, self._fail = batch, started, logits is not None, fail
        self.sampled = [each for each in batch.decodes if not each.finished]
        self._prefilled: list[tuple[Sequence, list[Sequence], Tensor]] = []  # With its children and its last logits.
        self._transfer = Transfer()
        self._scores: list[_Scores] = []
        rows = None  # Of each one's logits, unless those are the first.
        self._logits = logits if batch.drafts else None
        if batch.chunks or batch.loaded or batch.drafts or len(self.sampled) < len(batch.decodes):
            logits, rows = self._add_prefills(logits, device)
        for sequence in self.sampled:
            if sequence.length + 1 < sequence.max_length:
                sequence.length += 1
        self.samples = None
        if self.sampled:
            assert logits is not None
            self.samples = Samples(logits, rows, [sequence.sampling for sequence in self.sampled], self._transfer)
        self._transfer.start()

    def wait(self) -> Sampled:
        """The one place where the host waits for the device."""
        self._transfer.wait()
        return self.samples.read() if self.samples else Sampled([], {}, {})

    @property
    def can_stay_in_flight(self) -> bool:
        """Whether the next step can be launched before this one's tokens are known."""
        forks_or_saves = any(children or parent.request.connector for parent, children, _ in self._prefilled)
        needs_its_tokens = forks_or_saves or self.batch.drafts
        return self.ran and not needs_its_tokens and not any(sequence.guide for sequence in self.sampled)

    def finish(self, scheduler: Scheduler, pool: ReusingPool, tokens: Sampled) -> None:
        """Commits the step, and appends the `tokens` that its samples have given."""
        scheduler.commit(self.batch)
        for scores in self._scores:
            if not scores.sequence.finished:
                with self._failing(scores.sequence):
                    self._keep(scores)
        for parent, _, logits in self._prefilled:
            if parent.request.connector:
                parent.request.connector.prefilled(partial(_save, pool, parent, logits))
        self._append(self.sampled, tokens)
        for parent, children, _ in self._prefilled:
            scheduler.fork(parent, [each for each in children if not each.finished])
            if connector := parent.request.connector:
                first_tokens = [each.token_ids[-1] for each in (parent, *children) if each.generated]
                connector.sampled_first(first_tokens if len(first_tokens) > len(children) else None, parent.update)

    def verify(self, pool: ReusingPool, follow_grammars: Callable[[list[Sequence]], object]) -> dict[Sequence, int]:
        """After `finish`. Commits the sequences that have drafts, and returns how many of those each has accepted.

        Where the sampled token is the draft, the next logits are that token's, and the sequence samples again.
        So each token is drawn just as it would be without drafts.
        """
        drafts, first_rows = self.batch.drafts, dict(zip(self.batch.decodes, self._first_rows(), strict=False))
        accepted, going, place = dict.fromkeys(drafts, 0), list(drafts), 0
        while self._logits is not None:
            going = [x for x in going if not x.finished and drafts[x][place : place + 1] == [x.token_ids[-1]]]
            follow_grammars([each for each in going if each.paused])
            if not (going := [each for each in going if not (each.finished or each.paused)]):
                break
            place, transfer = place + 1, Transfer()
            rows = [first_rows[each] + place for each in going]
            samples = Samples(self._logits, rows, [each.sampling for each in going], transfer)
            transfer.start()
            transfer.wait()
            for sequence in going:
                accepted[sequence], sequence.length = place, min(sequence.length + 1, sequence.max_length - 1)
            self._append(going, samples.read())
        for sequence, count in accepted.items():
            pool.commit(sequence.id, 1 + count)
        return accepted

    def _first_rows(self) -> list[int]:
        """Of each decoding sequence's logits, and then of the chunks'."""
        return list(accumulate((1 + len(self.batch.drafts.get(each, ())) for each in self.batch.decodes), initial=0))

    def _append(self, sequences: list[Sequence], tokens: Sampled) -> None:
        for index, error in tokens.errors.items():
            if not sequences[index].finished:
                self._fail(sequences[index], error)
        details = map(tokens.details.get, range(len(sequences)))
        for sequence, token_id, its_details in zip(sequences, tokens.token_ids, details, strict=True):
            try:
                if not sequence.finished:  # It may have been cancelled while the step was in flight.
                    sequence.append(token_id, its_details)
            except Exception as error:  # noqa: BLE001 - its request gets it.
                self._fail(sequence, error)

    def _add_prefills(self, logits: Tensor | None, device: torch.device) -> tuple[Tensor | None, list[int]]:
        """Adds the sequences whose prefill ends here to `sampled`. Returns all logits, and each one's row in them."""
        batch, (*first_rows, end), ends = self.batch, self._first_rows(), []
        rows = [row for row, sequence in zip(first_rows, batch.decodes, strict=True) if not sequence.finished]
        for chunk in batch.chunks if logits is not None else ():
            assert logits is not None
            end += chunk.logits
            if chunk.span.scored and chunk.logits and not chunk.sequence.finished:
                self._score(chunk, logits[end - chunk.logits : end])
            if chunk.span.start + chunk.span.tokens == chunk.sequence.length and not chunk.sequence.finished:
                ends.append((chunk.sequence, end - 1))
        if batch.loaded:
            parts = [] if logits is None else [logits]
            ends += [(sequence, row) for row, sequence in enumerate(batch.loaded, sum(map(len, parts)))]
            logits = torch.cat(parts + [_saved_logits(sequence).to(device) for sequence in batch.loaded])
        for sequence, row in ends:
            assert logits is not None
            siblings = [sequence] if sequence.generated else self._branch(sequence, logits[row])
            self.sampled += siblings
            rows += [row] * len(siblings)
        return logits, rows

    def _branch(self, parent: Sequence, logits: Tensor) -> list[Sequence]:
        """All sequences of a request sample their first tokens from the same logits."""
        children, parent.children = parent.children, []
        self._prefilled.append((parent, children, logits))
        for child in children:
            child.inherit(parent)
        if (connector := parent.request.connector) and connector.first_tokens:
            for sequence, token_id in zip((parent, *children), connector.first_tokens, strict=True):
                sequence.sampling.force_first(token_id)
        return [parent, *children]

    def _score(self, chunk: Chunk, logits: Tensor) -> None:
        """The prompt's last position scores the first generated token, so each sequence does that one as it samples."""
        sequence, end = chunk.sequence, chunk.span.start + chunk.span.tokens
        top, targets = sequence.request.params.prompt_logprobs, sequence.request.prompt[sequence.scored + 1 : end + 1]
        with self._failing(sequence):
            table = None if top is None or not targets else self._transfer.add(score_tokens(logits, targets, top))
            copy = self._transfer.add(logits) if sequence.wants_context_logits else None
            self._scores.append(_Scores(sequence, sequence.scored, table, copy))
            sequence.scored = end

    def _keep(self, scores: _Scores) -> None:
        sequence, params = scores.sequence, scores.sequence.request.params
        if scores.table:
            positions = positions_of(scores.table(), params._packs_logprobs)
            children = [each for parent, others, _ in self._prefilled if parent is sequence for each in others]
            for each in (sequence, *children):
                each.update.prompt_logprobs += positions
        if scores.logits and params._takes_context_logits:
            params._takes_context_logits(scores.first, scores.logits())
        elif scores.logits:
            sequence.update.context_logits.append(scores.logits().clone())

    @contextmanager
    def _failing(self, sequence: Sequence) -> Iterator[None]:
        try:
            yield
        except GPU_ERRORS:
            raise
        except Exception as error:  # noqa: BLE001 - its request gets it.
            self._fail(sequence, error)


def _saved_logits(sequence: Sequence) -> Tensor:
    connector = sequence.request.connector
    assert connector is not None
    assert connector.saved is not None
    return connector.saved.logits[None]


def _save(pool: ReusingPool, sequence: Sequence, logits: Tensor) -> SavedPrompt:
    state, exact_from = pool.export(sequence.id)
    return SavedPrompt(state, logits.to("cpu", copy=True), exact_from, sequence.update.reused)
