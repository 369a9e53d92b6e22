"""Loads a model and builds the engine around it. Cheap checks come first."""

from dataclasses import dataclass
from typing import Any

from tensorrt_llm._torch.kernels.native import current_path
from tensorrt_llm._torch.kv_cache.pool import PageGeometry, PagePool
from tensorrt_llm._torch.models.cache_specs import add_transforms, layer_specs
from tensorrt_llm._torch.models.decoder import Decoder
from tensorrt_llm._torch.models.loader import load_config, load_decoder, load_tokenizer, model_dtype
from tensorrt_llm._torch.pyexecutor.device import choose_device
from tensorrt_llm._torch.pyexecutor.executor import Executor
from tensorrt_llm._torch.pyexecutor.memory import pool_pages
from tensorrt_llm._torch.pyexecutor.model_runner import ModelRunner
from tensorrt_llm.config.kv_cache import dtype_name, resolve_format
from tensorrt_llm.config.llm_args import LlmArgs
from tensorrt_llm.logger import logger


@dataclass(frozen=True)
class Engine:
    args: LlmArgs  # With everything that was left open settled.
    tokenizer: Any
    decoder: Decoder
    pool: PagePool
    executor: Executor


def load_engine(args: LlmArgs) -> Engine:
    cache_config = args.kv_cache_config
    if ignored := args.options_without_effect() + cache_config.options_without_effect():
        logger.info("These options have no effect here: %s", ", ".join(ignored))
    device = choose_device(args)
    config = load_config(args)
    cache_format, recipe = resolve_format(cache_config, model_dtype(args, config))
    tokenizer = load_tokenizer(args)
    decoder = load_decoder(args, config, device)

    specs = layer_specs(decoder, cache_config)
    geometry = PageGeometry.of(specs)
    pages = pool_pages(cache_config, geometry, decoder.max_seq_len, args.max_batch_size, device)
    capacity = geometry.tokens_in(pages)
    if capacity + 1 < decoder.max_seq_len:  # The last token of a sequence is never cached.
        shortfall = f"the KV cache holds {capacity:,} tokens but max_seq_len is {decoder.max_seq_len:,}"
        if args.max_seq_len is not None:
            raise ValueError(f"{shortfall}; lower max_seq_len, or raise the limits in kv_cache_config")
        logger.warning("Longer requests will be refused: %s", shortfall)
    pool = PagePool(add_transforms(specs, decoder, cache_config.calibration_file), pages, device)

    args = args.frozen_copy(
        device=str(device),
        dtype=dtype_name(decoder.dtype),
        max_seq_len=decoder.max_seq_len,
        kv_cache_config=cache_config.frozen_copy(dtype=cache_format.name, recipe=recipe.name),
    )
    _log_summary(args, decoder, pool)
    return Engine(args, tokenizer, decoder, pool, Executor(ModelRunner(decoder, pool, args), pool, tokenizer, args))


def _log_summary(args: LlmArgs, decoder: Decoder, pool: PagePool) -> None:
    geometry, cache = pool.geometry, args.kv_cache_config
    kernels = f"{current_path()} kernels" if args.attn_backend == "TRTLLM" else "attention in plain torch"
    bf16 = sum(2 * shape.kv_heads * (shape.key_dim + shape.value_dim) for shape in decoder.shapes)
    logger.info(
        f"Running on {args.device} in {args.dtype} with {kernels}. KV cache: {cache.dtype}, recipe {cache.recipe}, "
        f"{geometry.bytes_per_token:,} bytes a token (BF16: {bf16:,}); up to {pool.memory.nbytes / 2**20:,.0f} MiB, "
        f"for {geometry.tokens_in(pool.num_pages):,} tokens or "
        f"{pool.num_pages // geometry.pages_for(decoder.max_seq_len):,} sequences of {decoder.max_seq_len:,}"
    )
