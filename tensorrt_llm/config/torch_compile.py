"""How the model's step is compiled."""

from typing import ClassVar

from pydantic import PositiveInt, field_validator

from tensorrt_llm.config.base import StrictModel


class TorchCompileConfig(StrictModel):
    enable_fullgraph: bool = True  # If not, Python runs whatever the compiler cannot trace.
    enable_inductor: bool = False  # If not, the traced graph runs on torch's own kernels.

    enable_piecewise_cuda_graph: bool = False
    capture_num_tokens: list[PositiveInt] | None = None
    enable_userbuffers: bool = True
    max_num_streams: PositiveInt = 1
    _without_effect: ClassVar[tuple[str, ...]] = (
        "enable_piecewise_cuda_graph",
        "capture_num_tokens",
        "enable_userbuffers",
        "max_num_streams",
    )

    @field_validator("capture_num_tokens")
    @classmethod
    def _descending(cls, counts: list[int] | None) -> list[int] | None:
        return counts and sorted(set(counts), reverse=True)
