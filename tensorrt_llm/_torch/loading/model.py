"""The first half of loading: from arguments to a model on its device. Cheap checks come before the weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tensorrt_llm._torch.distributed.commands import Followers
from tensorrt_llm._torch.distributed.ranks import ALONE, Ranks
from tensorrt_llm._torch.kernels.cuda import runtime
from tensorrt_llm._torch.loading.cgroups import limit_threads
from tensorrt_llm._torch.loading.checkpoint import Checkpoint
from tensorrt_llm._torch.loading.device import choose_device, describe_kernels
from tensorrt_llm._torch.loading.opening import open_model
from tensorrt_llm._torch.loading.repository import Repository
from tensorrt_llm._torch.loading.settle import settle_cache_format
from tensorrt_llm._torch.loading.vision import Vision
from tensorrt_llm._torch.loading.weights import build_decoder, build_share, load_source, load_tokenizer, model_dtype
from tensorrt_llm._torch.models.decoder import Decoder, Forward
from tensorrt_llm._torch.models.lowering import choose_forward
from tensorrt_llm.config.llm_args import LlmArgs


@dataclass(frozen=True)
class Model:
    """What several engines can share, if they take turns."""

    checkpoint: Checkpoint
    tokenizer: Any
    decoder: Decoder
    forward: Forward  # Lowered, or the decoder's own.
    vision: Vision
    adapter: Repository | None = None  # If the `model` argument names one. Requests that name none then get it.
    followers: Followers | None = None  # On the leader of several ranks.
    number: int = 0  # What the followers know it by.
    release: Callable[[], object] = lambda: None  # Frees the followers' parts, without waiting for garbage collection.

    @property
    def relies_on_kv_scales(self) -> bool:
        """Our own exports hold KV scales too, but only for other engines: they come with a calibration."""
        plan, decoder = self.checkpoint.plan, self.decoder
        is_complete = all(decoder.kv_scale(layer, "k") for layer in decoder.cached_layers)
        return is_complete and not (plan and plan.kv_recipe)


class Prepared(NamedTuple):
    """All that is known before the weights are read."""

    args: LlmArgs
    checkpoint: Checkpoint
    tokenizer: Any
    dtype: torch.dtype
    device: torch.device
    adapter: Repository | None


def prepare(args: LlmArgs) -> Prepared:
    limit_threads()
    device = choose_device(args.device)
    describe_kernels(args, device)
    checkpoint, adapter = open_model(args)
    dtype = model_dtype(args, checkpoint.config, on_gpu=runtime.gpu_index(device) is not None)
    settled = settle_cache_format(args, checkpoint, dtype, device)
    if adapter and adapter.has("tokenizer_config.json") and args.tokenizer is None:
        args = args.frozen_copy(tokenizer=adapter.source, tokenizer_revision=adapter.revision)
    return Prepared(settled, checkpoint, load_tokenizer(args, checkpoint), dtype, device, adapter)


def load_weights(prepared: Prepared, ranks: Ranks = ALONE) -> Model:
    args, checkpoint, tokenizer, dtype, device, adapter = prepared
    if ranks.size == 1:
        decoder = build_decoder(args, load_source(args, checkpoint, dtype, device), device)
    else:
        source = load_source(args, checkpoint, dtype, torch.device("cpu"))  # The whole might not fit on a GPU.
        decoder = build_share(args, source, device, checkpoint.plan, ranks)
    vision = Vision(checkpoint, tokenizer, dtype, device, args.load_format == "dummy")
    return Model(checkpoint, tokenizer, decoder, choose_forward(decoder), vision, adapter)
