"""What goes into the engine and what comes out of it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

from tensorrt_llm._torch.modules.lora import Adapter
from tensorrt_llm._torch.pyexecutor.connector import KvConnector
from tensorrt_llm._torch.pyexecutor.images import PromptImages
from tensorrt_llm._torch.sampling.detokenizer import Detokenizer
from tensorrt_llm._torch.sampling.guided.guide import Guide
from tensorrt_llm._torch.sampling.logprobs import Position
from tensorrt_llm._torch.sampling.penalties import Penalties
from tensorrt_llm._torch.sampling.state import TokenDetails
from tensorrt_llm._torch.sampling.stop_strings import StopStrings
from tensorrt_llm.config.disaggregation import DisaggregatedParams
from tensorrt_llm.config.sampling_params import SamplingParams
from tensorrt_llm.errors import RequestError

FinishReason = Literal["stop", "length", "timeout", "cancelled"]


@dataclass(slots=True)
class Update:
    """What one of a request's sequences has gained since its last update."""

    index: int
    token_ids: list[int] = field(default_factory=list)
    spans: list[range] = field(default_factory=list)  # The characters that each token has bytes in, if there is text.
    details: list[TokenDetails] = field(default_factory=list)
    text: str = ""
    generated: int = 0  # Tokens so far, with those that are held back or were cut off.
    prompt_logprobs: list[Position] = field(default_factory=list)
    context_logits: list[Tensor] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None
    error: RequestError | None = None
    reused: int = 0  # Prompt tokens that the cache already had.
    disaggregated_params: DisaggregatedParams | None = None  # With which another engine goes on.


@dataclass(eq=False)
class Request:
    """A checked request, in token ids."""

    id: int
    prompt: list[int]
    params: SamplingParams
    max_tokens: int
    end_ids: frozenset[int]
    stop_ids: frozenset[int]
    stop_strings: StopStrings
    penalties: Penalties
    detokenizer: Detokenizer | None  # At the prompt's end. Each sequence goes on with a copy of it.
    streaming: bool
    cache_salt: str | None = None
    guide: Guide | None = None  # Each sequence follows a copy of it.
    connector: KvConnector | None = None
    adapter: Adapter | None = None
    images: PromptImages | None = None
    deliver: Callable[[Update], None] = field(init=False)  # Called from the engine's thread.

    @property
    def context(self) -> list[tuple[int, str]]:
        """What shapes its keys and values besides the tokens, each with the first token that it affects."""
        adapter = [(0, self.adapter.digest)] if self.adapter else []
        return adapter + [(span.start, span.digest) for span in (self.images.spans if self.images else ())]
