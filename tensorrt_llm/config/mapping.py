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
        if (self.world_size, self.rank, self.tp_size, self.pp_size) != (1, 0, 1, 1):
            raise UnsupportedError(f"{self} has several ranks, which is not supported; use Mapping()")
