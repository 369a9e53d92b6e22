"""From a step's logits to each sequence's next token and log probabilities. A failure ends only its own request."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from tensorrt_llm._torch.kernels.cuda import runtime
from tensorrt_llm._torch.pyexecutor.draw import Draw, choose_tokens
from tensorrt_llm._torch.pyexecutor.request import Logprob, Token
from tensorrt_llm._torch.pyexecutor.sequence import Sequence
from tensorrt_llm.config.sampling_params import as_list
from tensorrt_llm.errors import GpuError, InvalidRequestError

GPU_ERRORS = (GpuError, torch.AcceleratorError)  # A GPU stays in error, so these are no one request's.
_ROWS_AT_ONCE = 64  # Bounds the memory of the copies of logits, and of the float64 weights.

Fail = Callable[[Sequence, BaseException], None]


@contextmanager
def _failing_only(sequence: Sequence, fail: Fail) -> Iterator[None]:
    try:
        yield
    except GPU_ERRORS:
        raise
    except BaseException as error:  # noqa: BLE001 - this runs users' code, and its request gets the error.
        fail(sequence, error)


def score_prompt(sequence: Sequence, logits: Tensor, fail: Fail) -> None:
    """logits: [rows, vocab], of the cached positions that are not yet scored.

    The prompt's last position scores the first generated token, so each answer does that one when it samples.
    """
    request, top = sequence.request, sequence.request.params.prompt_logprobs
    with _failing_only(sequence, fail):
        targets = request.prompt[sequence.scored + 1 : sequence.cached + 1]
        for at in range(0, len(targets), _ROWS_AT_ONCE) if top is not None else ():
            some = targets[at : at + _ROWS_AT_ONCE]
            sequence.update.prompt_logprobs += _logprobs(logits[at : at + len(some)], some, top or 0)
        if sequence.wants_context_logits:
            sequence.update.context_logits.append(logits.to("cpu", copy=True))
        sequence.scored = sequence.cached


def sample(logits: dict[Sequence, Tensor], fail: Fail) -> None:
    """Gives each sequence its next token. logits: [vocab] each, which stay as they are."""
    sequences = list(logits)
    for at in range(0, len(sequences), _ROWS_AT_ONCE):
        processed, draws = {}, {}
        for sequence in sequences[at : at + _ROWS_AT_ONCE]:
            with _failing_only(sequence, fail):
                processed[sequence] = _processed(sequence, logits[sequence])
                scores = _constrained(sequence, processed[sequence])
                draws[sequence] = Draw(scores, sequence.request.params, sequence.random.random())
        for sequence, choice in _choose(draws, fail).items():
            with _failing_only(sequence, fail):
                token, top = _token(sequence, processed[sequence], *choice), sequence.request.params.prompt_logprobs
                if top is not None and not sequence.generated:
                    sequence.update.prompt_logprobs += _logprobs(logits[sequence][None], [token.id], top)
                sequence.append(token)


def _choose(draws: dict[Sequence, Draw], fail: Fail) -> dict[Sequence, tuple[int, float]]:
    """All are drawn together. If that fails, each is drawn alone, to find those at fault."""
    try:
        return dict(zip(draws, choose_tokens(list(draws.values())), strict=True))
    except GPU_ERRORS:
        raise
    except Exception:  # noqa: BLE001 - it is raised again below, for the request that caused it.
        choices = {}
        for sequence, draw in draws.items():
            with _failing_only(sequence, fail):
                (choices[sequence],) = choose_tokens([draw])
        return choices


def _processed(sequence: Sequence, logits: Tensor) -> Tensor:
    """Log probabilities and logits are reported after the logits processors, and before all else."""
    if not (processors := as_list(sequence.request.params.logits_processor)):
        return logits
    logits, gpu = logits.clone(), runtime.gpu_index(logits.device)
    stream = None if gpu is None else runtime.current_stream(gpu)
    for processor in processors:
        processor(sequence.request.id, logits.view(1, 1, -1), [list(sequence.token_ids)], stream, None)
    return logits


def _constrained(sequence: Sequence, logits: Tensor) -> Tensor:
    logits = sequence.request.penalties.apply(logits, sequence.token_ids, sequence.counts)
    return sequence.guide.masked(logits) if sequence.guide else logits


def _token(sequence: Sequence, logits: Tensor, token_id: int, best_score: float) -> Token:
    params = sequence.request.params
    if best_score == -math.inf:
        raise InvalidRequestError(
            "every token is ruled out by bad words, min_tokens, guided decoding or a logits processor; loosen one"
        )
    if not math.isfinite(best_score):
        raise ValueError(
            "the logits hold NaN or infinity; if values overflow float16, try dtype='bfloat16' or 'float32' for the "
            "model, and KvCacheConfig(dtype='bfloat16') for the cache"
        )
    token_id, logprobs = token_id if sequence.given_token is None else sequence.given_token, None
    if params.logprobs is not None or (params.best_of or 1) > 1:
        (logprobs,) = _logprobs(logits[None], [token_id], params.logprobs or 0)
    return Token(
        token_id,
        logprobs[token_id].logprob if logprobs else None,
        logprobs if params.logprobs is not None else None,
        logits.to("cpu", copy=True) if params.return_generation_logits else None,
    )


def _logprobs(logits: Tensor, targets: list[int], top: int) -> list[dict[int, Logprob]]:
    """For each row of logits: its target token first, then the `top` likeliest."""
    logprobs = logits.log_softmax(-1)
    chosen = logprobs.gather(1, torch.tensor(targets, device=logits.device)[:, None])
    ranks = (logprobs > chosen).sum(-1) + 1
    best = logprobs.topk(min(top, logits.shape[1]))
    rows = []
    for target, logprob, rank, values, token_ids in zip(
        targets, chosen[:, 0].tolist(), ranks.tolist(), best.values.tolist(), best.indices.tolist(), strict=True
    ):
        likeliest = {
            i: Logprob(value, place) for place, (i, value) in enumerate(zip(token_ids, values, strict=True), 1)
        }
        rows.append({target: Logprob(logprob, rank)} | likeliest)
    return rows
