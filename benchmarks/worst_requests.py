"""What the costliest request bodies do to a server: its memory, its /health, and a neighbour's stream.

python -m benchmarks.worst_requests [--seed S] [--random N] [--only TEXT] [--all]

The exit status is 1 if a body gets a 5xx or misses a target.
"""

import argparse
import itertools
import multiprocessing
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import httpx2
import psutil

from benchmarks import tiny_model
from benchmarks.costly_bodies import COMPLETIONS, Case, random_cases, worst_cases
from benchmarks.serving import serving
from benchmarks.timing import print_header, print_row

SERVER_FLAGS = "--kv_cache_dtype=nvfp4", "--kv_cache_bytes=32MB"
TARGETS = {"megabytes": 300, "health_seconds": 0.2, "token_seconds": 1.0}
_CAP_MEGABYTES = 1500  # Of growth. Beyond it the server is killed.
_CAP_SECONDS = 240
_JSON = {"Content-Type": "application/json"}


@dataclass
class Harm:
    name: str
    statuses: Counter[int] = field(default_factory=Counter)  # That of a stream which ends in an error is the error's.
    seconds: float = 0.0
    megabytes: float = 0.0  # The peak growth while the body is served, with child processes.
    total_megabytes: float = 0.0  # The same since the watch began, so with what all earlier bodies have left.
    health_seconds: float = 0.0
    token_seconds: float = 0.0  # The neighbour's longest wait, for a first token or a later one.


def _send(http: httpx2.Client, case: Case) -> int:
    deadline, ending = time.monotonic() + _CAP_SECONDS, b""
    with http.stream("POST", case.path, content=case.body, headers=_JSON) as response:
        for chunk in response.iter_raw():
            ending = (ending + chunk[-100:])[-100:]
            if time.monotonic() > deadline:
                raise TimeoutError(f"{case.name}: no end after {_CAP_SECONDS} s")
    if "event-stream" in response.headers["content-type"] and not ending.endswith(b"[DONE]\n\n"):
        return int(ending.rpartition(b'"code":"')[2][:3])
    return response.status_code


def _client(url: str) -> httpx2.Client:
    limits = httpx2.Limits(max_connections=None, keepalive_expiry=1)
    return httpx2.Client(base_url=url, timeout=_CAP_SECONDS, limits=limits, trust_env=False)


def _send_copies(url: str, case: Case) -> list[int]:
    """It runs in another process than the probes, which would otherwise count their waits for the senders' GIL."""
    with _client(url) as http, ThreadPoolExecutor(case.copies) as pool:
        return list(pool.map(_send, [http] * case.copies, [case] * case.copies))


class _Watch:
    """Each probe runs over and over in a thread of its own, and notes its worst in `harm`."""

    def __init__(self, http: httpx2.Client, pid: int) -> None:
        self._http, self._server = http, psutil.Process(pid)
        self.harm = Harm("warming up")
        self.probe_neighbour()
        self._first = self._before = self._resident_bytes()

    def begin(self, name: str) -> Harm:
        self.harm, self._before = Harm(name), self._resident_bytes()
        return self.harm

    def _note(self, name: str, value: float) -> None:
        setattr(self.harm, name, max(getattr(self.harm, name), value))

    def _resident_bytes(self) -> int:
        """Grammar workers are forks that share most of their pages, so they count by Linux's proportional set size."""
        total: int = self._server.memory_info().rss
        for process in self._server.children(recursive=True):
            with suppress(psutil.NoSuchProcess):  # A child may end at any time.
                if process.cmdline() != self._server.cmdline():  # Until its exec, a child has the server's own memory.
                    total += process.memory_full_info().pss
        return total

    def probe_memory(self) -> None:
        resident = self._resident_bytes()
        self._note("megabytes", (resident - self._before) / 1e6)
        self._note("total_megabytes", growth := (resident - self._first) / 1e6)
        if growth > _CAP_MEGABYTES:
            for process in (*self._server.children(recursive=True), self._server):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            raise MemoryError(f"{self.harm.name}: the server has grown by {growth:,.0f} MB")

    def probe_health(self) -> None:
        started = time.perf_counter()
        self._http.get("/health").raise_for_status()
        self._note("health_seconds", time.perf_counter() - started)

    def probe_neighbour(self) -> None:
        fields, last = {"prompt": "a", "max_tokens": 8, "ignore_eos": True, "stream": True}, time.perf_counter()
        with self._http.stream("POST", COMPLETIONS, json=fields) as response:
            for line in filter(None, response.raise_for_status().iter_lines()):
                if '"error":' in line:
                    raise RuntimeError(f"{self.harm.name}: the neighbour has failed with {line}")
                self._note("token_seconds", time.perf_counter() - last)
                last = time.perf_counter()


@contextmanager
def watching(url: str, process: subprocess.Popen[bytes]) -> Iterator[Callable[[Case], Harm]]:
    """Gives a function that sends a case. It raises if the server ends, passes a cap, or fails the neighbour."""
    with _client(url) as http, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as sender:
        sender.submit(_send_copies, url, Case("warming up", COMPLETIONS, b"{}", 1)).result()
        watch = _Watch(http, process.pid)

        def measure(case: Case) -> Harm:
            harm = watch.begin(case.name)
            done, started = threading.Event(), time.perf_counter()

            def repeat(probe: Callable[[], None]) -> None:
                probe()
                while not done.wait(0.02):
                    probe()

            with ThreadPoolExecutor(3) as pool:
                probes = [
                    pool.submit(repeat, x) for x in (watch.probe_memory, watch.probe_health, watch.probe_neighbour)
                ]
                try:
                    harm.statuses.update(sender.submit(_send_copies, url, case).result())
                    harm.seconds = time.perf_counter() - started
                finally:
                    done.set()
                    for probe in probes:
                        probe.result()
            return harm

        yield measure


def _print(harm: Harm) -> None:
    statuses = ", ".join(f"{count} x {status}" if count > 1 else str(status) for status, count in harm.statuses.items())
    seconds = (f"{each:.2f}" for each in (harm.seconds, harm.health_seconds, harm.token_seconds))
    print_row(harm.name, statuses, f"{harm.megabytes:.0f}", f"{harm.total_megabytes:.0f}", *seconds)


def _misses(harm: Harm) -> bool:
    return max(harm.statuses) >= 500 or any(getattr(harm, name) > most for name, most in TARGETS.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--random", type=int, default=300, help="random bodies, after the known worst ones")
    parser.add_argument("--only", nargs="+", default=[""], help="the known cases whose names hold one of these texts")
    parser.add_argument("--all", action="store_true", help="print every case, and not only the worst")
    args, harms = parser.parse_args(), []
    known = worst_cases(args.seed, lambda name: any(text in name for text in args.only))
    cases = itertools.chain(known, random_cases(args.seed, args.random, 200_000))
    print_header("Body", "Status", "Growth, MB", "Since the start", "Answered, s", "/health, s", "Neighbour's token, s")
    with tempfile.TemporaryDirectory() as folder:
        flags = tiny_model.save(Path(folder, "model")), "--host=127.0.0.1", "--port=0", *SERVER_FLAGS
        with serving(Path(folder, "log"), *flags) as (url, process), watching(url, process) as measure:
            for case in cases:
                harms.append(measure(case))
                if args.all or _misses(harms[-1]):
                    _print(harms[-1])
    for name in (*TARGETS, "total_megabytes"):
        worst = max(harms, key=lambda harm: getattr(harm, name))
        _print(replace(worst, name=f"The most {name.replace('_', ' ')}: {worst.name}"))
    missed = sum(map(_misses, harms))
    print(f"\n{missed} of {len(harms)} bodies got a 5xx or missed a target: {TARGETS}")
    sys.exit(missed > 0)


if __name__ == "__main__":
    main()
