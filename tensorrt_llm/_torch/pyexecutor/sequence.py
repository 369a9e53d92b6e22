"""One completion of a request: its tokens, when it ends, and what its caller has not seen yet."""

import traceback
from array import array
from collections.abc import Callable, MutableSequence

from tensorrt_llm._torch.kv_cache.allocation import Allocation
from tensorrt_llm._torch.kv_cache.prefix import BlockHashes
from tensorrt_llm._torch.pyexecutor.request import FinishReason, Request, Update
from tensorrt_llm._torch.sampling.detokenizer import Detokenizer
from tensorrt_llm._torch.sampling.state import SamplingState, TokenDetails
from tensorrt_llm.errors import InvalidRequestError, RequestError


class Sequence:
    # While it runs.
    allocation: Allocation
    table_row: int
    adapter_slot: int

    def __init__(self, sequence_id: int, request: Request, index: int, submission: int) -> None:
        params = request.params
        self.id = sequence_id
        self.request = request
        self.submission = submission  # The same for requests that came in one call.
        # Packed, since each of a request's sequences has a copy. The others make theirs in `inherit`.
        self.token_ids: MutableSequence[int] = array("i", request.prompt) if index == 0 else request.prompt
        self.prompt_length = len(request.prompt)
        self.position_shift = request.images.shift if request.images else 0
        self.max_length = self.prompt_length + request.max_tokens
        # The tokens that the model is to read. It counts one that is still on the device, and never the very last.
        self.length = self.prompt_length
        self.finished = False
        self.streamed = 0  # What it had generated when its stream was last looked at.
        self.hashes: BlockHashes | None = None  # If it shares prefixes.
        self.admitted = False  # At any time so far.
        self.children: list[Sequence] = []  # Its request's other sequences, until it has prefilled the prompt for all.
        self.guide = request.guide.copy() if request.guide else None
        self.sampling = SamplingState(request.id, index, params, self.token_ids, request.penalties, self.guide)
        self.update = Update(index)
        self.wants_context_logits = params.return_context_logits and index == 0
        # The prompt positions whose logits have been used, or are not needed. Preemption does not reset it.
        self.scored = 0 if self.wants_context_logits or params.prompt_logprobs is not None else self.prompt_length

        self._shown = 0  # The generated tokens that the caller gets. A stop may cut off the last ones.
        self._spans: list[range] = []
        self._details: list[TokenDetails] = []
        self._sent_tokens = self._sent_text = 0
        self._detokenizer = request.detokenizer.branch(request.stop_strings) if request.detokenizer else None

    @property
    def generated(self) -> int:
        return len(self.token_ids) - self.prompt_length

    @property
    def paused(self) -> bool:
        """It waits for its grammar's worker, and takes no step."""
        return self.guide is not None and self.guide.pending

    @property
    def scoring(self) -> bool:
        return self.scored < self.prompt_length

    def inherit(self, parent: "Sequence") -> None:
        """Takes over what another sequence has made of the prompt."""
        self.scored, self.admitted = parent.scored, True
        self.token_ids = self.sampling.token_ids = parent.token_ids[:]
        self.hashes = parent.hashes.branch(self.token_ids) if parent.hashes else None
        self.update.prompt_logprobs = list(parent.update.prompt_logprobs)

    def append(self, token_id: int, details: TokenDetails | None) -> None:
        request = self.request
        self.token_ids.append(token_id)
        if details:
            self._details.append(details)
            if details.prompt_logprobs is not None:
                self.update.prompt_logprobs.append(details.prompt_logprobs)
        is_stop_token = token_id in request.stop_ids
        if not is_stop_token or request.params.include_stop_str_in_output:
            self._shown += 1
            if self._detokenizer and (stop := self._add_text(self._detokenizer, token_id)):
                return self.finish("stop", stop)
        if is_stop_token or token_id in request.end_ids:
            return self.finish("stop", token_id if is_stop_token else None)
        return self.guide.take(token_id) if self.guide else self._end_at_length()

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
        if len(self.token_ids) >= self.max_length:
            self.finish("length")

    def _add_text(self, detokenizer: Detokenizer, token_id: int) -> str | None:
        """Returns the stop string that ends the completion here, if one does."""
        request, params = self.request, self.request.params
        # A grammar allows an end token only after its last character, so that token's text would not match it.
        beyond_grammar = bool(self.guide) and token_id in request.end_ids and params.skip_special_tokens
        self._spans.append(detokenizer.push(token_id, hide=beyond_grammar))
        match = detokenizer.match
        if match is None or self.generated <= (params.min_tokens or 0):
            return None
        detokenizer.cut(match.end if params.include_stop_str_in_output else match.start)
        while (
            not params.include_stop_str_in_output and self._shown and self._spans[self._shown - 1].start >= match.start
        ):
            self._shown -= 1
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
        update, tokens = self.update, self._shown
        if self._detokenizer:
            text = len(self._detokenizer.text) if self.finished else self._detokenizer.settled()
            if self.request.params.stop and not self.finished:
                while tokens > self._sent_tokens and self._spans[tokens - 1].start >= text:
                    tokens -= 1
            if self.request.params.detokenize:
                update.text, self._sent_text = self._detokenizer.text[self._sent_text : text], text
        first, self._sent_tokens = self._sent_tokens, tokens
        update.token_ids = list(self.token_ids[self.prompt_length + first : self.prompt_length + tokens])
        update.spans, update.details = self._spans[first:tokens], self._details[first:tokens]
        if update.token_ids or update.text or self.finished:
            update.generated, self.update = self.generated, Update(update.index)
            self.request.deliver(update)
