"""A parser beside a running reply: for its caller, for its stop strings, and for the budget of its reasoning."""

from bisect import bisect_left
from collections.abc import Sequence

from torch import Tensor

from tensorrt_llm._torch.sampling.vocabulary import Vocabulary
from tensorrt_llm.llmapi.chat.conventions import texts_of
from tensorrt_llm.llmapi.chat.events import Event, Text
from tensorrt_llm.llmapi.chat.parser import ReplyFormat, ReplyParser
from tensorrt_llm.llmapi.outputs import CompletionOutput

_SLACK = 16
_DECISIVE = 1e4  # Added to a logit. A grammar's mask still wins.


class ReplyReader:
    """Turns one answer into events as it grows."""

    def __init__(self, reply: ReplyFormat, vocabulary: Vocabulary, answer: CompletionOutput) -> None:
        self.parser, self._vocabulary, self._answer = ReplyParser(reply), vocabulary, answer
        self._tokens = self._characters = 0  # Those that have been read.

    def read(self) -> list[Event]:
        answer, events = self._answer, []
        end = len(answer.text)
        for at in range(self._tokens, len(answer._spans)):
            span, token_id = answer._spans[at], answer.token_ids[at]
            if span and self._vocabulary.is_special(token_id):
                start = max(span.start, span.stop - len(self._vocabulary.bytes_of(token_id).decode(errors="replace")))
                if span.stop > end:  # A stop string holds back a part of it, or has cut it.
                    end = end if answer.finish_reason else min(end, start)
                    break
                events += self._feed(start) + self._feed(span.stop, is_special=True)
            self._tokens = at + 1
        return events + self._feed(end) + (self.parser.finish() if answer.finish_reason else [])

    def _feed(self, end: int, is_special: bool = False) -> list[Event]:
        start, self._characters = self._characters, max(end, self._characters)
        return self.parser.feed(self._answer.text[start:end], is_special)

    @property
    def reasoning_tokens(self) -> int:
        def before(index: int) -> int:
            return bisect_left(self._answer._spans, index, key=lambda span: span.start)

        return sum(before(each.stop) - before(each.start) for each in self.parser.reasoning)


class AnswerFinder:
    """Tells the engine which characters are the answer's, so that stop strings leave reasoning and calls alone."""

    def __init__(self, reply: ReplyFormat) -> None:
        self._parser, self._next = ReplyParser(reply), 0
        self._markers = [each.strip() for each in texts_of((reply.thinking, reply.calling)) if "<" in each]

    def is_about_markers(self, stop: str) -> bool:
        return any(marker in stop for marker in self._markers)

    @property
    def undecided_from(self) -> int:
        return self._parser.undecided_from

    def feed(self, text: str, is_special: bool) -> list[int]:
        events, parser = self._parser.feed(text, is_special), self._parser
        found = [at for event in events if isinstance(event, Text) for at in event.indices]
        found += [] if parser.is_reasoning else parser.space.indices[bisect_left(parser.space.indices, self._next) :]
        found = found[bisect_left(found, self._next) :]
        self._next = found[-1] + 1 if found else self._next
        return found


class ThinkingBudget:
    """A logits processor that closes the reasoning once it has had its tokens. A request's answers share it."""

    def __init__(
        self, reply: ReplyFormat, vocabulary: Vocabulary, prompt_length: int, budget: int, closing: Sequence[int]
    ) -> None:
        self._reply, self._vocabulary, self._closing = reply, vocabulary, list(closing)
        self._start, self._end = prompt_length, prompt_length + budget

    def __call__(self, _: int, logits: Tensor, history: list[list[int]], *__: object) -> None:
        (token_ids,) = history
        # An opening, or a character that a grammar wants finished, can delay it by a few tokens.
        if not 0 <= len(token_ids) - self._end < len(self._closing) + _SLACK:
            return
        parser, vocabulary = ReplyParser(self._reply), self._vocabulary
        for token_id in token_ids[self._start :]:
            parser.feed(vocabulary.bytes_of(token_id).decode(errors="replace"), vocabulary.is_special(token_id))
        if parser.is_reasoning:
            sizes = range(len(self._closing) - 1, 0, -1)
            written = next((size for size in sizes if token_ids[-size:] == self._closing[:size]), 0)
            logits[..., self._closing[written]] += _DECISIVE
