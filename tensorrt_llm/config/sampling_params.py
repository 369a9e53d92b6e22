"""How a request's tokens are chosen, and what it returns."""

import math
import operator
import os
import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from itertools import islice
from numbers import Integral, Real
from typing import Any, Literal, Protocol, TypeVar

import numpy as np
from torch import Tensor

from tensorrt_llm.errors import UnsupportedError


class LogitsProcessor(Protocol):
    """Any such callable will do. A class may also inherit from this."""

    def __call__(
        self, req_id: int, logits: Tensor, token_ids: list[list[int]], stream_ptr: int | None, client_id: int | None, /
    ) -> object:
        """Edits the logits [1, 1, vocab]. `token_ids` holds one list: the prompt's and the output's."""


_MOST_ANSWERS = 4096
_MOST_LOGPROBS = 1024
_MOST_TOKEN_IDS = 2**20
_MOST_PENALTY = 1e20  # Times a count or a logit, it is still finite in float32.
_LEAST_TEMPERATURE = 1e-30  # Below it decoding is greedy: a GPU multiplies by the reciprocal, which could overflow.
_WORDS = {"stop": (1024, 1024), "bad": (4096, 256)}  # The most strings, and the most characters in one.

# The type and the closed range of each number. None is always allowed, except for n.
_NUMBERS: dict[str, tuple[type, float, float]] = {
    "max_tokens": (int, 1, math.inf),
    "n": (int, 1, _MOST_ANSWERS),
    "best_of": (int, 1, _MOST_ANSWERS),
    "temperature": (float, 0, math.inf),
    "top_k": (int, 0, math.inf),
    "top_p": (float, 0, 1),
    "min_p": (float, 0, 1),
    "seed": (int, -math.inf, math.inf),
    "min_tokens": (int, 0, math.inf),
    "repetition_penalty": (float, 1e-6, _MOST_PENALTY),
    "presence_penalty": (float, -_MOST_PENALTY, _MOST_PENALTY),
    "frequency_penalty": (float, -_MOST_PENALTY, _MOST_PENALTY),
    "prompt_ignore_length": (int, -math.inf, math.inf),
    "length_penalty": (float, -_MOST_PENALTY, _MOST_PENALTY),
    "end_id": (int, -1, math.inf),
    "pad_id": (int, -1, math.inf),
    "logprobs": (int, 0, _MOST_LOGPROBS),
    "prompt_logprobs": (int, 0, _MOST_LOGPROBS),
    "truncate_prompt_tokens": (int, 1, math.inf),
}


@dataclass(kw_only=True, slots=True)
class GuidedDecodingParams:
    """What an answer must match. Give exactly one."""

    json: Any = None  # A JSON schema: its text, a dict or a pydantic model.
    regex: str | None = None
    grammar: str | None = None  # In Lark or GBNF.
    json_object: bool = False
    structural_tag: None = None

    def __post_init__(self) -> None:
        if self.structural_tag is not None:
            raise UnsupportedError("structural_tag is not supported; give a grammar, or strict tools to LLM.chat")
        if sum(each is not None for each in (self.json, self.regex, self.grammar)) + self.json_object != 1:
            raise ValueError("GuidedDecodingParams takes exactly one of json, regex, grammar and json_object")


@dataclass(kw_only=True, slots=True)
class SamplingParams:
    """docs/api.md describes each field. With no temperature, top_k or top_p, decoding is greedy."""

    max_tokens: int | None = 32
    n: int = 1
    best_of: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    min_tokens: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    prompt_ignore_length: int | None = None
    length_penalty: float | None = None
    end_id: int | None = None
    pad_id: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    bad: str | list[str] | None = None
    bad_token_ids: list[int] | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    truncate_prompt_tokens: int | None = None
    logits_processor: LogitsProcessor | list[LogitsProcessor] | None = None
    guided_decoding: GuidedDecodingParams | None = None

    use_beam_search: bool = False
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    return_context_logits: bool = False
    return_generation_logits: bool = False
    detokenize: bool = True
    add_special_tokens: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    exclude_input_from_output: bool = True

    # Upstream's, which we lack.
    additional_model_outputs: None = None
    embedding_bias: None = None
    no_repeat_ngram_size: None = None
    top_p_min: None = None
    top_p_decay: None = None
    top_p_reset_ids: None = None
    early_stopping: None = None
    beam_search_diversity_rate: None = None
    beam_width_array: None = None
    lookahead_config: None = None
    return_perf_metrics: Literal[False] = False
    return_encoder_output: Literal[False] = False
    apply_batched_logits_processor: Literal[False] = False

    # The answer is decoded as a text of its own, as a chat message is, and not as the prompt's continuation.
    _starts_text: bool = field(default=False, repr=False)
    # Makes what tells a chat's answer from its reasoning and calls, for each sequence's stop strings.
    _answer_finder: Callable[[], Any] | None = field(default=None, repr=False)
    # Logprobs come as packed mappings, and not as dicts. The server may hold a million entries for one reply.
    _packs_logprobs: bool = field(default=False, repr=False)
    # Gets each chunk's first position and context logits, which are then not kept. A long prompt's take gigabytes.
    _takes_context_logits: Callable[[int, Any], None] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        """Turns every value into a plain Python one, and copies the lists, so the engine meets no other types."""
        for name in ("logprobs", "prompt_logprobs"):
            if isinstance(wanted := getattr(self, name), bool | np.bool_):
                setattr(self, name, 0 if wanted else None)
        for name, limits in _NUMBERS.items():
            if (value := getattr(self, name)) is not None or name == "n":
                setattr(self, name, _number(name, value, *limits))
        for name in _FLAGS:
            setattr(self, name, _flag(name, getattr(self, name)))
        self.stop, self.bad = _words("stop", self.stop), _words("bad", self.bad)
        self.stop_token_ids = _integers("stop_token_ids", self.stop_token_ids)
        self.bad_token_ids = _integers("bad_token_ids", self.bad_token_ids)
        if isinstance(self.logits_processor, list | tuple):
            self.logits_processor = list(self.logits_processor)
        if not all(map(callable, as_list(self.logits_processor))):
            raise ValueError(f"logits_processor is {self.logits_processor!r} but must be a callable or a list of them")
        if isinstance(self.guided_decoding, GuidedDecodingParams):
            self.guided_decoding.__post_init__()  # It may have been edited.
        elif self.guided_decoding is not None:
            raise ValueError(f"guided_decoding is {self.guided_decoding!r} but must be a GuidedDecodingParams")
        self._check_together()

    def _check_together(self) -> None:
        if lacking := [name for name, default in _LACKING.items() if getattr(self, name) is not default]:
            raise UnsupportedError(f"{', '.join(lacking)} is not supported; leave it out")
        if self.use_beam_search:
            raise UnsupportedError("use_beam_search is not supported; sample with n or best_of instead")
        self.best_of = self.best_of or self.n
        if self.best_of < self.n:
            raise ValueError(f"best_of is {self.best_of} but must be at least n, which is {self.n}")
        if self.best_of > 1 and self._greedy and not os.environ.get("TLLM_ALLOW_N_GREEDY_DECODING"):
            raise ValueError(
                f"greedy decoding would give the same answer {self.best_of} times; "
                "set a temperature, or TLLM_ALLOW_N_GREEDY_DECODING=1"
            )
        if self.max_tokens is not None and (self.min_tokens or 0) > self.max_tokens:
            raise ValueError(f"min_tokens is {self.min_tokens} but max_tokens is {self.max_tokens}; raise max_tokens")

    @property
    def _greedy(self) -> bool:
        if self.temperature is None and self.top_k is None and self.top_p is None:
            return True
        cold = self.temperature is not None and self.temperature < _LEAST_TEMPERATURE
        return cold or self.top_k == 1 or self.top_p == 0


_FLAGS = [each.name for each in fields(SamplingParams) if each.type is bool]
_LACKING = {each.name: each.default for each in fields(SamplingParams) if each.type in (None, Literal[False])}


def _number(name: str, value: Any, kind: type, low: float, high: float) -> Any:
    try:
        valid = isinstance(value, Integral if kind is int else Real) and math.isfinite(value)
    except OverflowError as error:
        raise ValueError(f"{name} is too large for a float; give a number under 1e308") from error
    if not (valid and low <= kind(value) <= high):
        noun = "an integer" if kind is int else "a finite number"
        limits = f" from {low:,} to {high:,}" if high < math.inf else f" of at least {low}" if low > -math.inf else ""
        raise ValueError(f"{name} is {reprlib.repr(value)} but must be {noun}{limits}")
    return kind(value)


def _flag(name: str, value: object) -> bool:
    if not isinstance(value, Integral | np.bool_ | None):
        raise ValueError(f"{name} is {reprlib.repr(value)} but must be True or False")
    return bool(value)


def _words(name: str, value: str | list[str] | None) -> str | list[str] | None:
    words, (most, longest) = as_list(value), _WORDS[name]
    if len(words) > most:
        raise ValueError(f"{name} has {len(words):,} strings but the limit is {most:,}; give fewer")
    for word in words:
        if not (isinstance(word, str) and word):
            raise ValueError(f"{name} is {reprlib.repr(value)} but must be a non-empty string or a list of them")
        if len(word) > longest:
            raise ValueError(
                f"{name} has a string of {len(word):,} characters but the limit is {longest:,}; shorten it"
            )
    return words if isinstance(value, list | tuple) else value


def _integers(name: str, values: Any) -> list[int] | None:
    if values is None:
        return None
    try:
        integers = [operator.index(value) for value in islice(values, _MOST_TOKEN_IDS + 1)]
    except TypeError as error:
        raise ValueError(f"{name} must be a list of integers: {error}") from error
    if len(integers) > _MOST_TOKEN_IDS:
        raise ValueError(f"{name} has over {_MOST_TOKEN_IDS:,} ids, which is the limit; give each id once")
    return integers


T = TypeVar("T")


def as_list(value: T | Sequence[T] | None) -> list[T]:
    """For the fields that take one item or several."""
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]  # type: ignore[list-item]
