"""From a prompt's text to the tokenizer's own ids, with work in proportion to what the engine can take of it."""

import math
import re
import threading
import uuid
from bisect import bisect_left
from collections.abc import Callable, Iterable
from copy import deepcopy
from functools import partial
from typing import Any

from transformers import AddedToken

from tensorrt_llm._torch.pyexecutor.engine import Engine
from tensorrt_llm.errors import InvalidRequestError

Encode = Callable[[str], list[int]]

_SLICE = 2**14  # Characters that are counted at a time.
_CUT_TOKENS = 64  # Allowed for a slice's ends, where cutting through a token makes several of it.
_PROBE = 2**11  # Characters in which to see whether tokens depend on where the text begins.
_PROBE_STARTS = 32
_LONGEST_CYCLE = 256  # Repeats after which the tokens of a repeated string must repeat too.
_LONGEST_RUN = 2**18  # Characters to go back for a place where tokens are sure to begin.


def check_prompt_length(tokens: int, engine: Engine, exact: bool = True) -> None:
    args, has = engine.args, f"prompt has {'' if exact else 'at least '}{tokens:,} tokens"
    if tokens >= engine.decoder.max_seq_len:
        raise InvalidRequestError(
            f"{has} but max_seq_len is {engine.decoder.max_seq_len:,}, which must leave room for one more; "
            "raise max_seq_len or set truncate_prompt_tokens"
        )
    if args.max_input_len and tokens > args.max_input_len:
        raise InvalidRequestError(
            f"{has} but max_input_len is {args.max_input_len:,}; raise it or set truncate_prompt_tokens"
        )
    if not args.enable_chunked_prefill and tokens > args.max_num_tokens:
        raise InvalidRequestError(
            f"{has} but max_num_tokens is {args.max_num_tokens:,}; raise it or set enable_chunked_prefill"
        )


def encode_text(engine: Engine, text: str, add_special_tokens: bool = False, keep_last: int | None = None) -> list[int]:
    if engine.tokenizer is None:
        raise InvalidRequestError("this LLM has no tokenizer (skip_tokenizer_init); give the prompt as token ids")
    return _encode_bounded(
        partial(engine.tokenizer.encode, add_special_tokens=add_special_tokens), text, keep_last, engine
    )


def _encode_bounded(encode: Encode, text: str, keep_last: int | None, engine: Engine) -> list[int]:
    """A long text is first counted in slices, from its end, until it proves too long or has all that is to be kept."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequestError(f"the text is not valid Unicode: {error}") from error
    start, count = len(text), 0
    while start > _SLICE and count < (keep_last or math.inf):
        start -= _SLICE
        count += max(0, len(encode(text[start : start + _SLICE])) - _CUT_TOKENS)
        check_prompt_length(min(count, keep_last or count), engine, exact=False)
    if keep_last is None:
        return encode(text)
    return encode(_ending(encode, text, start) if count >= keep_last else text)[-keep_last:]


def _ending(encode: Encode, text: str, start: int) -> str:
    """A shorter text, whose tokens for text[start:] are those of the whole.

    Tokens soon fall into step wherever a text is cut, except in a run: "aaaa" and "1234" are split into groups that
    are counted from the run's beginning. So this goes back until the cut makes no difference.
    """
    step = _PROBE
    while (start := start - step) > 0:
        probe = text[start : start + _PROBE]
        if _falls_into_step(encode, probe):
            return text[start:]
        if step > _LONGEST_RUN // 2:
            raise InvalidRequestError(
                f"the prompt's last tokens follow a run of about {_LONGEST_RUN:,} characters or more without a word "
                "break, which truncate_prompt_tokens cannot cut as the tokenizer would; send a shorter prompt"
            )
        spare = _spare_repeats(encode, text, start)
        text, start, step = text[: start - spare] + text[start:], start - spare, 2 * step
    return text


def _falls_into_step(encode: Encode, probe: str) -> bool:
    token_ids = encode(probe)
    ending = token_ids[len(token_ids) // 2 :]
    return all(encode(probe[start:])[-len(ending) :] == ending for start in range(1, _PROBE_STARTS))


def _spare_repeats(encode: Encode, text: str, end: int) -> int:
    """If a string is repeated on both sides of `end`: how many characters before `end` change no later token."""
    probe = text[end : end + _PROBE]
    period = probe.find(probe[: _PROBE // 2], 1)
    if period < 0 or not probe.startswith(probe[period:]):
        return 0
    ending = encode(probe)[-8:]
    shifts = range(period, min(_LONGEST_CYCLE * period, _PROBE) + 1, period)
    cycle = next((shift for shift in shifts if encode(probe[:shift] + probe)[-8:] == ending), None)
    run_start = bisect_left(range(end), True, key=lambda at: text.startswith(text[at:end], at + period))
    return (end - run_start) // cycle * cycle if cycle else 0


class ChatEncoder:
    """Tokenizes a rendered chat, in which what users wrote stays text even if it spells a special token."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        added = engine.tokenizer.added_tokens_decoder if engine.tokenizer is not None else {}
        self._special = {token_id: token for token_id, token in added.items() if token.special}
        self._lock = threading.Lock()
        self._literal: _LiteralTokenizer | None = None

    def encode(self, segments: list[tuple[str, bool]], keep_last: int | None = None) -> list[int]:
        """segments: the text's parts, each with whether its special tokens are mere text."""
        if not any(is_literal for _, is_literal in segments):
            return encode_text(self._engine, "".join(text for text, _ in segments), keep_last=keep_last)
        with self._lock:
            literal = self._literal = self._literal or _LiteralTokenizer(self._engine.tokenizer, self._special)
        text = "".join(text if is_literal else literal.with_aliases(text) for text, is_literal in segments)
        return literal.real_ids(_encode_bounded(literal.encode, text, keep_last, self._engine))


class _LiteralTokenizer:
    """A copy of a tokenizer that reads special tokens as text, and knows each under a random alias.

    So the chat is still tokenized in one piece. In parts, SentencePiece would put a space before each, and special
    tokens would not take the white space beside them.
    """

    def __init__(self, tokenizer: Any, special: dict[int, AddedToken]) -> None:
        self._tokenizer = deepcopy(tokenizer)
        self._tokenizer.split_special_tokens = True
        self._forbidden = {i: token.content for i, token in special.items() if i != tokenizer.unk_token_id}
        self._aliases = {token.content: f"<{uuid.uuid4().hex}>" for token in special.values()}
        self._spelling = _any_of(self._aliases)
        self._tokenizer.add_tokens([_renamed(token, self._aliases[token.content]) for token in special.values()])
        self._alias_ids = {each: self._tokenizer.convert_tokens_to_ids(each) for each in self._aliases.values()}
        self._alias = _any_of(self._alias_ids)
        self._real_ids = {self._alias_ids[self._aliases[token.content]]: i for i, token in special.items()}

    def with_aliases(self, text: str) -> str:
        return self._spelling.sub(lambda found: self._aliases[found[0]], text)

    def encode(self, text: str) -> list[int]:
        # With split_special_tokens, a tokenizer written in Python overlooks all added tokens, and so the aliases.
        token_ids = []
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


def _any_of(words: Iterable[str]) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(map(re.escape, sorted(words, key=len, reverse=True)))})")


def _renamed(token: AddedToken, content: str) -> AddedToken:
    settings = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip", "normalized")}
    return AddedToken(content, special=False, **settings)
