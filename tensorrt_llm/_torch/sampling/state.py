"""What the sampler needs to know of a sequence, and what it gives back."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from tensorrt_llm._torch.sampling.guided.guide import Guide
from tensorrt_llm._torch.sampling.logprobs import Position
from tensorrt_llm._torch.sampling.penalties import Penalties, TokenCounts
from tensorrt_llm.config.sampling_params import SamplingParams, as_list


@dataclass(slots=True)
class TokenDetails:
    """What a request asks to know about a token. Most have none: an object for each would slow the collector down."""

    logprob: float | None = None
    logprobs: Position | None = None
    logits: Tensor | None = None
    prompt_logprobs: Position | None = None  # A first token is also the last entry of its prompt's.


class SamplingState:
    def __init__(
        self,
        request_id: int,
        index: int,
        params: SamplingParams,
        token_ids: Sequence[int],
        penalties: Penalties,
        guide: Guide | None,
    ) -> None:
        """`token_ids` are the prompt's. The sequence appends to them."""
        self.request_id, self.params, self.token_ids, self.guide = request_id, params, token_ids, guide
        self.prompt_length = len(token_ids)
        self.penalties = penalties if penalties.are_active else None
        self.counts = TokenCounts(self.prompt_length)
        self.processors = as_list(params.logits_processor)
        # Its own stream of draws, so that a seeded completion does not depend on the rest of the batch.
        self.random = (
            None if params._greedy else random.Random(None if params.seed is None else f"{params.seed}/{index}")
        )
        self.wants_logprob = params.logprobs is not None or (params.best_of or 1) > 1
        self.first_token: int | None = None
        reports = self.wants_logprob or params.prompt_logprobs is not None or params.return_generation_logits
        self.is_plain = not (self.penalties or self.processors or guide or reports)  # It needs only the draw.

    @property
    def is_first(self) -> bool:
        return len(self.token_ids) == self.prompt_length

    def force_first(self, token_id: int) -> None:
        """It still draws, so that its later tokens are those of a sequence that has drawn this one."""
        self.first_token, self.is_plain = token_id, False
