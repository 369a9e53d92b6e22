"""Rank 0's pool and runner. Only it allots pages; the followers repeat its copies and run its plans."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tensorrt_llm._torch.distributed.commands import Followers
from tensorrt_llm._torch.kv_cache.reuse import ReusingPool
from tensorrt_llm._torch.models.decoder import Decoder, Forward
from tensorrt_llm._torch.pyexecutor.plan import StepPlan
from tensorrt_llm._torch.runner.model_runner import ModelRunner
from tensorrt_llm.config.llm_args import LlmArgs


def for_followers(args: LlmArgs, device: torch.device) -> dict[str, Any]:
    given = args.model_dump(mode="json", exclude_unset=True, exclude={"tokenizer", "cache_transceiver_config"})
    return given | {"device": str(device), "skip_tokenizer_init": True}


class LeadingPool(ReusingPool):
    def __init__(self, followers: Followers, number: int, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.followers, self.number = followers, number

    def copy(self, kind: int, pairs: Sequence[tuple[int, int]], from_host: bool = False, to_host: bool = False) -> None:
        if pairs:
            with self.followers.command("copy", self.number, kind, pairs, from_host, to_host):
                super().copy(kind, pairs, from_host, to_host)

    def read(self, units: Sequence[Sequence[int]]) -> Tensor:
        with self.followers.command("read", self.number, units):
            shares = super().read(units).repeat(self.followers.ranks.size, 1)
            self.followers.collect(shares)
        return shares

    def write(self, units: Sequence[Sequence[int]], shares: Tensor) -> None:
        with self.followers.command("write", self.number, units, shares.shape[1]):
            self.followers.scatter(shares)
            super().write(units, shares[:1])


class LeadingRunner(ModelRunner):
    def __init__(self, decoder: Decoder, forward: Forward, pool: LeadingPool, args: LlmArgs) -> None:
        super().__init__(decoder, forward, pool, args)
        self._followers, self._number = pool.followers, pool.number

    @property
    def failure(self) -> str | None:
        return self._followers.failure

    def run(self, plan: StepPlan) -> Tensor:
        packed, floats = plan.pack(), plan.pack_floats()
        with self._followers.command("step", self._number, len(packed), len(floats)):
            self._followers.ranks.of_leader(packed)
            if floats:
                self._followers.ranks.of_leader(torch.frombuffer(bytearray(floats), dtype=torch.uint8))
            return super().run(plan)
