"""A time limit on rendering a template. Jinja has none, so a trace function stops it."""

import inspect
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from types import FrameType

_CALLS_PER_CHECK = 64


@contextmanager
def cpu_limit(seconds: float) -> Iterator[None]:
    """Raises TimeoutError at a call into Jinja, once this thread has computed for so long. Waiting does not count."""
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
    """Errors are ignored in a finalizer, and in an unfinished generator as it is freed. json finishes its own."""
    module, is_generator = frame.f_globals.get("__name__", ""), frame.f_code.co_flags & inspect.CO_GENERATOR
    return bool(module == "json.encoder" or (module.startswith("jinja2.") and not is_generator))
