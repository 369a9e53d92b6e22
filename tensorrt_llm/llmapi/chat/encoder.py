"""From a rendered chat to its tokens. What users wrote stays text, even if it spells a special token."""

import threading
import uuid
from copy import deepcopy
from typing import Any

from transformers import AddedToken

from tensorrt_llm._torch.engine import Engine
from tensorrt_llm.errors import InvalidRequestError
from tensorrt_llm.llmapi.chat.patterns import any_of
from tensorrt_llm.llmapi.tokenizing import encode_bounded, encode_text


class ChatEncoder:
    """Any thread may use it."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._lock = threading.Lock()
        self._literal: _LiteralTokenizer | None = None

    def encode(self, segments: list[tuple[str, bool]], keep_last: int | None) -> list[int]:
        """segments: the text's parts, each with whether its special tokens are mere text."""
        if not any(is_literal for _, is_literal in segments):
            return encode_text(self._engine, "".join(text for text, _ in segments), keep_last=keep_last)
        with self._lock:
            literal = self._literal = self._literal or _LiteralTokenizer(self._engine.tokenizer)
        text = "".join(text if is_literal else literal.with_aliases(text) for text, is_literal in segments)
        return literal.real_ids(encode_bounded(literal.encode, text, keep_last, self._engine))


class _LiteralTokenizer:
    """A copy of a tokenizer that reads special tokens as text, and knows each under a random alias.

    So the chat is still tokenized in one piece. In parts, SentencePiece would put a space before each, and special
    tokens would not take the white space beside them.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = deepcopy(tokenizer)
        self._tokenizer.split_special_tokens = True
        added = tokenizer.added_tokens_decoder
        self._forbidden = {i: each.content for i, each in added.items() if each.special and i != tokenizer.unk_token_id}
        # With split_special_tokens, a tokenizer written in Python overlooks all added tokens, even the aliases.
        aliased = {i: each for i, each in added.items() if each.special or not tokenizer.is_fast}
        self._aliases = {each.content: f"<{uuid.uuid4().hex}>" for each in aliased.values()}
        self._tokenizer.add_tokens([_renamed(each, self._aliases[each.content]) for each in aliased.values()])
        self._alias_ids = {each: self._tokenizer.convert_tokens_to_ids(each) for each in self._aliases.values()}
        self._real_ids = {self._alias_ids[self._aliases[each.content]]: i for i, each in aliased.items()}
        self._spelling, self._alias = any_of(self._aliases), any_of(self._alias_ids)

    def with_aliases(self, text: str) -> str:
        return self._spelling.sub(lambda found: self._aliases[found[0]], text)

    def encode(self, text: str) -> list[int]:
        token_ids: list[int] = []
        for part in [text] if self._tokenizer.is_fast else self._alias.split(text):
            alias_id = self._alias_ids.get(part)
            token_ids += self._tokenizer.encode(part, add_special_tokens=False) if alias_id is None else [alias_id]
        return token_ids

    def real_ids(self, token_ids: list[int]) -> list[int]:
        if spelled := self._forbidden.keys() & token_ids:
            raise InvalidRequestError(
                f"the messages spell the special token {self._forbidden[min(spelled)]!r}, "
                "which this tokenizer cannot read as plain text; leave it out"
            )
        return [self._real_ids.get(each, each) for each in token_ids]


def _renamed(token: AddedToken, content: str) -> AddedToken:
    settings = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip", "normalized")}
    return AddedToken(content, special=False, **settings)
