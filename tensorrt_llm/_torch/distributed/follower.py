"""What every rank but the first does: it carries out that one's commands."""

import logging
import os
import sys
from typing import Any

import torch
from transformers.utils.logging import disable_progress_bar

from tensorrt_llm._torch.distributed.commands import LeaderLink
from tensorrt_llm._torch.distributed.launch import join_leader
from tensorrt_llm._torch.distributed.ranks import Group
from tensorrt_llm._torch.kv_cache.reuse import ReusingPool
from tensorrt_llm._torch.loading.assembly import assemble
from tensorrt_llm._torch.loading.device import device_of_rank
from tensorrt_llm._torch.loading.model import Model, load_weights, prepare
from tensorrt_llm._torch.pyexecutor.plan import StepPlan
from tensorrt_llm._torch.runner.model_runner import ModelRunner
from tensorrt_llm.config.llm_args import LlmArgs
from tensorrt_llm.errors import RankError
from tensorrt_llm.logger import logger


class _Follower:
    """Each public method is a command."""

    def __init__(self, leader: LeaderLink, local_rank: int) -> None:
        self._leader, self._local_rank = leader, local_rank
        self._plan = StepPlan()
        self._models: dict[int, Model] = {}
        self._engines: dict[int, tuple[ReusingPool, ModelRunner]] = {}

    def _args(self, given: dict[str, Any]) -> LlmArgs:
        device = device_of_rank(torch.device(given["device"]), self._local_rank)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        return LlmArgs.model_validate(given | {"device": str(device)})

    def load(self, number: int, args: dict[str, Any]) -> None:
        self._models[number] = load_weights(prepare(self._args(args)), self._leader.ranks)

    def assemble(self, number: int, model: int, args: dict[str, Any]) -> None:
        self._engines[number] = assemble(self._args(args), self._models[model])[1:]

    def drop(self, number: int) -> None:
        self._models.pop(number, None)
        if engine := self._engines.pop(number, None):
            engine[1].release_capture()

    def quit(self) -> None:
        """The graphs go first, since NCCL's shutdown waits for them."""
        for each in list(self._engines):
            self.drop(each)

    @torch.inference_mode()
    def step(self, number: int, length: int, float_bytes: int) -> None:
        receive = self._leader.ranks.of_leader
        self._plan.unpack(receive(torch.empty(length, dtype=torch.int32)))
        self._plan.unpack_floats(
            receive(torch.empty(float_bytes, dtype=torch.uint8)).numpy().tobytes() if float_bytes else b""
        )
        self._engines[number][1].run(self._plan)

    def copy(self, number: int, kind: int, pairs: list[tuple[int, int]], from_host: bool, to_host: bool) -> None:
        self._engines[number][0].copy(kind, pairs, from_host, to_host)

    def read(self, number: int, units: list[list[int]]) -> None:
        self._leader.give(self._engines[number][0].read(units)[0])

    def write(self, number: int, units: list[list[int]], size: int) -> None:
        self._engines[number][0].write(units, self._leader.take(size)[None])


def follow(ranks: Group, local_rank: int) -> int:
    """Until the leader ends. Returns the process's exit status."""
    if not logger.isEnabledFor(logging.DEBUG):  # The leader says the same.
        logger.setLevel(logging.ERROR)
    disable_progress_bar()
    leader = LeaderLink(ranks)
    follower = _Follower(leader, local_rank)
    try:
        while (command := leader.next_command())[0] != "quit":
            getattr(follower, command[0])(*command[1:])
    except RankError as error:
        logger.error("Rank %d stops, since %s", ranks.rank, error)
        return 1
    except Exception as error:  # noqa: BLE001 - the leader raises it.
        logger.log(
            logging.DEBUG if isinstance(error, ValueError) else logging.ERROR,
            "Rank %d has failed",
            ranks.rank,
            exc_info=True,
        )
        leader.report(error)
        return 1
    finally:
        follower.quit()
    return 0


if __name__ == "__main__":
    group = join_leader()
    status = follow(group, group.rank)
    sys.stderr.flush()
    os._exit(status)  # NCCL would wait for the other ranks.
