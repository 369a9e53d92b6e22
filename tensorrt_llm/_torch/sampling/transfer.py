"""Brings all that the host needs of a step from the device, in one copy."""

from collections.abc import Callable

import torch
from torch import Tensor

from tensorrt_llm._torch.kernels.cuda import runtime


class Transfer:
    def __init__(self) -> None:
        self._tensors: list[Tensor] = []
        self._wait: Callable[[], None] = lambda: None

    def add(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Returns what gives the host's copy, after `wait`. That is a view, which keeps all the others."""
        index = len(self._tensors)
        self._tensors.append(tensor)
        return lambda: self._tensors[index]

    def start(self) -> None:
        tensors = self._tensors
        if not tensors or runtime.gpu_index(device := tensors[0].device) is None:
            return
        order = sorted(range(len(tensors)), key=lambda index: -tensors[index].itemsize)  # So that each is aligned.
        joined = torch.cat([tensors[index].contiguous().view(-1).view(torch.uint8) for index in order])
        parts = runtime.download(joined).split([tensors[index].nbytes for index in order])
        for index, part in zip(order, parts, strict=True):
            tensors[index] = part.view(tensors[index].dtype).view(tensors[index].shape)
        self._wait = runtime.fence(device)

    def wait(self) -> None:
        self._wait()
