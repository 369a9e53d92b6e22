"""Loads a model and builds the engine around it, on one rank or as the leader of several."""

import atexit
import weakref
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tensorrt_llm._torch.distributed import launch
from tensorrt_llm._torch.distributed.commands import Followers
from tensorrt_llm._torch.disaggregated.transceiver import Transceiver
from tensorrt_llm._torch.kv_cache.reuse import ReusingPool
from tensorrt_llm._torch.models.decoder import Decoder
from tensorrt_llm._torch.loading.sharding import check_divisible
from tensorrt_llm._torch.modules.attention import Attention
from tensorrt_llm._torch.distributed import follower
from tensorrt_llm._torch.loading.assembly import Model, assemble, load_weights, prepare
from tensorrt_llm._torch.loading.device import choose_device, device_of_rank
from tensorrt_llm._torch.pyexecutor.executor import Executor, shut_down_all
from tensorrt_llm._torch.sampling.guided.guide import Guides
from tensorrt_llm._torch.disaggregated.transfers import Handoffs
from tensorrt_llm._torch.disaggregated.identity import identity_of
from tensorrt_llm._torch.distributed.leader import LeadingPool, LeadingRunner, for_followers
from tensorrt_llm._torch.pyexecutor.request import Request
from tensorrt_llm.config.llm_args import LlmArgs


@dataclass(frozen=True)
class Engine:
    args: LlmArgs  # With everything that was left open settled.
    model: Model
    pool: ReusingPool  # Among several ranks, this and the attention are the leader's part.
    attention: list[Attention]
    executor: Executor
    guides: Guides
    handoffs: Handoffs | None  # With a cache_transceiver_config.

    def submit(self, requests: list[Request]) -> None:
        if self.handoffs:
            self.handoffs.check(requests)
        self.executor.submit(each for each in requests if not each.handoff)
        if self.handoffs:
            self.handoffs.submit(requests, self.executor)

    def shutdown(self) -> None:
        if self.handoffs:
            self.handoffs.close()
        self.executor.shutdown()
        self.guides.close()

    @property
    def tokenizer(self) -> Any:
        return self.model.tokenizer

    @property
    def decoder(self) -> Decoder:
        return self.model.decoder


def load_model(args: LlmArgs) -> Model:
    """Under torchrun it returns only on rank 0. The others follow that one, and exit when it does."""
    size, rank = args.tensor_parallel_size, launch.torchrun_rank(args.tensor_parallel_size)
    if size == 1:
        return load_weights(prepare(args))
    first = choose_device(args.device)
    device_of_rank(first, launch.ranks_on_this_machine(size) - 1)
    if rank:
        raise SystemExit(follower.follow(launch.join_torchrun(), launch.local_rank()))
    prepared = prepare(args)
    check_divisible(prepared.checkpoint, size, args.trust_remote_code)
    followers = launch.start_followers(size, follower.__name__, first.type == "cpu") if rank is None else launch.torchrun_followers()
    _all_followers.add(followers)
    number = next(followers.numbers)
    with followers.command("load", number, for_followers(args, first) | {"revision": prepared.checkpoint.revision}):
        model = replace(load_weights(prepared, followers.ranks), followers=followers, number=number)
    # The ranks of torchrun stay for the program's next model.
    release = (
        weakref.finalize(model.decoder, followers.close)
        if rank is None
        else weakref.finalize(model.decoder, followers.drop, number)
    )
    release.atexit = False
    return replace(model, release=release)


def load_engine(args: LlmArgs, model: Model) -> Engine:
    """`model` was loaded with the same arguments, but for those of the cache and of running a step."""
    if (followers := model.followers) is None:
        settled, pool, runner = assemble(args, model)
    else:
        number = next(followers.numbers)
        with followers.command("assemble", number, model.number, for_followers(args, model.decoder.device)):
            settled, pool, runner = assemble(args, model, partial(LeadingPool, followers, number), LeadingRunner)
        weakref.finalize(pool, followers.drop, number)
    guides = Guides(model.tokenizer, model.decoder.vocab_size)
    executor = Executor(runner, pool, model.tokenizer, guides, settled)
    weakref.finalize(executor, guides.close).atexit = False  # At exit a step may still run, and the workers end anyway.
    weakref.finalize(executor, runner.release_graphs).atexit = False  # Ahead of NCCL, also without a shutdown.
    decoder, handoffs = model.decoder, None
    if (config := args.cache_transceiver_config) and config.backend:
        transceiver = Transceiver(config, identity_of(decoder, pool))
        handoffs = Handoffs(transceiver, pool.geometry, pool.num_pages, decoder.ranks.size, decoder.vocab_size)
        weakref.finalize(executor, handoffs.close)
    return Engine(settled, model, pool, runner.layers, executor, guides, handoffs)


_all_followers: weakref.WeakSet[Followers] = weakref.WeakSet()


@atexit.register
def _dismiss_all() -> None:
    shut_down_all()
    for followers in list(_all_followers):
        followers.close()
        followers.join()
