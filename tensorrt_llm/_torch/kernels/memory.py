"""Memory for what kernels read at every step. On a CPU, address translation costs less on huge pages."""

import mmap

import torch
from torch import Tensor

from tensorrt_llm.logger import logger

HUGE_PAGE = 2**21


def allocate_bytes(size: int, device: torch.device) -> Tensor:
    """On a CPU the system backs this memory only once it is written."""
    if size == 0 or device.type != "cpu" or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(size, dtype=torch.uint8, device=device)
    # Linux joins adjacent mappings, and would refuse to fork a process whose reserved ones exceed the machine's memory.
    unreserved = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Python names it from 3.13 on.
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | unreserved)
    try:
        memory.madvise(mmap.MADV_HUGEPAGE)
    except OSError as error:
        logger.debug("%d bytes are on small memory pages: %s", size, error)
    return torch.frombuffer(memory, dtype=torch.uint8)
