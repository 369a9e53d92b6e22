"""The engine's side of guided decoding. The step's thread never blocks on a worker, and survives the loss of any."""

import itertools
import json
import select
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any
from weakref import WeakValueDictionary

import numpy
from numpy.typing import NDArray

from tensorrt_llm._torch.sampling.guided.protocol import MAX_SOURCE_CHARACTERS, Source, State
from tensorrt_llm._torch.sampling.guided.worker_pool import Worker, WorkerPool
from tensorrt_llm.config.sampling_params import GuidedDecodingParams
from tensorrt_llm.errors import InvalidRequestError, RequestError

_REFUSAL = "guided decoding cannot follow this schema or grammar"

_answer_ids = itertools.count(1)


@dataclass(eq=False)
class _Grammar:
    """Once it is compiled, only the step's thread touches its worker."""

    params: GuidedDecodingParams  # Kept, so that no other object takes its id.
    source: Source
    first: State
    pool: WorkerPool
    worker: Worker | None
    answers: set[int] = field(default_factory=set)  # Those that have not ended.

    def open_worker(self) -> Worker | None:
        """None while the pool has no room."""
        if self.worker and self.worker.closed:
            self.release()
        self.worker = self.worker or self.pool.take_for_answers(self.source)
        return self.worker

    def end(self, answer: int) -> None:
        self.answers.discard(answer)
        if not self.answers:
            self.release()
        elif self.worker:
            self.worker.forget(answer)

    def release(self) -> None:
        if self.worker:
            self.pool.give_back(self.worker)
        self.worker = None


class Guide:
    """How far one answer has come in its grammar."""

    def __init__(self, grammar: _Grammar, end_ids: frozenset[int]) -> None:
        self.id, self.grammar, self._end_ids = next(_answer_ids), grammar, end_ids
        self.token_ids: list[int] = []
        self.state = grammar.first
        self.pending = False  # The worker has yet to say what may follow the last token.
        self.error: Exception | None = None

    def copy(self) -> "Guide":
        """For a new answer, which calls `close` when it ends."""
        guide = Guide(self.grammar, self._end_ids)
        self.grammar.answers.add(guide.id)
        return guide

    def allowed(self, vocab_size: int) -> NDArray[numpy.bool_]:
        """Which tokens may come next."""
        bits = numpy.frombuffer(self.state.mask, numpy.uint8)
        allowed = numpy.unpackbits(bits, count=vocab_size, bitorder="little").view(bool)
        allowed[list(self._end_ids)] = self.state.matches
        return allowed

    def take(self, token_id: int) -> None:
        """It is pending from now until `Guides.collect` brings its next state, or an error."""
        self.token_ids.append(token_id)
        self.pending = True

    def close(self) -> None:
        self.pending = False
        self.grammar.end(self.id)


class Guides:
    """An engine's grammars. Any thread may call `compile`, and only the step's thread `collect`."""

    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._pool = WorkerPool(tokenizer, vocab_size)
        self._grammars: WeakValueDictionary[tuple[int, Source], _Grammar] = WeakValueDictionary()

    def compile(self, params: GuidedDecodingParams, end_ids: frozenset[int]) -> Guide:
        """Waits for a worker. Requests that hold the same `params` object, as a batch's prompts do, share one."""
        if not hasattr(self._tokenizer, "backend_tokenizer"):
            raise InvalidRequestError(
                "guided decoding needs the bytes of each token, so the model needs a tokenizer.json"
            )
        source = _source_of(params)
        if (grammar := self._grammars.get((id(params), source))) is None:
            grammar = self._grammars[id(params), source] = self._compile(params, source)
        return Guide(grammar, end_ids)

    def collect(self, guides: Iterable[Guide], seconds: float, any_one: bool) -> None:
        """Sends these pending guides' tokens to their workers, and gives them the states that come back.

        It waits up to `seconds`: for the workers that it has just asked, or with `any_one` for the first reply.
        """
        deadline = time.monotonic() + seconds
        busy, awaited = _ask(guides)
        replies = select.poll()
        for descriptor in busy:
            replies.register(descriptor, select.POLLIN)
        while ready := replies.poll(max(deadline - time.monotonic(), 0) * 1000 if awaited or any_one else 0):
            for descriptor, _ in ready:
                replies.unregister(descriptor)
                awaited.discard(descriptor)
                _receive(*busy[descriptor])
            if any_one or not awaited:
                break

    def close(self) -> None:
        self._pool.close()

    def _compile(self, params: GuidedDecodingParams, source: Source) -> _Grammar:
        if find_spec("llguidance") is None:
            raise InvalidRequestError("guided decoding needs llguidance, which is missing; pip install llguidance")
        first, worker = self._pool.compile(source)
        if first.error:
            raise InvalidRequestError(f"{_REFUSAL}: {first.error}")
        return _Grammar(params, source, first, self._pool, worker)


def _ask(guides: Iterable[Guide]) -> tuple[dict[int, tuple[Worker, list[Guide]]], set[int]]:
    """By their descriptors: the workers that are busy, with their guides, and those that were asked just now."""
    by_grammar: dict[_Grammar, list[Guide]] = defaultdict(list)
    for guide in guides:
        by_grammar[guide.grammar].append(guide)
    busy, asked, is_full = {}, set(), False
    for grammar, pending in by_grammar.items():
        if (is_full and not grammar.worker) or not (worker := grammar.open_worker()):
            is_full = True
            continue
        if is_new := not worker.asked:
            try:
                worker.ask({guide.id: guide.token_ids for guide in pending})
            except (OSError, RuntimeError) as error:  # No file descriptor or thread is left.
                worker.close()
                _fail(pending, error)
        if not worker.closed:
            busy[worker.fileno()] = worker, pending
            if is_new:
                asked.add(worker.fileno())
    return busy, asked


def _receive(worker: Worker, guides: list[Guide]) -> None:
    """The reply may be about some of them only."""
    try:
        states = worker.receive()
    except RequestError as error:
        return _fail(guides, error)
    for guide in guides:
        if state := states.get(guide.id):
            guide.state, guide.pending = state, False
            if state.error:
                guide.error = InvalidRequestError(f"{_REFUSAL} past token {len(guide.token_ids):,}: {state.error}")
    return None


def _fail(guides: list[Guide], error: Exception) -> None:
    for guide in guides:
        guide.error, guide.pending = error, False


def _source_of(params: GuidedDecodingParams) -> Source:
    if params.regex is not None:
        source = Source("regex", params.regex)
    elif params.grammar is not None:
        source = Source("grammar", params.grammar)
    else:
        schema = {"type": "object"} if params.json_object else params.json
        try:
            if hasattr(schema, "model_json_schema"):
                schema = schema.model_json_schema()
            source = Source("json", schema if isinstance(schema, str) else json.dumps(schema, ensure_ascii=False))
        except (ValueError, TypeError, RecursionError) as error:
            raise InvalidRequestError(f"{_REFUSAL}: {error}") from error
    if not isinstance(source.text, str):
        raise InvalidRequestError(f"guided decoding's {source.kind} is a {type(source.text).__name__}, not a string")
    if len(source.text) > MAX_SOURCE_CHARACTERS:
        raise InvalidRequestError(
            f"{_REFUSAL}: it has {len(source.text):,} characters but the limit is {MAX_SOURCE_CHARACTERS:,}; shorten it"
        )
    return source
