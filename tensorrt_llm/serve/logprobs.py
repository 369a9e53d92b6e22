"""Log probabilities in the two shapes that OpenAI's routes give them."""

from collections.abc import Sequence
from typing import Any

from tensorrt_llm._torch.pyexecutor.engine import Engine
from tensorrt_llm._torch.pyexecutor.request import Logprob

_IMPOSSIBLE = -9999.0  # JSON has no infinity.

Position = dict[int, Logprob]


class TokenNames:
    def __init__(self, engine: Engine) -> None:
        """The first one takes about a second to make."""
        self._vocabulary, self._tokenizer = engine.guides.vocabulary(), engine.tokenizer

    def bytes_of(self, token_id: int) -> bytes:
        if self._vocabulary.is_special_token(token_id):
            return str(self._tokenizer.decode([token_id])).encode()
        return self._vocabulary.decode_bytes([token_id])

    def text_of(self, token_id: int) -> str:
        """A part of a character is spelled in escapes, so that different tokens keep different names."""
        return self.bytes_of(token_id).decode(errors="backslashreplace")

    def characters_in(self, token_id: int) -> int:
        """Those that begin in it."""
        return sum(byte & 0xC0 != 0x80 for byte in self.bytes_of(token_id))


def _value(entry: Logprob) -> float:
    return entry.logprob if entry.logprob > _IMPOSSIBLE else _IMPOSSIBLE


def chat_logprobs(names: TokenNames, token_ids: Sequence[int], positions: Sequence[Position], top: int) -> Any:
    def entry(token_id: int, position: Position) -> dict[str, Any]:
        return {
            "token": names.text_of(token_id),
            "logprob": _value(position[token_id]),
            "bytes": [*names.bytes_of(token_id)],
        }

    def likeliest(position: Position) -> list[dict[str, Any]]:
        return [entry(each, position) for each in sorted(position, key=lambda each: -position[each].logprob)[:top]]

    pairs = zip(token_ids, positions, strict=True)
    return {
        "content": [entry(token_id, position) | {"top_logprobs": likeliest(position)} for token_id, position in pairs]
    }


class CompletionLogprobs:
    """Those of one answer, piece by piece."""

    def __init__(self, names: TokenNames) -> None:
        self._names, self._offset = names, 0

    def add(self, token_ids: Sequence[int], positions: Sequence[Position | None]) -> dict[str, list[Any]]:
        """An echoed prompt's first token has no position."""
        text_of = self._names.text_of
        lists: dict[str, list[Any]] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token_id, position in zip(token_ids, positions, strict=True):
            lists["tokens"].append(text_of(token_id))
            lists["token_logprobs"].append(position and _value(position[token_id]))
            lists["top_logprobs"].append(position and {text_of(each): _value(x) for each, x in position.items()})
            lists["text_offset"].append(self._offset)
            self._offset += self._names.characters_in(token_id)
        return lists
