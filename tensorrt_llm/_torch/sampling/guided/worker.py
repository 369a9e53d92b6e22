"""The fork server's program. It reads the vocabulary once, and forks a worker for each socket that it is sent."""

import gc
import os
import resource
import signal
import socket
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

import psutil
from llguidance import LLMatcher

from tensorrt_llm._torch.sampling.guided import protocol
from tensorrt_llm._torch.sampling.guided.compiler import compile_grammar
from tensorrt_llm._torch.sampling.guided.protocol import Reply, Source, State, Step
from tensorrt_llm._torch.sampling.guided.tokens import Tokens


def main() -> None:
    """Its standard input is a socket to the engine, which closes however the engine's process ends."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # systemd sends it to every process, while the server still drains.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the workers.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    engine = socket.socket(fileno=sys.stdin.fileno())
    try:
        with Connection(os.dup(engine.fileno())) as connection:
            tokens = Tokens(*connection.recv())
            connection.send("ready")
        gc.freeze()  # A worker's collections then leave these pages shared.
        size = psutil.Process().memory_info().vms
        while descriptors := socket.recv_fds(engine, 1, 1)[1]:
            with Connection(descriptors[0]) as connection, suppress(ConnectionError):
                try:
                    if os.fork() == 0:
                        engine.close()
                        _work(connection, tokens, size)
                except OSError as error:  # The other workers go on.
                    connection.send(error)
    except (EOFError, ConnectionError):  # The engine has gone.
        pass
    finally:
        for each in signal.SIGHUP, signal.SIGCONT:
            os.killpg(os.getpid(), each)  # It leads a session that holds only itself and its workers.
        with suppress(ChildProcessError):
            os.wait()  # With SIGCHLD ignored, this waits for all of them.
    os._exit(0)  # Freeing the vocabulary would only delay the engine's shutdown.


def _work(engine: Connection, tokens: Tokens, size: int) -> NoReturn:
    try:
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        if sys.platform == "linux":  # If the machine runs out of memory, a worker goes before the engine.
            Path("/proc/self/oom_score_adj").write_text("1000")
        _serve(engine, tokens, size)
    except (EOFError, ConnectionError, MemoryError):  # The engine is done with it, or reports the limits.
        pass
    except BaseException:  # noqa: BLE001 - it must not return into the fork server's loop.
        traceback.print_exc()
    os._exit(0)


def _serve(engine: Connection, tokens: Tokens, size: int) -> NoReturn:
    while True:
        step: Step = engine.recv()
        if step.source:
            grammar = None  # The last one's memory is free for this one.
            grammar = _Grammar(step.source, step.compile_seconds, tokens, size)
        assert grammar
        states = grammar.follow(step)
        # Page faults also count what it has copied from the fork server, which its resident size does not show.
        taken = resource.getrusage(resource.RUSAGE_SELF).ru_minflt * resource.getpagesize()
        is_small = taken < protocol.MAX_SMALL_BYTES
        engine.send(Reply(states, is_small, not is_small and grammar.is_full()))


class _Grammar:
    """Follows any number of answers through one grammar, within the limits."""

    def __init__(self, source: Source, compile_seconds: float, tokens: Tokens, size: int) -> None:
        """`size` is that of a new worker's address space."""
        self._tokens, self._size, self._most_answers = tokens, size, 0
        self._first_size: int | None = None
        self._matchers: dict[int, LLMatcher] = {}
        self._limit(compile_seconds)
        try:
            self._start = compile_grammar(source, tokens)
            self._first = self._state(self._start)
        except (ValueError, RecursionError) as error:
            self._first = _failure(str(error))
        self._limit(protocol.MAX_SAVED_SECONDS)

    def follow(self, step: Step) -> list[State]:
        for answer in step.ended:
            self._matchers.pop(answer, None)
        # Freed memory is rarely given back, so the limit does not shrink as answers end.
        self._most_answers = max(self._most_answers, len(self._matchers | step.tokens))
        saved = min(signal.getitimer(signal.ITIMER_PROF)[0], protocol.MAX_SAVED_SECONDS)
        self._limit(saved + protocol.SECONDS_PER_TOKEN * sum(map(len, step.tokens.values())))
        return [self._advance(answer, token_ids) for answer, token_ids in step.tokens.items()]

    def is_full(self) -> bool:
        """Most of what long answers take is llguidance's cache of lexer states, which a new worker starts without."""
        size = psutil.Process().memory_info().vms - self._size
        if self._first_size is None:
            self._first_size = size
        return size > 0.6 * self._max_bytes and size - self._first_size > 0.2 * self._max_bytes

    @property
    def _max_bytes(self) -> int:
        return protocol.MAX_BYTES + protocol.MAX_BYTES_PER_ANSWER * self._most_answers

    def _advance(self, answer: int, token_ids: list[int]) -> State:
        if self._first.error or not token_ids:
            return self._first
        if answer not in self._matchers:
            self._matchers[answer] = self._start.deep_copy()
        self._matchers[answer].consume_tokens(token_ids)
        return self._state(self._matchers[answer])

    def _limit(self, seconds: float) -> None:
        """SIGPROF ends the process, and so does a failed allocation in native code."""
        signal.setitimer(signal.ITIMER_PROF, seconds)
        resource.setrlimit(
            resource.RLIMIT_AS, (self._size + self._max_bytes, resource.getrlimit(resource.RLIMIT_AS)[1])
        )

    def _state(self, matcher: LLMatcher) -> State:
        self._tokens.unspelled = ""
        mask, matches = matcher.compute_bitmask(), matcher.is_accepting()
        if self._tokens.unspelled:
            return _failure(f"it forces {self._tokens.unspelled!r}, which the model's tokens cannot spell")
        if matcher.is_error():
            return _failure(matcher.get_error())
        return State(mask, matches, matcher.is_stopped())


def _failure(message: str) -> State:
    """llguidance may quote all of the grammar, several times."""
    lines = message.removesuffix("<non-verbose/>").rstrip().splitlines()[:8]
    return State(error="\n".join(line if len(line) <= 240 else f"{line[:120]} … {line[-120:]}" for line in lines))


if __name__ == "__main__":
    main()
