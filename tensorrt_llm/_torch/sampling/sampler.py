"""From a step's logits to each sequence's next token and log probabilities. A failure ends only its own request."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from tensorrt_llm._torch.kernels.cuda import runtime
from tensorrt_llm._torch.sampling.draw import Draw, choose_tokens
from tensorrt_llm._torch.sampling.logit_bias import LogitBias
from tensorrt_llm._torch.sampling.logprobs import PackedPosition, Position, position_of
from tensorrt_llm._torch.pyexecutor.request import Token
from tensorrt_llm._torch.pyexecutor.sequence import Sequence
from tensorrt_llm.config.sampling_params import as_list
from tensorrt_llm.errors import GpuError, InvalidRequestError

GPU_ERRORS = (GpuError, torch.AcceleratorError)  # A GPU stays in error, so these are no one request's.
_LOGITS_AT_ONCE = 2**23  # Bounds the memory of their copies, and of the float64 weights.

Fail = Callable[[Sequence, BaseException], None]
T = TypeVar("T")
R = TypeVar("R")


class _Row(NamedTuple):
    logits: Tensor  # [vocab]
    target: int
    top: int  # How many of the likeliest tokens to list beside it.
    packed: bool


@contextmanager
def _failing_only(sequence: Sequence, fail: Fail) -> Iterator[None]:
    try:
        yield
    except GPU_ERRORS:
        raise
    except BaseException as error:  # noqa: BLE001 - this runs users' code, and its request gets the error.
        fail(sequence, error)


def _rows_at_once(logits: Tensor) -> int:
    return max(1, _LOGITS_AT_ONCE // logits.shape[-1])


def score_prompt(sequence: Sequence, logits: Tensor, fail: Fail) -> None:
    """logits: [rows, vocab], of the cached positions that are not yet scored.

    The prompt's last position scores the first generated token, so each answer does that one when it samples.
    """
    request, top = sequence.request, sequence.request.params.prompt_logprobs
    packed, rows = request.params._packs_logprobs, _rows_at_once(logits)
    with _failing_only(sequence, fail):
        targets = request.prompt[sequence.scored + 1 : sequence.cached + 1]
        for at in range(0, len(targets), rows) if top is not None else ():
            some = targets[at : at + rows]
            sequence.update.prompt_logprobs += _logprobs(logits[at : at + len(some)], some, top or 0, packed)
        if sequence.wants_context_logits:
            sequence.update.context_logits.append(logits.to("cpu", copy=True))
        sequence.scored = sequence.cached


def sample(logits: dict[Sequence, Tensor], fail: Fail) -> None:
    """Gives each sequence its next token. logits: [vocab] each, which stay as they are."""
    sequences = list(logits)
    rows = _rows_at_once(logits[sequences[0]]) if sequences else 1
    for at in range(0, len(sequences), rows):
        processed, draws = {}, {}
        for sequence in sequences[at : at + rows]:
            with _failing_only(sequence, fail):
                processed[sequence] = _processed(sequence, logits[sequence])
                scores = _constrained(sequence, processed[sequence])
                draws[sequence] = Draw(scores, sequence.request.params, sequence.random.random())
        token_ids = {}
        for sequence, choice in _together(choose_tokens, draws, fail).items():
            with _failing_only(sequence, fail):
                token_ids[sequence] = _checked(sequence, *choice)
        _append(token_ids, logits, processed, fail)


def _append(
    token_ids: dict[Sequence, int], logits: dict[Sequence, Tensor], processed: dict[Sequence, Tensor], fail: Fail
) -> None:
    """A first token is also the last entry of its prompt's logprobs, which come from the unprocessed logits."""
    of_prompts, of_answers = {}, {}
    for sequence, token_id in token_ids.items():
        params = sequence.request.params
        if params.prompt_logprobs is not None and not sequence.generated:
            of_prompts[sequence] = _Row(logits[sequence], token_id, params.prompt_logprobs, params._packs_logprobs)
        if params.logprobs is not None or (params.best_of or 1) > 1:
            of_answers[sequence] = _Row(processed[sequence], token_id, params.logprobs or 0, params._packs_logprobs)
    for sequence, position in _together(_logprobs_of_rows, of_prompts, fail).items():
        sequence.update.prompt_logprobs.append(position)
    positions = _together(_logprobs_of_rows, of_answers, fail)
    for sequence, token_id in token_ids.items():
        if not sequence.finished:
            with _failing_only(sequence, fail):
                sequence.append(_token(sequence, processed[sequence], token_id, positions.get(sequence)))


def _together(function: Callable[[list[T]], list[R]], items: dict[Sequence, T], fail: Fail) -> dict[Sequence, R]:
    """One call for all, since each torch call waits for the GIL or a GPU. If it fails, one for each finds the fault."""
    try:
        return dict(zip(items, function(list(items.values())), strict=True))
    except GPU_ERRORS:
        raise
    except Exception:  # noqa: BLE001 - it is raised again below, for the request that caused it.
        results = {}
        for sequence, item in items.items():
            with _failing_only(sequence, fail):
                (results[sequence],) = function([item])
        return results


def _processed(sequence: Sequence, logits: Tensor) -> Tensor:
    """Log probabilities and logits are reported after the logits processors, and before all else."""
    if not (processors := as_list(sequence.request.params.logits_processor)):
        return logits
    logits, gpu = logits.clone(), runtime.gpu_index(logits.device)
    stream = None if gpu is None else runtime.current_stream(gpu)
    for processor in processors:
        history = [] if isinstance(processor, LogitBias) else [list(sequence.token_ids)]
        processor(sequence.request.id, logits.view(1, 1, -1), history, stream, None)
    return logits


def _constrained(sequence: Sequence, logits: Tensor) -> Tensor:
    logits = sequence.request.penalties.apply(logits, sequence.token_ids, sequence.counts)
    return sequence.guide.masked(logits) if sequence.guide else logits


def _checked(sequence: Sequence, token_id: int, best_score: float) -> int:
    if best_score == -math.inf:
        raise InvalidRequestError(
            "every token is ruled out by bad words, min_tokens, guided decoding or a logits processor; loosen one"
        )
    if not math.isfinite(best_score):
        raise ValueError(
            "the logits hold NaN or infinity; if values overflow float16, try dtype='bfloat16' or 'float32' for the "
            "model, and KvCacheConfig(dtype='bfloat16') for the cache"
        )
    return token_id if sequence.given_token is None else sequence.given_token


def _token(sequence: Sequence, logits: Tensor, token_id: int, logprobs: Position | None) -> Token:
    params = sequence.request.params
    return Token(
        token_id,
        logprobs[token_id].logprob if logprobs else None,
        logprobs if params.logprobs is not None else None,
        logits.to("cpu", copy=True) if params.return_generation_logits else None,
    )


def _logprobs_of_rows(rows: list[_Row]) -> list[Position]:
    results: dict[int, Position] = {}
    for kind in {(row.top, row.packed) for row in rows}:
        group = {at: row for at, row in enumerate(rows) if (row.top, row.packed) == kind}
        logits, targets = torch.stack([row.logits for row in group.values()]), [row.target for row in group.values()]
        results.update(zip(group, _logprobs(logits, targets, *kind), strict=True))
    return [results[at] for at in range(len(rows))]


def _logprobs(logits: Tensor, targets: list[int], top: int, packed: bool) -> list[Position]:
    """For each row of logits: its target token first, then the `top` likeliest."""
    logprobs = logits.log_softmax(-1)
    chosen = logprobs.gather(1, torch.tensor(targets, device=logits.device)[:, None])
    ranks = (logprobs > chosen).sum(-1) + 1
    best = logprobs.topk(min(top, logits.shape[1]))
    columns = targets, chosen[:, 0].tolist(), ranks.tolist(), best.indices.tolist(), best.values.tolist()
    return list(map(PackedPosition if packed else position_of, *columns))
