"""One answer in the making: its tokens, when it ends, and what its caller has not seen yet."""

import random
from bisect import bisect_left
from typing import Any

from tensorrt_llm._torch.distributed.transceiver import Parcel
from tensorrt_llm._torch.kv_cache.prefix import BlockNames
from tensorrt_llm._torch.pyexecutor.detokenizer import Detokenizer
from tensorrt_llm._torch.pyexecutor.request import FinishReason, Request, Token, Update
from tensorrt_llm.errors import RequestError


class Sequence:
    def __init__(self, sequence_id: int, request: Request, index: int, tokenizer: Any) -> None:
        params = request.params
        self.id = sequence_id
        self.request = request
        self.token_ids = list(request.prompt)
        self.cached = 0  # Tokens whose keys and values are in the pool.
        self.finished = False
        self.names: BlockNames | None = None  # If it shares prefixes.
        self.admitted = False  # At any time so far.
        self.followers: list[Sequence] = []  # Its request's other answers, until it has read the prompt for all.
        self.guide = request.guide.copy() if request.guide else None
        # Its own stream of draws, so that a seeded answer does not depend on the rest of the batch.
        self.random = random.Random(None if params.seed is None else f"{params.seed}/{index}")
        self.update = Update(index)
        self.wants_context_logits = params.return_context_logits and index == 0
        # The prompt positions whose logits have been used, or are not needed. Preemption does not reset it.
        self.scored = 0 if self.wants_context_logits or params.prompt_logprobs is not None else len(request.prompt)

        self._tokens: list[Token] = []
        self._sent_tokens = self._sent_text = 0
        self._detokenizer = None
        if tokenizer is not None and (params.detokenize or params.stop):
            prefix = [] if params.exclude_input_from_output else request.prompt
            self._detokenizer = Detokenizer(tokenizer, params, prefix)

    @property
    def generated(self) -> int:
        return len(self.token_ids) - len(self.request.prompt)

    @property
    def uncached(self) -> int:
        return len(self.token_ids) - self.cached

    @property
    def decoding(self) -> bool:
        return self.uncached == 1 and self.generated > 0

    @property
    def scoring(self) -> bool:
        return self.scored < len(self.request.prompt)

    @property
    def parcel(self) -> Parcel | None:
        """What it is to start on, in place of reading its prompt."""
        handoff = self.request.handoff
        return handoff.parcel if handoff and not handoff.sends and not self.generated else None

    @property
    def given_token(self) -> int | None:
        """Its next one, if the context engine has drawn it."""
        given = self.request.handoff.params.first_gen_tokens if self.request.handoff and not self.generated else None
        return given[self.update.index] if given else None

    def catch_up(self, leader: "Sequence") -> None:
        """Takes over what another answer has made of the prompt."""
        self.cached, self.scored, self.admitted = leader.cached, leader.scored, True
        self.update.prompt_logprobs = list(leader.update.prompt_logprobs)

    def append(self, token: Token) -> None:
        params = self.request.params
        self.token_ids.append(token.id)
        is_stop_token = token.id in (params.stop_token_ids or ())
        if not is_stop_token or params.include_stop_str_in_output:
            self._tokens.append(token)
            if self._detokenizer and (stop := self._find_stop(self._detokenizer, token)):
                return self.finish("stop", stop)
        if is_stop_token or token.id in self.request.end_ids:
            return self.finish("stop", token.id if is_stop_token else None)
        if self.guide and self.guide.ends_with(token.id):
            return self.finish("stop")
        if self.generated >= self.request.max_tokens:
            return self.finish("length")
        return None

    def _find_stop(self, detokenizer: Detokenizer, token: Token) -> str | None:
        detokenizer.push(token.id)
        if self.generated <= (self.request.params.min_tokens or 0):
            detokenizer.skip_search()
        stop = detokenizer.cut_at_stop()
        if stop is not None:
            del self._tokens[bisect_left(detokenizer.starts, len(detokenizer.text)) :]
        return stop

    def finish(self, reason: FinishReason, stop_reason: int | str | None = None) -> None:
        self.finished = True
        self.update.finish_reason, self.update.stop_reason = reason, stop_reason
        if self._detokenizer:
            self._detokenizer.flush()

    def fail(self, cause: BaseException) -> None:
        self.finished = True
        self.update.error = RequestError(f"request {self.request.id} failed: {type(cause).__name__}: {cause}")
        self.update.error.__cause__ = cause

    def send(self) -> None:
        """Delivers what is new and can no longer be taken back."""
        update, tokens = self.update, len(self._tokens)
        if self._detokenizer:
            text = len(self._detokenizer.text) if self.finished else self._detokenizer.settled()
            if self.request.params.stop and not self.finished:
                tokens = bisect_left(self._detokenizer.starts, text)
            if self.request.params.detokenize:
                update.text, self._sent_text = self._detokenizer.text[self._sent_text : text], text
        update.tokens, self._sent_tokens = self._tokens[self._sent_tokens : tokens], tokens
        if update.tokens or update.text or self.finished:
            self.update = Update(update.index)
            self.request.deliver(update)
