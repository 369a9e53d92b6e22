"""This process's place among the ranks that serve a model."""

from dataclasses import dataclass

from tensorrt_llm.errors import UnsupportedError


@dataclass(frozen=True)
class Mapping:
    world_size: int = 1
    rank: int = 0
    gpus_per_node: int = 8
    tp_size: int = 1
    pp_size: int = 1

    def __post_init__(self) -> None:
        if self.pp_size != 1:
            raise UnsupportedError(
                f"pp_size is {self.pp_size} but pipeline parallelism is not supported; leave it at 1"
            )
        if self.world_size != self.tp_size or not 0 <= self.rank < self.world_size:
            raise ValueError(f"in {self}, world_size must equal tp_size, and rank must be from 0 to below it")
