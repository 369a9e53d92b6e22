"""Engines with a disk tier: in this process, or in one that a test may kill."""

import multiprocessing
import random
import resource

import torch

from tests.support.models import VOCAB, load_tiny, with_logits

SIZE = 2**23


def document(seed, length=200):
    return random.Random(seed).choices(range(3, VOCAB), k=length)


def load(model, path, size=SIZE, cache=None, **options):
    return load_tiny(model, cache={"disk_cache_size": size, "disk_cache_path": path} | (cache or {}), **options)


def ask(llm, prompt, **options):
    """The tokens that were cached, and the answer's logits."""
    result = llm.generate(prompt, with_logits(3), **options)
    return result.cached_tokens, result.outputs[0].generation_logits


def assert_same(ours, expected):
    torch.testing.assert_close(ours, expected, atol=1e-3, rtol=0)


def _work(model, path, expected, seed, requests, count, most_file_bytes=None):
    """In a process of its own. It exits with an error after any wrong answer."""
    torch.set_num_threads(1)
    draw, llm = random.Random(seed), load(model, path, cache={"max_tokens": 448})
    if most_file_bytes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (most_file_bytes, most_file_bytes))
    for _ in range(requests):
        cached, logits = ask(llm, document(number := draw.randrange(len(expected))))
        assert_same(logits, torch.tensor(expected[number]))
        count.value += 1 + 1000 * bool(cached)
    llm.shutdown()


def start_work(model, path, expected, seed, requests, **options):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "transformers.models.llama.modeling_llama"])
    count, lists = context.RawValue("q"), [each.tolist() for each in expected]
    process = context.Process(target=_work, args=(model, path, lists, seed, requests, count), kwargs=options)
    process.start()
    return process, count
