"""How a request's tokens are chosen, and what it returns."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, TypeVar

from torch import Tensor

from tensorrt_llm.errors import UnsupportedError

# (request id, logits [1, 1, vocab], [prompt and output token ids], stream pointer, client id). It edits the logits.
LogitsProcessor = Callable[[int, Tensor, list[list[int]], int | None, int | None], object]

# The kind and the closed range of each number. None is always allowed, except for n.
_NUMBERS: dict[str, tuple[type, float, float]] = {
    "max_tokens": (Integral, 1, math.inf),
    "n": (Integral, 1, math.inf),
    "best_of": (Integral, 1, math.inf),
    "temperature": (Real, 0, math.inf),
    "top_k": (Integral, 0, math.inf),
    "top_p": (Real, 0, 1),
    "min_p": (Real, 0, 1),
    "seed": (Integral, -math.inf, math.inf),
    "min_tokens": (Integral, 0, math.inf),
    "repetition_penalty": (Real, 1e-6, math.inf),
    "presence_penalty": (Real, -math.inf, math.inf),
    "frequency_penalty": (Real, -math.inf, math.inf),
    "length_penalty": (Real, -math.inf, math.inf),
    "end_id": (Integral, -1, math.inf),
    "pad_id": (Integral, -1, math.inf),
    "logprobs": (Integral, 0, math.inf),
    "prompt_logprobs": (Integral, 0, math.inf),
    "truncate_prompt_tokens": (Integral, 1, math.inf),
}


@dataclass(kw_only=True, slots=True)
class GuidedDecodingParams:
    """What an answer must match. Give exactly one."""

    json: Any = None  # A JSON schema: its text, a dict or a pydantic model.
    regex: str | None = None
    grammar: str | None = None  # In Lark or GBNF.
    json_object: bool = False

    def __post_init__(self) -> None:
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

    def __post_init__(self) -> None:
        for name, (kind, low, high) in _NUMBERS.items():
            value = getattr(self, name)
            if value is None and name != "n":
                continue
            if not (isinstance(value, kind) and low <= value <= high and abs(value) != math.inf):  # type: ignore[operator, arg-type]
                noun = "an integer" if kind is Integral else "a finite number"
                limits = (
                    f" from {low} to {high}" if high < math.inf else f" of at least {low}" if low > -math.inf else ""
                )
                raise ValueError(f"{name} is {value!r} but must be {noun}{limits}")
        if not isinstance(self.guided_decoding, GuidedDecodingParams | None):
            raise ValueError(f"guided_decoding is {self.guided_decoding!r} but must be a GuidedDecodingParams")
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
        for name in ("stop", "bad"):
            if not all(isinstance(word, str) and word for word in as_list(getattr(self, name))):
                raise ValueError(f"{name} is {getattr(self, name)!r} but must be a non-empty string or a list of them")
        if not all(map(callable, as_list(self.logits_processor))):
            raise ValueError(f"logits_processor is {self.logits_processor!r} but must be a callable or a list of them")

    @property
    def _greedy(self) -> bool:
        unset = self.temperature is None and self.top_k is None and self.top_p is None
        return unset or self.temperature == 0 or self.top_k == 1 or self.top_p == 0


T = TypeVar("T")


def as_list(value: T | Sequence[T] | None) -> list[T]:
    """For the fields that take one item or several."""
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]  # type: ignore[list-item]
