"""Runs the installed commands without importing torch again for each: in this process, or in a forked one."""

import contextlib
import io
import logging
import multiprocessing
import os
import re
import signal
import sys
import time
from importlib.metadata import entry_points
from unittest.mock import patch

# Nothing of ours, which may read the environment when it is imported.
_IMPORTED_ONCE = ["fastapi", "uvicorn", "transformers.models.llama.modeling_llama"]


def _main(program, words):
    with patch.object(sys, "argv", [program, *map(str, words)]):
        entry_points(group="console_scripts")[program].load()()


def run_command(program, *words, fails=False):
    """Returns what it printed."""
    from tensorrt_llm.logger import logger

    level, handler, output, status = logger.level, signal.getsignal(signal.SIGTERM), io.StringIO(), 0
    logger.addHandler(log := logging.StreamHandler(output))
    try:
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            _main(program, words)
    except SystemExit as end:
        status = end.code
    finally:
        logger.removeHandler(log)
        logger.setLevel(level)
        signal.signal(signal.SIGTERM, handler)
    assert bool(status) == fails, output.getvalue()
    return output.getvalue()


def _serve(log, words, environment):
    os.environ.clear()
    os.environ.update(environment)
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    _main("trtllm-serve", words)


@contextlib.contextmanager
def forked_server(log, *words, key="unused", **variables):
    """`trtllm-serve` with these words, which must choose a free port. `key` is the one that its client sends."""
    from tests.support.server import Server

    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_IMPORTED_ONCE)
    log.write_text("")
    process = context.Process(target=_serve, args=(log, words, os.environ | variables))
    process.start()
    try:
        deadline = time.monotonic() + 600
        while not (found := re.search(r"Serving on (\S+)\n", log.read_text())):
            assert process.is_alive(), log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.02)
        yield Server(found[1], key, process)
    finally:
        process.kill()
        process.join()
