"""How much memory the cache gets. Recurrent states, if the model has them, take up to half of it."""

import ctypes
import sys

import psutil
import torch

from tensorrt_llm._torch.distributed.ranks import ALONE, Ranks
from tensorrt_llm._torch.kernels.cuda import runtime
from tensorrt_llm._torch.kv_cache.geometry import PageGeometry
from tensorrt_llm._torch.loading.cgroups import memory_headroom
from tensorrt_llm.config.kv_cache import KvCacheConfig

# Main memory is shared with the user's other programs, so with no limit given the pool takes this much of what is free.
_MODEST_FRACTION = 0.25
_SLOTS_FOR_A_SEQUENCE = 4  # Its own, snapshots of its prompt and its answer, and the snapshot that replaces one.


def free_memory(device: torch.device) -> int:
    gpu = runtime.gpu_index(device)
    return _free_main_memory() if gpu is None else runtime.free_memory(gpu)


def _free_main_memory() -> int:
    free, headroom = psutil.virtual_memory().available, memory_headroom()
    return free if headroom is None else max(0, min(free, headroom))


def pool_size(
    config: KvCacheConfig,
    geometry: PageGeometry,
    max_seq_len: int,
    max_batch_size: int,
    device: torch.device,
    working: int = 0,
    reuses: bool = False,
    ranks: Ranks = ALONE,
) -> tuple[int, int]:
    """Pages and state slots: the smallest limit that is set, and unless the pool `reuses`, what a batch could fill.

    `working` bytes of the free memory are set aside for a step's own tensors. All `ranks` get the same numbers.
    """
    sharers = ranks.on_this_machine if device.type == "cpu" else 1
    free = ranks.least(max(free_memory(device) // sharers - working, 0))
    fraction = config.free_gpu_memory_fraction
    if fraction == 1:
        raise ValueError("free_gpu_memory_fraction is 1, which leaves no memory to compute in; use at most 0.95")
    fraction_given = "free_gpu_memory_fraction" in config.model_fields_set and fraction is not None
    fraction = KvCacheConfig().free_gpu_memory_fraction if fraction is None else fraction
    limits = {f"free_gpu_memory_fraction={fraction}": int(free * (fraction or 0))}
    if config.max_gpu_total_bytes:
        limits[f"max_gpu_total_bytes={config.max_gpu_total_bytes:,}"] = config.max_gpu_total_bytes
    setting, budget = min(limits.items(), key=lambda limit: limit[1])
    longest, state_bytes = geometry.pages_for(max_seq_len), sum(geometry.state_bytes)
    if budget < (least := geometry.pages_for(1) * geometry.page_bytes + state_bytes):
        raise ValueError(
            f"the KV cache gets {budget // geometry.page_bytes * geometry.page_bytes:,} bytes under {setting}, "
            f"but even the shortest sequence needs {least:,}; raise that limit"
        )

    wanted = budget
    if runtime.gpu_index(device) is None and not (fraction_given or config.max_gpu_total_bytes or config.max_tokens):
        wanted = min(budget, int(free * _MODEST_FRACTION))
    slots = 0
    if state_bytes:  # Each is of use only with a page.
        slots = max(1, min(wanted // 2 // state_bytes, wanted // least))
        slots = min(slots, max_batch_size * (_SLOTS_FOR_A_SEQUENCE if reuses else 1))
    pages, modest = ((each - slots * state_bytes) // geometry.page_bytes for each in (budget, wanted))
    pages = min(pages, max(longest, modest))
    if config.max_tokens:
        pages = min(pages, len(geometry.groups) * (geometry.ring_pages + geometry.blocks_for(config.max_tokens)))
    # Pages that no batch can fill are still of use, to keep prefixes.
    return pages if reuses else min(pages, longest * max_batch_size), min(slots, pages)


def host_size(config: KvCacheConfig, geometry: PageGeometry, ranks: Ranks = ALONE) -> tuple[int, int]:
    size, free = config.host_cache_size or 0, _free_main_memory() // ranks.on_this_machine
    if size and not geometry.page_bytes <= size <= free:
        raise ValueError(
            f"host_cache_size is {size:,} bytes but must be from one page ({geometry.page_bytes:,}) "
            f"to the free main memory ({free:,}); change it, or leave it out"
        )
    state_bytes = sum(geometry.state_bytes)
    slots = size // 2 // state_bytes if state_bytes else 0
    return (size - slots * state_bytes) // geometry.page_bytes, slots


def release_freed_memory() -> None:
    """Gives the gaps in the heap, such as loading leaves between the weights, back to the system. glibc would not."""
    if trim := sys.platform == "linux" and getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
