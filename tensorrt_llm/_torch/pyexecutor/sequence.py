"""One answer in the making: its tokens, when it ends, and what its caller has not seen yet."""

import random
import traceback
from array import array
from collections.abc import Callable, MutableSequence

from tensorrt_llm._torch.disaggregated.transceiver import Parcel
from tensorrt_llm._torch.kv_cache.prefix import BlockNames
from tensorrt_llm._torch.sampling.detokenizer import Detokenizer
from tensorrt_llm._torch.sampling.penalties import TokenCounts
from tensorrt_llm._torch.pyexecutor.request import FinishReason, Request, Token, Update
from tensorrt_llm.errors import InvalidRequestError, RequestError


class Sequence:
    def __init__(self, sequence_id: int, request: Request, index: int, submission: int) -> None:
        params = request.params
        self.id = sequence_id
        self.request = request
        self.submission = submission  # The same for requests that came in one call.
        # Packed, since each of a request's answers has a copy. The others make theirs in `catch_up`.
        self.token_ids: MutableSequence[int] = array("i", request.prompt) if index == 0 else request.prompt
        self.counts = TokenCounts()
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
        self._detokenizer = request.detokenizer.branch(request.stop_strings) if request.detokenizer else None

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
    def paused(self) -> bool:
        """It waits for its grammar's worker, and takes no step."""
        return self.guide is not None and self.guide.pending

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
        self.token_ids = leader.token_ids[:]
        self.names = leader.names.branch(self.token_ids) if leader.names else None
        self.update.prompt_logprobs = list(leader.update.prompt_logprobs)

    def append(self, token: Token) -> None:
        request = self.request
        self.token_ids.append(token.id)
        self.counts.add(token.id)
        is_stop_token = token.id in request.stop_ids
        if not is_stop_token or request.params.include_stop_str_in_output:
            self._tokens.append(token)
            if self._detokenizer and (stop := self._add_text(self._detokenizer, token)):
                return self.finish("stop", stop)
        if is_stop_token or token.id in request.end_ids:
            return self.finish("stop", token.id if is_stop_token else None)
        return self.guide.take(token.id) if self.guide else self._end_at_length()

    def resume(self, fail: Callable[["Sequence", BaseException], None]) -> None:
        """Once its grammar has said what may follow the last token."""
        assert self.guide
        if self.guide.error:
            fail(self, self.guide.error)
        elif not self.guide.state.complete:
            self._end_at_length()
        elif self.generated < (least := self.request.params.min_tokens or 0):
            problem = f"guided decoding allows nothing after token {self.generated:,} but min_tokens is {least:,}"
            fail(self, InvalidRequestError(f"{problem}; lower min_tokens, or let the grammar go on"))
        else:
            self.finish("stop")

    def _end_at_length(self) -> None:
        if self.generated >= self.request.max_tokens:
            self.finish("length")

    def _add_text(self, detokenizer: Detokenizer, token: Token) -> str | None:
        """Returns the stop string that ends the answer here, if one does."""
        request, params = self.request, self.request.params
        # A grammar allows an end token only after its last character, so that token's text would not match it.
        beyond_grammar = bool(self.guide) and token.id in request.end_ids and params.skip_special_tokens
        token.span, match = detokenizer.push(token.id, hide=beyond_grammar), detokenizer.match
        if match is None or self.generated <= (params.min_tokens or 0):
            return None
        detokenizer.cut(match.end if params.include_stop_str_in_output else match.start)
        while not params.include_stop_str_in_output and self._tokens and self._tokens[-1].span.start >= match.start:
            self._tokens.pop()
        return match.stop

    def _end(self) -> None:
        self.finished = True
        if self.guide:
            self.guide.close()

    def finish(self, reason: FinishReason, stop_reason: int | str | None = None) -> None:
        self._end()
        self.update.finish_reason, self.update.stop_reason = reason, stop_reason
        if self._detokenizer:
            self._detokenizer.flush()

    def fail(self, cause: BaseException) -> None:
        self._end()
        if isinstance(cause, InvalidRequestError):
            self.update.error = InvalidRequestError(f"request {self.request.id} failed: {cause}")
        else:  # Unlike str, this copes with an exception that cannot print itself.
            description = "".join(traceback.format_exception_only(cause)).strip()
            self.update.error = RequestError(f"request {self.request.id} failed: {description}")
        self.update.error.__cause__ = cause

    def send(self) -> None:
        """Delivers what is new and can no longer be taken back."""
        update, tokens = self.update, len(self._tokens)
        if self._detokenizer:
            text = len(self._detokenizer.text) if self.finished else self._detokenizer.settled()
            if self.request.params.stop and not self.finished:
                while tokens > self._sent_tokens and self._tokens[tokens - 1].span.start >= text:
                    tokens -= 1
            if self.request.params.detokenize:
                update.text, self._sent_text = self._detokenizer.text[self._sent_text : text], text
        update.tokens, self._sent_tokens = self._tokens[self._sent_tokens : tokens], tokens
        if update.tokens or update.text or self.finished:
            update.generated, self.update = self.generated, Update(update.index)
            self.request.deliver(update)
