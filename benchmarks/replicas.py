"""The share of prompt tokens that two Ray replicas find in their caches, on conversations, for each routing.

python -m benchmarks.replicas [--model M]      The cluster runs in a network namespace, which needs root.
"""

import argparse
import random
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai

from benchmarks.hosts import two_hosts
from benchmarks.serving import local_copy, serving
from benchmarks.timing import print_header, print_row

_WORDS = ["river", "stone", "lamp", "garden", "cloud", "paper", "engine", "winter", "bread", "harbor", "violin"]


def hit_rate(client: openai.OpenAI, conversations: int, turns: int, words: int) -> float:
    """In each round every conversation takes a turn, two at a time and in a new order."""
    model, draws = client.models.list().data[0].id, random.Random(0)
    histories: list[list[dict[str, str]]] = [[] for _ in range(conversations)]

    def take_turn(messages: list[dict[str, str]]) -> tuple[int, int]:
        answer = client.chat.completions.create(model=model, messages=messages, max_tokens=16, temperature=0)
        messages.append({"role": "assistant", "content": answer.choices[0].message.content})
        return answer.usage.prompt_tokens_details.cached_tokens, answer.usage.prompt_tokens

    counts = []
    with ThreadPoolExecutor(2) as threads:
        for _ in range(turns):
            draws.shuffle(histories)
            for messages in histories:
                messages.append({"role": "user", "content": " ".join(draws.choices(_WORDS, k=words))})
            counts += threads.map(take_turn, histories)
    return sum(cached for cached, _ in counts) / sum(total for _, total in counts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    flags = [local_copy(parser.parse_args().model), "--port=0", "--kv_cache_dtype=nvfp4", "--kv_cache_bytes=500MB"]
    print_header("Routing", "Prompt tokens found in the cache, %")
    with two_hosts() as (host, _), host.inside(), tempfile.TemporaryDirectory() as folder:
        for routing in ("prefix", "round_robin"):
            with serving(Path(folder, "log"), *flags, "--num_replicas=2", "--routing", routing) as (url, process):
                rate = hit_rate(openai.OpenAI(base_url=f"{url}/v1", api_key="none"), 12, 5, 150)
                process.terminate()
                process.wait()
            print_row(routing, f"{100 * rate:.1f}")


if __name__ == "__main__":
    main()
