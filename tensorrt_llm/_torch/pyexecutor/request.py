"""What goes into the engine and what comes out of it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

from tensorrt_llm._torch.pyexecutor.guide import Guide
from tensorrt_llm.config.sampling_params import SamplingParams
from tensorrt_llm.errors import RequestError

FinishReason = Literal["stop", "length", "timeout", "cancelled"]


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int | None = None  # From 1.


@dataclass(frozen=True, slots=True)
class Token:
    """A generated token, with what the request asked to know about it."""

    id: int
    logprob: float | None = None
    logprobs: dict[int, Logprob] | None = None
    logits: Tensor | None = None


@dataclass(slots=True)
class Update:
    """What one of a request's sequences has gained since its last update."""

    index: int
    tokens: list[Token] = field(default_factory=list)
    text: str = ""
    prompt_logprobs: list[dict[int, Logprob]] = field(default_factory=list)
    context_logits: list[Tensor] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None
    error: RequestError | None = None
    reused: int = 0  # Prompt tokens that the cache already had.


@dataclass(eq=False)
class Request:
    """A checked request, in token ids."""

    id: int
    prompt: list[int]
    params: SamplingParams
    max_tokens: int
    end_ids: frozenset[int]
    bad_words: list[list[int]]
    streaming: bool
    cache_salt: str | None = None
    guide: Guide | None = None  # Each answer follows a copy of it.
    deliver: Callable[[Update], None] = field(init=False)  # Called from the engine's thread.
