"""A time limit on Python code that has none of its own. Jinja cannot be told to stop."""

import inspect
import json.encoder
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from types import FrameType

_CALLS_PER_CHECK = 64


@contextmanager
def cpu_limit(seconds: float) -> Iterator[None]:
    """Raises TimeoutError at a function call, once this thread has computed for so long. Waiting does not count."""
    deadline, calls, is_late = time.thread_time() + seconds, count(1), False

    def on_call(frame: FrameType, *_: object) -> None:
        nonlocal is_late
        if next(calls) % _CALLS_PER_CHECK == 0:
            is_late = time.thread_time() > deadline
        if is_late and _propagates_errors(frame):
            raise TimeoutError(f"the limit of {seconds} s has passed")

    previous = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(previous)


def _propagates_errors(frame: FrameType) -> bool:
    """An unfinished generator is also entered as it is freed, where errors are ignored. json finishes its own."""
    return not frame.f_code.co_flags & inspect.CO_GENERATOR or frame.f_globals is vars(json.encoder)
