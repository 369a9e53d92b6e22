"""Ordinary requests a second from two installations of trtllm-serve, in turns, on a tiny model.

python -m benchmarks.request_rate BEFORE/bin/trtllm-serve [AFTER/bin/trtllm-serve] [--rounds N]
"""

import argparse
import asyncio
import random
import statistics
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp

from benchmarks import tiny_model
from benchmarks.costly_bodies import CHAT, COMPLETIONS
from benchmarks.serving import serving
from benchmarks.timing import alternate, print_header, print_row, ratio

_TOKENS = 16


def _bodies(path: str, stream: bool, count: int) -> list[dict[str, Any]]:
    draw, fields = random.Random(0), {"max_tokens": _TOKENS, "ignore_eos": True, "stream": stream, "temperature": 0}
    texts = [tiny_model.text(draw, 24) for _ in range(count)]
    if path == COMPLETIONS:
        return [fields | {"prompt": text} for text in texts]
    return [fields | {"messages": [{"role": "user", "content": text}]} for text in texts]


def _send_all(url: str, bodies: list[dict[str, Any]], clients: int) -> None:
    """With aiohttp, since httpx would take more time than the server does."""
    left = iter(bodies)

    async def client() -> None:
        async with aiohttp.ClientSession(raise_for_status=True) as http:
            for body in left:
                async with http.post(url, json=body) as response:
                    if b'"finish_reason":"length"' not in (reply := await response.read()):
                        raise RuntimeError(f"an answer has not ended as it should: {reply!r}")

    async def all_clients() -> None:
        await asyncio.gather(*(client() for _ in range(clients)))

    asyncio.run(all_clients())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("before", type=Path)
    parser.add_argument("after", type=Path, nargs="?", default=Path(sys.executable).with_name("trtllm-serve"))
    parser.add_argument("--rounds", type=int, default=11)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as servers:
        flags = tiny_model.save(Path(folder, "model")), "--host=127.0.0.1", "--port=0", "--kv_cache_bytes=100MB"
        urls = {
            name: servers.enter_context(serving(Path(folder, name), *flags, python=getattr(args, name)))[0]
            for name in ("before", "after")
        }
        print_header("Route", "Streamed", "Clients", "Before, requests/s", "After", "After / before (quartiles)")
        for path in (COMPLETIONS, CHAT):
            for stream in (False, True):
                for clients, count in ((1, 24), (16, 96)):
                    bodies = _bodies(path, stream, count)
                    runs = {name: partial(_send_all, url + path, bodies, clients) for name, url in urls.items()}
                    seconds = alternate(runs, args.rounds)
                    rates = (f"{count / statistics.median(each):.0f}" for each in seconds.values())
                    print_row(path, "yes" if stream else "no", clients, *rates, ratio(*seconds.values()))


if __name__ == "__main__":
    main()
