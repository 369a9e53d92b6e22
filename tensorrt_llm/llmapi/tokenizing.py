"""From a prompt's text to the tokenizer's own ids, with work in proportion to what the engine can take of it."""

import math
from bisect import bisect_left
from collections.abc import Callable
from functools import partial

from tensorrt_llm._torch.engine import Engine
from tensorrt_llm._torch.models.rope import longest_max_seq_len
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
    if tokens >= engine.max_seq_len:
        longest = longest_max_seq_len(engine.model_config)
        raising = f"load the model with a larger max_seq_len{f' (at most {longest:,})' if longest else ''}"
        raise InvalidRequestError(
            f"{has} but max_seq_len is {engine.max_seq_len:,}, which must leave room for one more; "
            f"{'shorten it' if longest and tokens >= longest else raising} or set truncate_prompt_tokens"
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
    return encode_bounded(
        partial(engine.tokenizer.encode, add_special_tokens=add_special_tokens), text, keep_last, engine
    )


def encode_bounded(encode: Encode, text: str, keep_last: int | None, engine: Engine) -> list[int]:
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
