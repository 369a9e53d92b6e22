"""Penalties and bans on the next token. What a step costs does not grow with the length of the history."""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from tensorrt_llm._torch.kernels.cuda import runtime
from tensorrt_llm.config.sampling_params import SamplingParams

_NO_COUNTS = torch.empty(0, 2, dtype=torch.long)


def _counts_of(token_ids: list[int]) -> Tensor:
    """As `TokenCounts.as_tensor`."""
    return torch.stack(torch.tensor(token_ids, dtype=torch.long).unique(return_counts=True), 1)


def _id_tensor(token_ids: Iterable[int]) -> Tensor:
    return torch.tensor(list(set(token_ids)), dtype=torch.long)


class Penalties:
    """A request's, prepared once on its caller's thread and shared by its answers."""

    def __init__(
        self, params: SamplingParams, prompt: list[int], bad_words: Iterable[Sequence[int]], endings: Iterable[int]
    ) -> None:
        """`endings` are the tokens that end an answer."""
        self._params = params
        self._in_prompt = _id_tensor(prompt) if params.repetition_penalty not in (None, 1) else None
        ignored = params.prompt_ignore_length
        self._prompt_counts = _NO_COUNTS if ignored is None else _counts_of(prompt[max(0, ignored) :])
        self._endings = _id_tensor(endings) if params.min_tokens else None
        last_tokens = defaultdict(list)
        for *beginning, last in bad_words:
            last_tokens[tuple(beginning)].append(last)
        self._banned_after = {beginning: _id_tensor(token_ids) for beginning, token_ids in last_tokens.items()}
        self._lengths = {len(beginning) for beginning in last_tokens}

    def apply(self, logits: Tensor, history: Sequence[int], counts: "TokenCounts") -> Tensor:
        """logits: [vocab], which stay as they are. `history` is the prompt and the answer, `counts` the answer's."""
        params, device = self._params, logits.device
        if self._in_prompt is not None:
            seen = runtime.upload(torch.cat([self._in_prompt, counts.as_tensor()[:, 0]]), device)
            logits = logits.index_put((seen,), logits[seen] * (params.repetition_penalty or 1) ** -logits[seen].sign())
        if params.presence_penalty or params.frequency_penalty:
            seen, times = runtime.upload(torch.cat([self._prompt_counts, counts.as_tensor()]), device).unbind(1)
            times = torch.zeros_like(logits).index_add_(0, seen, times.to(logits.dtype))
            logits = logits - times * (params.frequency_penalty or 0) - times.sign() * (params.presence_penalty or 0)
        recent = (tuple(history[len(history) - length :]) for length in self._lengths if length <= len(history))
        banned = [self._banned_after[each] for each in recent if each in self._banned_after]
        if self._endings is not None and counts.total < (params.min_tokens or 0):
            banned.append(self._endings)
        return logits.index_fill(0, runtime.upload(torch.cat(banned), device), -math.inf) if banned else logits


class TokenCounts:
    """How often each token is in one answer."""

    def __init__(self) -> None:
        self.total = 0
        self._pairs = array("q")  # Token id, count, token id, count...
        self._index: dict[int, int] = {}  # Of each token's count.

    def add(self, token_id: int) -> None:
        if token_id not in self._index:
            self._pairs.extend((token_id, 0))
            self._index[token_id] = len(self._pairs) - 1
        self._pairs[self._index[token_id]] += 1
        self.total += 1

    def as_tensor(self) -> Tensor:
        """[distinct tokens, 2]: each one's id and count."""
        if not self._pairs:
            return _NO_COUNTS
        return torch.frombuffer(self._pairs[:], dtype=torch.long).view(-1, 2)
