"""vLLM's worker for this platform, and agreement among its ranks."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from vllm.distributed import parallel_state
from vllm.platforms import current_platform

__all__ = ["PlatformWorker", "largest_on_any_rank"]

if TYPE_CHECKING or current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as PlatformWorker
else:
    from vllm.v1.worker.gpu_worker import Worker as PlatformWorker


def largest_on_any_rank(values: Tensor, config: Any) -> Tensor:
    """Over the tensor-, data- and expert-parallel groups."""
    groups = [parallel_state.get_tp_group(), parallel_state.get_dp_group()]
    if config.model_config.is_moe:
        groups.append(parallel_state.get_ep_group())
    values = values.to("cpu", copy=True)
    for group in groups:
        if group.world_size > 1:
            torch.distributed.all_reduce(values, torch.distributed.ReduceOp.MAX, group.cpu_group)
    return values
