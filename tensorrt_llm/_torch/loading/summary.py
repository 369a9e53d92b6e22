"""What the log says once an engine is loaded."""

from tensorrt_llm._torch.kernels.cuda import runtime
from tensorrt_llm._torch.kv_cache.pool import PagePool
from tensorrt_llm._torch.loading.device import describe_kernels
from tensorrt_llm._torch.loading.install import describe_weights
from tensorrt_llm._torch.models.decoder import Decoder
from tensorrt_llm.config.llm_args import LlmArgs
from tensorrt_llm.config.without_effect import options_without_effect
from tensorrt_llm.logger import logger

_GPU_OPTIONS = ("cuda_graph_config", "disable_overlap_scheduler")


def log_unused_options(given: LlmArgs, decoder: Decoder) -> None:
    on_cpu, link = runtime.gpu_index(decoder.device) is None, given.cache_transceiver_config
    unused = [
        name for name in _GPU_OPTIONS if on_cpu and name in given.model_fields_set and getattr(given, name) is not None
    ]
    unused += options_without_effect(given)
    if given.guided_decoding_backend == "xgrammar":
        unused.append("guided_decoding_backend=xgrammar (llguidance follows the same schemas and grammars)")
    if link is not None and link.backend not in (None, "DEFAULT"):
        unused.append(f"backend={link.backend} (pages travel on sockets)")
    if unused:
        logger.info("These options have no effect here: %s", ", ".join(unused))


def log_summary(args: LlmArgs, decoder: Decoder, pool: PagePool) -> None:
    geometry, cache = pool.geometry, args.kv_cache_config
    for line in describe_weights(decoder.model):
        logger.info(line)
    bf16 = bf16_bytes_per_token(pool)
    longest = geometry.pages_for(decoder.max_seq_len)
    sequences = min(pool.num_pages // longest, pool.state_slots if geometry.state_bytes else pool.num_pages)
    if decoder.ranks.size > 1:
        logger.info("The model is split over %d ranks. The next line's bytes are each one's", decoder.ranks.size)
    logger.info(
        f"Running on {args.device} in {args.dtype} with {describe_kernels(args, decoder.device)}. "
        f"KV cache: {cache.dtype}, recipe {cache.recipe}, "
        f"{geometry.bytes_per_token:,} bytes a token (BF16: {bf16:,}); up to {pool.nbytes / 2**20:,.0f} MiB, "
        f"for {pool.num_pages // len(geometry.groups) * geometry.tokens_per_block:,} tokens or "
        f"{sequences:,} sequences of {decoder.max_seq_len:,}"
    )
    if state := sum(geometry.state_bytes):
        logger.info(
            f"That includes {pool.state_slots:,} recurrent states, one for each running sequence and each prefix "
            f"snapshot. A state takes {state:,} bytes, as much as {state // geometry.bytes_per_token:,} tokens, so a "
            f"sequence of {decoder.max_seq_len:,} takes {state + longest * geometry.page_bytes:,} bytes in all"
        )


def bf16_bytes_per_token(pool: PagePool) -> int:
    specs = [layer.spec for layer in pool.layers]
    index = sum(spec.index.dim // spec.index.ratio for spec in specs if spec.index)
    return 2 * (sum(spec.kv_heads * (spec.key.dim + spec.value.dim) for spec in specs) + index)
