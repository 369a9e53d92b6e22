"""From a step's logits to each sequence's next token and log probabilities."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from tensorrt_llm._torch.kernels.cuda import runtime
from tensorrt_llm._torch.pyexecutor.draw import Ballot, choose_tokens
from tensorrt_llm._torch.pyexecutor.request import Logprob, Token
from tensorrt_llm._torch.pyexecutor.sequence import Sequence
from tensorrt_llm.config.sampling_params import as_list


def advance(sequences: list[Sequence], logits: list[Tensor], fail: Callable[[Sequence, BaseException], None]) -> None:
    """logits: for each sequence [rows, vocab], of its last cached positions. It may edit them."""

    @contextmanager
    def alone(sequence: Sequence) -> Iterator[None]:
        try:
            yield
        except BaseException as error:  # noqa: BLE001 - this runs users' code, and its request gets the error.
            fail(sequence, error)

    processed, ballots = {}, {}
    for sequence, rows in zip(sequences, logits, strict=True):
        if len(rows) and sequence.uncached == 0:
            with alone(sequence):
                last = processed[sequence] = _processed(sequence, rows[-1].clone() if sequence.scoring else rows[-1])
                ballots[sequence] = Ballot(
                    _penalized(sequence, last), sequence.request.params, sequence.random.random()
                )
    choices = dict(zip(ballots, choose_tokens(list(ballots.values())), strict=True))
    for sequence, rows in zip(sequences, logits, strict=True):
        if len(rows) and not sequence.finished:
            with alone(sequence):
                token = _token(sequence, processed[sequence], *choices[sequence]) if sequence in choices else None
                if sequence.scoring:
                    _score_prompt(sequence, rows, token)
                if token:
                    sequence.append(token)


def _score_prompt(sequence: Sequence, logits: Tensor, token: Token | None) -> None:
    request = sequence.request
    if request.params.prompt_logprobs is not None:
        targets = request.prompt[sequence.scored + 1 : sequence.cached + 1] + ([token.id] if token else [])
        sequence.update.prompt_logprobs += _logprobs(logits, targets, request.params.prompt_logprobs)
    if sequence.wants_context_logits:
        sequence.update.context_logits.append(logits.to("cpu", copy=True))
    sequence.scored = sequence.cached


def _processed(sequence: Sequence, logits: Tensor) -> Tensor:
    """Log probabilities and logits are reported after the logits processors, and before all else."""
    for processor in as_list(sequence.request.params.logits_processor):
        gpu = runtime.gpu_index(logits.device)
        stream = None if gpu is None else runtime.current_stream(gpu)
        processor(sequence.request.id, logits.view(1, 1, -1), [list(sequence.token_ids)], stream, None)
    return logits


def _token(sequence: Sequence, logits: Tensor, token_id: int, best_score: float) -> Token:
    params = sequence.request.params
    if not math.isfinite(best_score):
        raise ValueError(
            "every token is ruled out by bad words, min_tokens, guided decoding or a logits processor"
            if best_score < 0
            else "the logits hold NaN or infinity; if the model overflows, try dtype='bfloat16' or 'float32'"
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


def _penalized(sequence: Sequence, logits: Tensor) -> Tensor:
    request, params, history = sequence.request, sequence.request.params, sequence.token_ids

    def ids(token_ids: list[int]) -> Tensor:
        return runtime.upload(torch.tensor(token_ids, dtype=torch.long), logits.device)

    if params.repetition_penalty not in (None, 1):
        seen = ids(history)
        logits = logits.index_put((seen,), logits[seen] * params.repetition_penalty ** -logits[seen].sign())
    if params.presence_penalty or params.frequency_penalty:
        counts = ids(history[len(request.prompt) :]).bincount(minlength=len(logits))
        logits = logits - counts * (params.frequency_penalty or 0) - (counts > 0) * (params.presence_penalty or 0)
    banned = [word[-1] for word in request.bad_words if len(word) == 1 or history[1 - len(word) :] == word[:-1]]
    if sequence.guide:
        logits = sequence.guide.masked(logits)
    if sequence.generated < (params.min_tokens or 0):
        banned += [*request.end_ids, *(params.stop_token_ids or ())]
    return logits.index_fill(0, ids(banned), -math.inf) if banned else logits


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
