"""Builds the cache: what each layer keeps, its calibration, and the pool's size."""

from collections.abc import Callable
from dataclasses import replace

from tensorrt_llm._torch.calibration.cache_specs import add_checkpoint_scales, layer_specs
from tensorrt_llm._torch.calibration.shared import add_shared_transforms
from tensorrt_llm._torch.kernels.cuda import runtime
from tensorrt_llm._torch.kv_cache.geometry import PageGeometry
from tensorrt_llm._torch.kv_cache.pool import PagePool
from tensorrt_llm._torch.kv_cache.reuse import ReusingPool
from tensorrt_llm._torch.loading.memory import host_size, pool_size
from tensorrt_llm._torch.loading.model import Model
from tensorrt_llm._torch.models.decoder import Decoder
from tensorrt_llm._torch.modules.mixers.recurrent import StateFormat
from tensorrt_llm._torch.runner.model_runner import ModelRunner
from tensorrt_llm.config.llm_args import LlmArgs
from tensorrt_llm.logger import logger
from tensorrt_llm.quantization.checkpoint.configs import CALIBRATION_FILE
from tensorrt_llm.quantization.spec import LayerSpec

# A sliding layer needs pages for its window and for a chunk, so a prompt's chunks stay this short.
_SLIDING_CHUNK = 1024


def build_pool(
    args: LlmArgs, model: Model, must_hold_longest: bool, make_pool: Callable[..., ReusingPool]
) -> ReusingPool:
    """`args` are settled. The size is checked before calibrating, which takes a while."""
    decoder, plan, config, max_drafts = model.decoder, model.checkpoint.plan, args.kv_cache_config, args.max_drafts
    specs = add_checkpoint_scales(layer_specs(decoder, config, max_drafts), decoder, plan.kv_cache if plan else None)
    lookahead = min(args.max_num_tokens, _SLIDING_CHUNK) if args.enable_chunked_prefill else args.max_num_tokens
    state_bytes = [each.state_bytes(StateFormat(config.state_dtype, max_drafts)) for each in decoder.recurrent_layers]
    geometry = replace(PageGeometry.of(specs, lookahead, state_bytes), snapshots=config.mamba_state_config.policy())
    size, on_host = _size(args, decoder, geometry, must_hold_longest), host_size(config, geometry, decoder.ranks)
    specs = _calibrated(specs, args, model)
    if (gpu := runtime.gpu_index(decoder.device)) is not None:
        rehearsal = ModelRunner(decoder, model.forward, PagePool(specs, 1, decoder.device, geometry=geometry), args)
        size = _size(args, decoder, geometry, must_hold_longest, runtime.working_memory(gpu, rehearsal.rehearse))
    pages, state_slots = size
    if shortfall := _shortfall(geometry.tokens_in(pages), decoder):
        logger.warning("Longer requests will be refused: %s", shortfall)
    return make_pool(specs, pages, decoder.device, decoder.max_seq_len, geometry, state_slots, on_host)


def _calibrated(specs: list[LayerSpec], args: LlmArgs, model: Model) -> list[LayerSpec]:
    file = args.kv_cache_config.calibration_file
    if file is None and model.checkpoint.plan and specs[0].recipe.calibrated and args.load_format != "dummy":
        file = model.checkpoint.find(CALIBRATION_FILE)
    return add_shared_transforms(specs, model.decoder, file)


def _size(
    args: LlmArgs, decoder: Decoder, geometry: PageGeometry, must_hold_longest: bool, working: int = 0
) -> tuple[int, int]:
    config, limits = args.kv_cache_config, (decoder.max_seq_len, args.max_batch_size)
    pages, slots = pool_size(
        config, geometry, *limits, decoder.device, working, config.enable_block_reuse, decoder.ranks
    )
    if must_hold_longest and (shortfall := _shortfall(geometry.tokens_in(pages), decoder)):
        raise ValueError(f"{shortfall}; lower max_seq_len, or raise the limits in kv_cache_config")
    return pages, slots


def _shortfall(capacity: int, decoder: Decoder) -> str | None:
    if capacity + 1 >= decoder.max_seq_len:  # The last token of a sequence is never cached.
        return None
    return f"the KV cache holds {capacity:,} tokens but max_seq_len is {decoder.max_seq_len:,}"
