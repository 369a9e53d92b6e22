"""From a sequence's logits to its next token and its log probabilities."""

import math

import torch
from torch import Tensor

from tensorrt_llm._torch.pyexecutor.request import Logprob, Token
from tensorrt_llm._torch.pyexecutor.sequence import Sequence
from tensorrt_llm.config.sampling_params import SamplingParams, as_list


def advance(sequence: Sequence, logits: Tensor) -> None:
    """logits: [rows, vocab], of the sequence's last cached positions. It may edit them."""
    request = sequence.request
    if not len(logits):
        return
    token = None
    scoring = sequence.scored < len(request.prompt)
    if sequence.uncached == 0:
        token = _next_token(sequence, logits[-1].clone() if scoring else logits[-1])
    if scoring:
        if request.params.prompt_logprobs is not None:
            targets = request.prompt[sequence.scored + 1 : sequence.cached + 1] + ([token.id] if token else [])
            sequence.update.prompt_logprobs += _logprobs(logits, targets, request.params.prompt_logprobs)
        if sequence.wants_context_logits:
            sequence.update.context_logits.append(logits.to("cpu", copy=True))
        sequence.scored = sequence.cached
    if token:
        sequence.append(token)


def _next_token(sequence: Sequence, logits: Tensor) -> Token:
    """Log probabilities and logits are reported after the logits processors, and before all else."""
    params = sequence.request.params
    for processor in as_list(params.logits_processor):
        processor(sequence.request.id, logits.view(1, 1, -1), [list(sequence.token_ids)], None, None)

    scores = _penalized(sequence, logits)
    best, best_id = scores.max(0)
    if not math.isfinite(best):
        raise ValueError(
            "every token is ruled out by bad words, min_tokens or a logits processor"
            if best < 0
            else "the logits hold NaN or infinity; if the model overflows, try dtype='bfloat16' or 'float32'"
        )
    token_id = int(best_id) if params._greedy else _draw(scores - best, params, sequence.random.random())

    logprobs = None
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
        return torch.tensor(token_ids, dtype=torch.long, device=logits.device)

    if params.repetition_penalty not in (None, 1):
        seen = ids(history)
        logits = logits.index_put((seen,), logits[seen] * params.repetition_penalty ** -logits[seen].sign())
    if params.presence_penalty or params.frequency_penalty:
        counts = ids(history[len(request.prompt) :]).bincount(minlength=len(logits))
        logits = logits - counts * (params.frequency_penalty or 0) - (counts > 0) * (params.presence_penalty or 0)
    banned = [word[-1] for word in request.bad_words if len(word) == 1 or history[1 - len(word) :] == word[:-1]]
    if sequence.generated < (params.min_tokens or 0):
        banned += [*request.end_ids, *(params.stop_token_ids or ())]
    return logits.index_fill(0, ids(banned), -math.inf) if banned else logits


def _draw(scores: Tensor, params: SamplingParams, uniform: float) -> int:
    """scores: [vocab], at most 0. Applies temperature, top_k, top_p and min_p, in that order."""
    weights = (scores.double() / (params.temperature or 1)).exp()
    candidates = None
    if params.top_k and params.top_k < len(weights):
        weights, candidates = weights.topk(params.top_k)
    if params.top_p is not None and params.top_p < 1:
        total = weights.sum()
        if candidates is None:
            # Lighter tokens together weigh less than 1 - top_p, so only the others need sorting.
            weights, candidates = weights.topk(int((weights >= (1 - params.top_p) * total / len(weights)).sum()))
        weights = weights * (weights.cumsum(0) - weights < params.top_p * total)
    if params.min_p:
        weights = weights * (weights >= params.min_p)
    totals = weights.cumsum(0)
    index = int(torch.searchsorted(totals, (1 - uniform) * totals[-1]))
    return index if candidates is None else int(candidates[index])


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
