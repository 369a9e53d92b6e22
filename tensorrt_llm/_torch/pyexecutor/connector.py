"""How code outside the step loop supplies a prompt's KV cache, or takes a copy of it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

if TYPE_CHECKING:
    from tensorrt_llm._torch.pyexecutor.request import Update


@dataclass(frozen=True)
class SavedPrompt:
    """All that prefill leaves of a prompt."""

    state: Tensor  # uint8 [ranks, bytes]: its pages, rings and recurrent state.
    logits: Tensor  # float32 [vocab], after the last token.
    exact_from: int = 0
    reused: int = 0  # Tokens that were a prefix hit.


class KvConnector:
    """One request's. The step's thread calls its methods, which do nothing here."""

    saved: SavedPrompt | None = None  # The request starts on it, in place of a prefill.
    first_tokens: list[int] | None = None  # Each sequence's, if they have been sampled already.

    def prefilled(self, save: Callable[[], SavedPrompt]) -> None:
        """The prompt is in the cache. `save` works only during this call."""

    def sampled_first(self, token_ids: list[int] | None, update: "Update") -> None:
        """With each sequence's first token, or None if one has failed. `update` is the first that the caller gets."""

    def ended(self) -> None:
        """The executor is done with the request, however it ended."""
