"""Bytes on the wire, and time to the first token, between two hosts on a link of limited rate.

python -m benchmarks.disaggregated [--tokens 4096] [--megabits 1000 100]

The hosts are network namespaces, which needs root.
"Read" is a new prompt. "Cached" is one that the context server has just read, which leaves little but the transfer.
"""

import argparse
import itertools
import random
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import openai

from benchmarks.hosts import two_hosts
from benchmarks.serving import front_flags, local_copy, serving, worker_flags
from benchmarks.timing import alternate, milliseconds, print_header, print_row, ratio

_CACHES = ("bfloat16", "nvfp4")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--megabits", type=int, nargs="+", default=[1000, 100])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    model, prompt = local_copy(args.model), random.Random(0).choices(range(100, 20_000), k=args.tokens)

    with two_hosts() as (near, far), near.inside(), tempfile.TemporaryDirectory() as name, ExitStack() as servers:
        folder, clients, numbers = Path(name), {}, itertools.count()

        def start(*flags: object) -> str:
            return servers.enter_context(serving(folder / f"{next(numbers)}.log", *flags))[0]

        for port, cache in enumerate(_CACHES, 9001):
            flags, pages = (
                [model, "--port=0", "--kv_cache_dtype", cache, "--kv_cache_bytes=1GB"],
                f"{far.address}:{port}",
            )
            with far.inside():
                context = start(*flags, "--host", far.address, *worker_flags(folder / "context", listen=pages))
            generation = start(*flags, *worker_flags(folder / "generation", peers=[pages]))
            url = start(*front_flags(folder / "front", [context], [generation]))
            clients[cache] = openai.OpenAI(base_url=f"{url}/v1", api_key="none")

        def ask(cache: str, fresh: bool) -> None:
            salt = {"cache_salt": str(next(numbers)) if fresh else None}
            clients[cache].completions.create(model=model, prompt=prompt, max_tokens=1, extra_body=salt)

        print_header("Cache", "Bytes on the wire", "Over BF16's")
        sent = {}
        for cache in _CACHES:
            before = far.bytes_sent()
            ask(cache, fresh=False)
            sent[cache] = far.bytes_sent() - before
            print_row(cache, f"{sent[cache]:,}", f"{sent[cache] / sent['bfloat16']:.3f}")

        print_header("Link, Mbit/s", "Prompt", *(f"{cache}, ms" for cache in _CACHES), "Speed over BF16's")
        for megabits, fresh in itertools.product(args.megabits, (False, True)):
            far.limit_rate(megabits)
            times = alternate({cache: partial(ask, cache, fresh) for cache in _CACHES}, args.rounds).values()
            print_row(f"{megabits:,}", "read" if fresh else "cached", *map(milliseconds, times), ratio(*times))


if __name__ == "__main__":
    main()
