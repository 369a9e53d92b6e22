"""Threads for work whose cost a client chooses: parsing, templating, tokenizing and serializing."""

import asyncio
from bisect import bisect_left
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from tensorrt_llm._torch.loading.memory import release_freed_memory

T = TypeVar("T")

SMALL_BYTES = 4 * 2**10  # Parsing or serializing this much takes less time than a switch to a thread.
_SIZE_CLASSES = SMALL_BYTES, 64 * 2**10, 2**20  # The upper ends of all but the last.


class Workers:
    """Each size class has its own queue, so a job never waits behind a much larger one.

    By default large jobs run one at a time, which bounds their memory. More threads would only compete for the GIL.
    """

    def __init__(self, threads: tuple[int, int, int, int] = (4, 1, 1, 1)) -> None:
        self._pools = [ThreadPoolExecutor(count, "tensorrt_llm worker") for count in threads]

    async def run(self, size: int, function: Callable[..., T], *arguments: Any) -> T:
        """`size` is about how many bytes the job reads or writes. If cancelled while it waits, it never runs."""
        pool = self._pools[bisect_left(_SIZE_CLASSES, size)]
        job = partial(_run_and_trim, function) if size > _SIZE_CLASSES[-1] else function
        return await asyncio.get_running_loop().run_in_executor(pool, job, *arguments)

    async def run_if_large(self, size: int, function: Callable[..., T], *arguments: Any) -> T:
        """For a job whose time depends on its size alone. A small one runs on the event loop."""
        return function(*arguments) if size <= SMALL_BYTES else await self.run(size, function, *arguments)


def _run_and_trim(function: Callable[..., T], *arguments: Any) -> T:
    """glibc keeps what a thread has freed for that thread alone, so the peaks of all threads would add up."""
    try:
        return function(*arguments)
    finally:
        release_freed_memory()
