"""A decode step that is recorded once, and replayed without Python: as CUDA graphs, or as a CPU's launch list."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from tensorrt_llm._torch.runner.buffers import StepInputs

# Runs the model eagerly or compiled, and returns its logits. A capture records it on `PlanBuffers.fixed`.
RunStep = Callable[[StepInputs], Tensor]


class Capture(Protocol):
    """It does not keep its `RunStep`, whose owner keeps it. That cycle would hold the pool until a collection."""

    def size_for(self, sequences: int) -> int | None:
        """The rows, with padding, of the recording that serves so many sequences. None if there is none."""

    def replay(self, size: int) -> Tensor:
        """On what the fixed buffers hold now. Returns logits of at least `size` rows, which the next replay reuses."""

    def release(self) -> None: ...
