"""The second half of loading, which every rank does for itself: from a model to its cache and runner."""

from collections.abc import Callable

from tensorrt_llm._torch.kernels.cpu.native import release_idle_threads
from tensorrt_llm._torch.kv_cache.reuse import ReusingPool
from tensorrt_llm._torch.loading.cache import build_pool
from tensorrt_llm._torch.loading.memory import release_freed_memory
from tensorrt_llm._torch.loading.model import Model
from tensorrt_llm._torch.loading.settle import settle
from tensorrt_llm._torch.loading.speed_ups import compile_and_capture
from tensorrt_llm._torch.loading.summary import log_summary, log_unused_options
from tensorrt_llm._torch.runner.model_runner import ModelRunner
from tensorrt_llm.config.llm_args import LlmArgs


def assemble(
    given: LlmArgs,
    model: Model,
    make_pool: Callable[..., ReusingPool] = ReusingPool,
    make_runner: Callable[..., ModelRunner] = ModelRunner,
) -> tuple[LlmArgs, ReusingPool, ModelRunner]:
    """Also returns the settled arguments."""
    args = settle(given, model.checkpoint, model.decoder, model.relies_on_kv_scales)
    pool = build_pool(args, model, given.max_seq_len is not None, make_pool)
    runner = make_runner(model.decoder, model.forward, pool, args)
    compile_and_capture(runner, args, model)
    log_unused_options(given, model.decoder)
    log_summary(args, model.decoder, pool)
    release_idle_threads()
    release_freed_memory()
    return args, pool, runner
