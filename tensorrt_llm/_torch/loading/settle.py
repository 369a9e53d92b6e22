"""Replaces each `auto` and open default in the arguments with what it comes to for a model."""

import torch

from tensorrt_llm._torch.calibration.cache_specs import follow_checkpoint
from tensorrt_llm._torch.kernels.attention import check_gpu_format
from tensorrt_llm._torch.kernels.cuda import runtime
from tensorrt_llm._torch.loading.checkpoint import Checkpoint
from tensorrt_llm._torch.loading.device import choose_device
from tensorrt_llm._torch.models.decoder import Decoder
from tensorrt_llm.config.kv_cache import dtype_name, resolve_format
from tensorrt_llm.config.llm_args import LlmArgs
from tensorrt_llm.logger import logger


def settle_cache_format(
    args: LlmArgs, checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device, has_kv_scales: bool = False
) -> LlmArgs:
    config = follow_checkpoint(args.kv_cache_config, checkpoint.plan)
    cache_format, recipe = resolve_format(config, dtype, has_kv_scales)
    if runtime.gpu_index(device) is not None and args.attn_backend == "TRTLLM":
        check_gpu_format(cache_format)
    return args.frozen_copy(kv_cache_config=config.frozen_copy(dtype=cache_format.name, recipe=recipe.name))


def settle(args: LlmArgs, checkpoint: Checkpoint, decoder: Decoder, has_kv_scales: bool) -> LlmArgs:
    device, plan = choose_device(args.device), checkpoint.plan
    settled = settle_cache_format(args, checkpoint, decoder.dtype, device, has_kv_scales).frozen_copy(
        device=str(device), dtype=dtype_name(decoder.dtype), max_seq_len=decoder.max_seq_len
    )
    if plan is not None:
        settled._weights = plan.quant_config
        if plan.kv_cache and args.kv_cache_config.dtype not in ("auto", plan.kv_cache):
            chosen = settled.kv_cache_config.dtype
            logger.warning("The KV cache is %s, as asked, though the checkpoint names %s", chosen, plan.kv_cache)
    return settled
