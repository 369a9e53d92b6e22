"""What the step loop asks of speculative decoding."""

from collections.abc import Mapping
from typing import Protocol

from tensorrt_llm._torch.pyexecutor.sequence import Sequence


class Drafting(Protocol):
    def is_on(self, batch_size: int) -> bool:
        """Whether a batch of that size may get drafts. It then has to wait for its last tokens."""

    def draft(self, room: Mapping[Sequence, int], is_timed: bool) -> dict[Sequence, list[int]]:
        """For a step's decoding sequences, each with the most that it can take. It `is_timed` if it has no prefill."""

    def finished(self, accepted: Mapping[Sequence, int], seconds: float) -> None:
        """After that step."""

    def remove(self, sequence: Sequence) -> None: ...

    def close(self) -> None: ...
