"""Loads a model and builds the engine around it, on one rank or as the leader of several."""

import atexit
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

from tensorrt_llm._torch.disaggregated.transceiver import Transceiver
from tensorrt_llm._torch.disaggregated.transfers import Transfers
from tensorrt_llm._torch.disaggregated.wire import PROTOCOL_VERSION
from tensorrt_llm._torch.distributed import follower, launch
from tensorrt_llm._torch.distributed.commands import Followers
from tensorrt_llm._torch.distributed.leader import LeadingPool, LeadingRunner, for_followers
from tensorrt_llm._torch.kv_cache.disk import DiskTier
from tensorrt_llm._torch.kv_cache.disk_store import DiskStore
from tensorrt_llm._torch.kv_cache.reuse import ReusingPool
from tensorrt_llm._torch.loading import speed_ups
from tensorrt_llm._torch.loading.adapters import Adapters, with_lora_config
from tensorrt_llm._torch.loading.assembly import assemble
from tensorrt_llm._torch.loading.device import choose_device, device_of_rank
from tensorrt_llm._torch.loading.identity import identity_of
from tensorrt_llm._torch.loading.model import Model, load_weights, prepare
from tensorrt_llm._torch.loading.sharding import check_divisible
from tensorrt_llm._torch.loading.summary import bf16_bytes_per_token
from tensorrt_llm._torch.pyexecutor.executor import Executor, shut_down_all
from tensorrt_llm._torch.pyexecutor.request import Request
from tensorrt_llm._torch.pyexecutor.stats import Load
from tensorrt_llm._torch.runner.model_runner import ModelRunner
from tensorrt_llm._torch.sampling.guided.guide import Guides
from tensorrt_llm._torch.sampling.vocabulary import Vocabulary
from tensorrt_llm._torch.speculative.draft_model import ModelDrafter
from tensorrt_llm._torch.speculative.lookup import LookupDrafter
from tensorrt_llm._torch.speculative.speculator import Speculator
from tensorrt_llm.config.llm_args import LlmArgs
from tensorrt_llm.config.speculative import DraftTargetDecodingConfig


@dataclass(frozen=True)
class Engine:
    """What `llmapi`, `serve`, `loadgen` and `evaluate` use. They leave `pool`, `runner` and `executor` alone."""

    args: LlmArgs  # Settled.
    model: Model
    pool: ReusingPool  # Among several ranks, this and the runner are the leader's part.
    runner: ModelRunner
    executor: Executor
    guides: Guides
    transfers: Transfers | None  # With a cache_transceiver_config.
    adapters: Adapters | None  # With a lora_config.

    def submit(self, requests: list[Request]) -> None:
        if self.transfers:
            self.transfers.submit(requests, self.executor)
        else:
            self.executor.submit(requests)

    def canceller(self) -> Callable[[Request], None]:
        """It does not keep the model in memory. While a request runs, the step's thread does."""
        executor, transfers = weakref.ref(self.executor), self.transfers

        def cancel(request: Request) -> None:
            if (alive := executor()) and transfers:
                transfers.cancel(request, alive)
            elif alive:
                alive.cancel(request)

        return cancel

    def take_stats(self, timeout: float | None) -> list[dict[str, Any]]:
        return self.executor.take_stats(timeout)

    def shutdown(self) -> None:
        if self.transfers:
            self.transfers.close()
        self.executor.shutdown()
        self.guides.close()

    @contextmanager
    def intercepting_attention(self, hook: Callable[[int, Tensor], Tensor]) -> Iterator[None]:
        """In prefill steps, `hook` gets each attention layer's number and output, and returns what goes on instead."""

        def call(layer: int, _: object, __: object, output: Tensor) -> Tensor:
            return hook(layer, output)

        with ExitStack() as hooks:
            for layer, module in enumerate(self.runner.layers):
                hooks.enter_context(module.register_forward_hook(partial(call, layer)))
            yield

    @property
    def tokenizer(self) -> Any:
        return self.model.tokenizer

    @property
    def vocabulary(self) -> Vocabulary:
        return self.executor.vocabulary

    @property
    def vocab_size(self) -> int:
        return self.model.decoder.vocab_size

    @property
    def max_seq_len(self) -> int:
        return self.model.decoder.max_seq_len

    @property
    def model_config(self) -> Any:
        return self.model.decoder.config

    @property
    def generation_config(self) -> Any:
        return self.model.decoder.model.generation_config

    @property
    def load(self) -> Load:
        return self.executor.load

    @property
    def failure(self) -> str | None:
        """Why it has died."""
        return self.executor.failure

    @property
    def cache_bytes(self) -> int:
        """Of all ranks."""
        return self.pool.nbytes * self.args.tensor_parallel_size

    @property
    def cache_bytes_per_token(self) -> int:
        return self.pool.geometry.bytes_per_token * self.args.tensor_parallel_size

    @property
    def bf16_bytes_per_token(self) -> int:
        return bf16_bytes_per_token(self.pool) * self.args.tensor_parallel_size

    @property
    def longest_chunk(self) -> int:
        return min(self.args.max_num_tokens, self.pool.geometry.lookahead)

    @property
    def longest_cached_sequence(self) -> int:
        return self.pool.geometry.tokens_in(self.pool.num_pages)


def load_model(args: LlmArgs) -> Model:
    """Under torchrun it returns only on rank 0. The others follow that one, and exit when it does."""
    size, rank = args.tensor_parallel_size, launch.torchrun_rank(args.tensor_parallel_size)
    if size == 1:
        return load_weights(prepare(args))
    first = choose_device(args.device)
    device_of_rank(first, launch.ranks_on_this_machine(size) - 1)
    if rank:
        raise SystemExit(follower.follow(launch.join_torchrun(), launch.local_rank()))
    prepared, on_cpu = prepare(args), first.type == "cpu"
    check_divisible(prepared.checkpoint, size, args.trust_remote_code)
    followers = launch.start_followers(size, follower.__name__, on_cpu) if rank is None else launch.torchrun_followers()
    _all_followers.add(followers)
    number = next(followers.numbers)
    base = {"revision": prepared.checkpoint.revision} | (
        {"model": prepared.checkpoint.source} if prepared.adapter else {}
    )
    with followers.command("load", number, for_followers(args, first) | base):
        model = replace(load_weights(prepared, followers.ranks), followers=followers, number=number)
    # The ranks of torchrun stay for the program's next model.
    release = weakref.finalize(model.decoder, followers.close if rank is None else partial(followers.drop, number))
    release.atexit = False
    return replace(model, release=release)


def load_engine(args: LlmArgs, model: Model) -> Engine:
    """`model` was loaded with the same arguments, but for those of the cache and of running a step."""
    decoder, transfers, args = model.decoder, None, with_lora_config(args, model)
    drafting = _speculator(args, model)  # First, so that the pool's share is of what a draft model leaves free.
    if (followers := model.followers) is None:
        settled, pool, runner = assemble(args, model)
    else:
        number = next(followers.numbers)
        with followers.command("assemble", number, model.number, for_followers(args, decoder.device)):
            settled, pool, runner = assemble(args, model, partial(LeadingPool, followers, number), LeadingRunner)
        weakref.finalize(pool, followers.drop, number)
    try:
        adapters = Adapters(model, settled, runner.lora.layers) if runner.lora else None
        disk = _disk_tier(settled, model, pool)
    except ValueError:
        runner.release_capture()
        raise
    guides = Guides(model.tokenizer, decoder.vocab_size)
    executor = Executor(
        runner, pool, model.tokenizer, guides, settled, speed_ups.overlaps(settled, model), disk, drafting
    )
    weakref.finalize(executor, guides.close).atexit = False  # At exit a step may still run, and the workers end anyway.
    weakref.finalize(executor, runner.release_capture).atexit = False  # Ahead of NCCL, also without a shutdown.
    if (config := settled.cache_transceiver_config) and config.backend:
        identity = identity_of(decoder, pool, settled.kv_cache_config.state_dtype)
        transceiver = Transceiver(config, {"version of the transfer protocol": str(PROTOCOL_VERSION)} | identity)
        transfers = Transfers(transceiver, pool.geometry, pool.num_pages, decoder.ranks.size, decoder.vocab_size)
        weakref.finalize(executor, transfers.close)
    return Engine(settled, model, pool, runner, executor, guides, transfers, adapters)


def _speculator(args: LlmArgs, model: Model) -> Speculator | None:
    if (config := args.speculative_config) is None:
        return None
    return Speculator(
        config,
        ModelDrafter(config, args, model) if isinstance(config, DraftTargetDecodingConfig) else LookupDrafter(config),
    )


def _disk_tier(args: LlmArgs, model: Model, pool: ReusingPool) -> DiskTier | None:
    config = args.kv_cache_config
    if not (config.disk_cache_size and config.disk_cache_path):
        return None
    identity = identity_of(model.decoder, pool, config.state_dtype) | {"dtype": args.dtype}
    return DiskTier(pool, DiskStore(config.disk_cache_path, config.disk_cache_size, identity))


_all_followers: weakref.WeakSet[Followers] = weakref.WeakSet()


@atexit.register
def _stop_all() -> None:
    shut_down_all()
    for followers in list(_all_followers):
        followers.close()
        followers.join()
