"""What each rank builds for itself: its weights, its pool and its runner. Cheap checks come first."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tensorrt_llm._torch.distributed.commands import Followers
from tensorrt_llm._torch.distributed.ranks import ALONE, Ranks
from tensorrt_llm._torch.kernels.attention import check_gpu_format
from tensorrt_llm._torch.kernels.cuda import runtime
from tensorrt_llm._torch.kernels.cpu.native import release_idle_threads
from tensorrt_llm._torch.kv_cache.geometry import PageGeometry
from tensorrt_llm._torch.kv_cache.pool import PagePool
from tensorrt_llm._torch.kv_cache.reuse import ReusingPool
from tensorrt_llm._torch.calibration.cache_specs import add_checkpoint_scales, follow_checkpoint, layer_specs
from tensorrt_llm._torch.loading.checkpoint import Checkpoint, open_checkpoint
from tensorrt_llm._torch.models.decoder import Decoder
from tensorrt_llm._torch.loading.install import describe_weights
from tensorrt_llm._torch.loading.loader import build_decoder, build_share, load_source, load_tokenizer, model_dtype
from tensorrt_llm._torch.calibration.shared import add_shared_transforms
from tensorrt_llm._torch.modules.fused_moe import FusedMoE
from tensorrt_llm._torch.loading.cgroups import limit_threads
from tensorrt_llm._torch.loading.device import choose_device, describe_kernels
from tensorrt_llm._torch.loading.memory import host_pages, pool_pages, release_freed_memory
from tensorrt_llm._torch.runner.model_runner import ModelRunner
from tensorrt_llm.config.kv_cache import dtype_name, resolve_format
from tensorrt_llm.config.llm_args import LlmArgs
from tensorrt_llm.config.without_effect import options_without_effect
from tensorrt_llm.logger import logger
from tensorrt_llm.quantization.checkpoint.configs import CALIBRATION_FILE

# A sliding layer needs pages for its window and for a chunk, so a prompt's chunks stay this short.
_SLIDING_CHUNK = 1024


@dataclass(frozen=True)
class Model:
    """What several engines can share, if they take turns."""

    checkpoint: Checkpoint
    tokenizer: Any
    decoder: Decoder
    followers: Followers | None = None  # On the leader of several ranks.
    number: int = 0  # What the followers know it by.
    release: Callable[[], object] = lambda: None  # Frees the followers' parts, without waiting for garbage collection.

    @property
    def relies_on_kv_scales(self) -> bool:
        """Our own exports hold KV scales too, but only for other engines: they come with a calibration."""
        plan, is_complete = self.checkpoint.plan, len(self.decoder.kv_scales) == 2 * len(self.decoder.shapes)
        return is_complete and not (plan and plan.kv_recipe)


class Prepared(NamedTuple):
    """All that is known before the weights are read."""

    args: LlmArgs
    checkpoint: Checkpoint
    tokenizer: Any
    dtype: torch.dtype
    device: torch.device


def prepare(args: LlmArgs) -> Prepared:
    limit_threads()
    device = choose_device(args.device)
    describe_kernels(args, device)
    checkpoint = open_checkpoint(args)
    dtype = model_dtype(args, checkpoint.config, on_gpu=runtime.gpu_index(device) is not None)
    settled = _settle_cache(args, checkpoint, dtype, device)
    return Prepared(settled, checkpoint, load_tokenizer(args, checkpoint), dtype, device)


def load_weights(prepared: Prepared, ranks: Ranks = ALONE) -> Model:
    args, checkpoint, tokenizer, dtype, device = prepared
    if ranks.size == 1:
        return Model(checkpoint, tokenizer, build_decoder(args, load_source(args, checkpoint, dtype, device), device))
    source = load_source(args, checkpoint, dtype, torch.device("cpu"))  # The whole might not fit on a GPU.
    return Model(checkpoint, tokenizer, build_share(args, source, device, checkpoint.plan, ranks))


def _settle_cache(
    args: LlmArgs, checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device, has_kv_scales: bool = False
) -> LlmArgs:
    config = follow_checkpoint(args.kv_cache_config, checkpoint.plan)
    cache_format, recipe = resolve_format(config, dtype, has_kv_scales)
    if runtime.gpu_index(device) is not None and args.attn_backend == "TRTLLM":
        check_gpu_format(cache_format)
    return args.frozen_copy(kv_cache_config=config.frozen_copy(dtype=cache_format.name, recipe=recipe.name))


def assemble(
    args: LlmArgs,
    model: Model,
    make_pool: Callable[..., ReusingPool] = ReusingPool,
    make_runner: Callable[..., ModelRunner] = ModelRunner,
) -> tuple[LlmArgs, ReusingPool, ModelRunner]:
    """Also returns the arguments, with everything that was left open settled."""
    checkpoint, decoder, plan = model.checkpoint, model.decoder, model.checkpoint.plan
    device = choose_device(args.device)
    gpu, kernels = runtime.gpu_index(device), describe_kernels(args, device)
    settled = _settle_cache(args, checkpoint, decoder.dtype, device, model.relies_on_kv_scales).frozen_copy(
        device=str(device), dtype=dtype_name(decoder.dtype), max_seq_len=decoder.max_seq_len
    )
    cache_config = settled.kv_cache_config
    if plan is not None:
        settled._weights = plan.quant_config
        if plan.kv_cache and args.kv_cache_config.dtype not in ("auto", plan.kv_cache):
            logger.warning(
                "The KV cache is %s, as asked, though the checkpoint names %s", cache_config.dtype, plan.kv_cache
            )

    specs = add_checkpoint_scales(layer_specs(decoder, cache_config), decoder, plan.kv_cache if plan else None)
    lookahead = min(args.max_num_tokens, _SLIDING_CHUNK) if args.enable_chunked_prefill else args.max_num_tokens
    geometry = PageGeometry.of(specs, lookahead)
    pages, spare_pages = _count_pages(args, decoder, geometry), host_pages(cache_config, geometry, decoder.ranks)
    file = cache_config.calibration_file
    if file is None and plan and specs[0].recipe.calibrated and args.load_format != "dummy":
        file = checkpoint.find(CALIBRATION_FILE)
    specs = add_shared_transforms(specs, decoder, file)
    if gpu is not None:
        rehearsal = ModelRunner(decoder, PagePool(specs, 1, device), settled)
        pages = _count_pages(args, decoder, geometry, runtime.working_memory(gpu, rehearsal.rehearse))
    pool = make_pool(specs, pages, device, decoder.max_seq_len, geometry, spare_pages)
    runner = make_runner(decoder, pool, settled)

    _speed_up(runner, args, decoder, gpu)
    _log_summary(settled, kernels, decoder, pool)
    release_idle_threads()
    release_freed_memory()
    return settled, pool, runner


def _speed_up(runner: ModelRunner, args: LlmArgs, decoder: Decoder, gpu: int | None) -> None:
    ignored, link = options_without_effect(args), args.cache_transceiver_config
    if link is not None and link.backend not in (None, "DEFAULT"):
        ignored.append(f"backend={link.backend} (pages travel on sockets)")
    if args.torch_compile_config is not None:
        logger.info("Compiling the model")
        runner.compile(args.torch_compile_config)
    elif decoder.ranks.size == 1:
        runner.record_replay()
    if args.cuda_graph_config is not None:
        if gpu is None:
            ignored[:0] = {"cuda_graph_config"} & args.model_fields_set
        elif obstacle := _obstacle_to_graphs(args, decoder):
            logger.info("Decoding runs without CUDA graphs, since %s", obstacle)
        else:
            runner.record_graphs(gpu, args.cuda_graph_config)
    if ignored:
        logger.info("These options have no effect here: %s", ", ".join(ignored))


def _count_pages(args: LlmArgs, decoder: Decoder, geometry: PageGeometry, working: int = 0) -> int:
    config, sizes = args.kv_cache_config, (decoder.max_seq_len, args.max_batch_size)
    pages = pool_pages(config, geometry, *sizes, decoder.device, working, config.enable_block_reuse, decoder.ranks)
    if args.max_seq_len is not None and (shortfall := _shortfall(geometry.tokens_in(pages), decoder)):
        raise ValueError(f"{shortfall}; lower max_seq_len, or raise the limits in kv_cache_config")
    return pages


def _shortfall(capacity: int, decoder: Decoder) -> str | None:
    if capacity + 1 >= decoder.max_seq_len:  # The last token of a sequence is never cached.
        return None
    return f"the KV cache holds {capacity:,} tokens but max_seq_len is {decoder.max_seq_len:,}"


def _obstacle_to_graphs(args: LlmArgs, decoder: Decoder) -> str | None:
    if args.attn_backend != "TRTLLM":
        return f"the {args.attn_backend} backend reads the batch's lengths on the host"
    has_experts = any(isinstance(each, FusedMoE) for each in decoder.model.modules())
    return "the experts' routing is read on the host" if has_experts else None


def _log_summary(args: LlmArgs, kernels: str, decoder: Decoder, pool: PagePool) -> None:
    geometry, cache = pool.geometry, args.kv_cache_config
    capacity = geometry.tokens_in(pool.num_pages)
    if shortfall := _shortfall(capacity, decoder):
        logger.warning("Longer requests will be refused: %s", shortfall)
    for line in describe_weights(decoder.model):
        logger.info(line)
    bf16 = sum(2 * shape.kv_heads * (shape.key_dim + shape.value_dim) for shape in decoder.shapes)
    if decoder.ranks.size > 1:
        logger.info("The model is split over %d ranks. The next line's bytes are each one's", decoder.ranks.size)
    logger.info(
        f"Running on {args.device} in {args.dtype} with {kernels}. KV cache: {cache.dtype}, recipe {cache.recipe}, "
        f"{geometry.bytes_per_token:,} bytes a token (BF16: {bf16:,}); up to {pool.memory.nbytes / 2**20:,.0f} MiB, "
        f"for {pool.num_pages // len(geometry.groups) * geometry.tokens_per_block:,} tokens or "
        f"{pool.num_pages // geometry.pages_for(decoder.max_seq_len):,} sequences of {decoder.max_seq_len:,}"
    )
