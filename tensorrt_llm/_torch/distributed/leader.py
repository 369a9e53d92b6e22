"""Rank 0's pool and runner. Only it keeps the books; the followers repeat what it does to pages and to the model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tensorrt_llm._torch.distributed.commands import Followers
from tensorrt_llm._torch.kv_cache.reuse import ReusingPool
from tensorrt_llm._torch.kv_cache.tier import Tier
from tensorrt_llm._torch.models.decoder import Decoder
from tensorrt_llm._torch.runner.model_runner import ModelRunner, Step
from tensorrt_llm.config.llm_args import LlmArgs


def for_followers(args: LlmArgs, device: torch.device) -> dict[str, Any]:
    given = args.model_dump(mode="json", exclude_unset=True, exclude={"tokenizer", "cache_transceiver_config"})
    return given | {"device": str(device), "skip_tokenizer_init": True}


class LeadingPool(ReusingPool):
    def __init__(self, followers: Followers, number: int, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.followers, self.number = followers, number

    def copy_pages(self, source: Tier, target: Tier, pairs: Sequence[tuple[int, int]]) -> None:
        if pairs:
            with self.followers.command("copy", self.number, source is self.host, target is self.host, pairs):
                super().copy_pages(source, target, pairs)

    def read_pages(self, pages: Sequence[int]) -> Tensor:
        with self.followers.command("read", self.number, pages):
            shares = super().read_pages(pages).repeat(self.followers.ranks.size, 1)
            self.followers.collect(shares)
        return shares

    def write_pages(self, pages: Sequence[int], shares: Tensor) -> None:
        with self.followers.command("write", self.number, pages):
            self.followers.scatter(shares)
            super().write_pages(pages, shares[:1])


class LeadingRunner(ModelRunner):
    def __init__(self, decoder: Decoder, pool: LeadingPool, args: LlmArgs) -> None:
        super().__init__(decoder, pool, args)
        self._pool = pool

    @property
    def failure(self) -> str | None:
        return self._pool.followers.failure

    def execute(self, step: Step) -> Tensor:
        pool = self._pool
        with pool.followers.command("step", pool.number, step, pool.describe(step.sequence_ids)):
            return super().execute(step)
