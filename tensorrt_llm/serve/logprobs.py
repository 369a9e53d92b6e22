"""Log probabilities in the two shapes that OpenAI's routes give them."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tensorrt_llm._torch.sampling.logprobs import Logprob, Position
from tensorrt_llm._torch.sampling.vocabulary import Vocabulary
from tensorrt_llm.llmapi.outputs import CompletionOutput

_IMPOSSIBLE = -9999.0  # JSON has no infinity.


def _name(data: bytes) -> str:
    """A part of a character is spelled in escapes, so that different tokens keep different names."""
    return data.decode(errors="backslashreplace")


def _value(entry: Logprob) -> float:
    return entry.logprob if entry.logprob > _IMPOSSIBLE else _IMPOSSIBLE


def completion_logprobs(
    vocabulary: Vocabulary, token_ids: Sequence[int], positions: Sequence[Position | None], offsets: Sequence[int]
) -> dict[str, list[Any]]:
    """An echoed prompt's first token has no position."""
    positions = [None if position is None else dict(position.items()) for position in positions]
    pairs = zip(token_ids, positions, strict=True)
    return {
        "tokens": [_name(vocabulary.bytes_of(token_id)) for token_id in token_ids],
        "token_logprobs": [position and _value(position[token_id]) for token_id, position in pairs],
        "top_logprobs": [
            position and {_name(vocabulary.bytes_of(each)): _value(entry) for each, entry in position.items()}
            for position in positions
        ],
        "text_offset": list(offsets),
    }


def text_offsets(answer: CompletionOutput, last: int, start: int) -> list[int]:
    """For the answer's `last` tokens: the characters that begin before each, if its text begins at `start`."""
    spans = answer._spans
    return [start + (spans[at - 1].stop if at else 0) for at in range(len(spans) - last, len(spans))]


class ContentToken(NamedTuple):
    id: int
    data: bytes  # Those of its bytes that are in the content.
    position: Position


class ContentTokens:
    """Picks the tokens of one chat answer that make up its content.

    So it leaves out special tokens, reasoning and tool calls, and what a stop string has cut from a token.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._content: set[int] = set()  # Indices into the answer's text.
        self._known = 0  # Up to here, it is known which characters are content.
        self._next_token = 0

    def take(self, answer: CompletionOutput, content_indices: Sequence[int]) -> list[ContentToken]:
        """Given where the content that is new stands in the answer's text, returns the tokens that it completes."""
        self._content.update(content_indices)
        self._known = content_indices[-1] + 1 if content_indices else self._known
        tokens = []
        for at in range(self._next_token, answer.length):
            token_id, span = answer.token_ids[at], answer._spans[at]
            if span.stop > self._known and answer.finish_reason is None:
                break
            if data := self._in_content(self._vocabulary.bytes_of(token_id), span):
                tokens.append(ContentToken(token_id, data, answer.logprobs[at]))
            self._next_token = at + 1
        return tokens

    def _in_content(self, data: bytes, span: range) -> bytes:
        """It counts from the end, since a text's first token may have lost a leading space."""
        kept, index = [], span.stop - 1
        for byte in reversed(data):
            if index in span and index in self._content:
                kept.append(byte)
            index -= byte & 0xC0 != 0x80  # A character begins here.
        return bytes(reversed(kept))


def chat_logprobs(vocabulary: Vocabulary, tokens: Iterable[ContentToken], top: int) -> dict[str, list[Any]]:
    def entry(token_id: int, token: ContentToken) -> dict[str, Any]:
        data = token.data if token_id == token.id else vocabulary.bytes_of(token_id)
        return {"token": _name(data), "logprob": _value(token.position[token_id]), "bytes": list(data)}

    def with_likeliest(token: ContentToken) -> dict[str, Any]:
        token = token._replace(position=dict(token.position.items()))
        ranked = sorted(token.position, key=lambda each: -token.position[each].logprob)
        return entry(token.id, token) | {"top_logprobs": [entry(each, token) for each in ranked[:top]]}

    return {"content": list(map(with_likeliest, tokens))}
