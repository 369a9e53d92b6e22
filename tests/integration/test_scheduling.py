"""Continuous batching, chunked prefill, preemption and the statistics that show them."""

import asyncio
import random
import threading

import pytest

from tensorrt_llm import SamplingParams
from tensorrt_llm.llmapi import RequestError
from tests.support.models import joined, kl, load_tiny, our_logits, random_prompts


def inflight(stats, name):
    return [step["inflightBatchingStats"][name] for step in stats]


def tokens(count, **params):
    return SamplingParams(max_tokens=count, ignore_eos=True, **params)


@pytest.mark.parametrize("cache", ["float32", "fp8", "fp8_dynamic", "nvfp4"])
def test_preemption_changes_no_answer(tiny_llama, cache):
    prompts = random_prompts(60, 30, 45, 20)
    tight = load_tiny(
        tiny_llama, cache={"dtype": cache, "max_tokens": 416 if cache == "nvfp4" else 192}, enable_iter_perf_stats=True
    )
    results = our_logits(tight, prompts, 90)
    assert sum(inflight(tight.get_stats(), "numPausedRequests")) > 0
    assert tight._engine.pool.free_pages == tight._engine.pool.num_pages

    token_ids = [ids for ids, _ in results]
    roomy, exact = (
        joined(our_logits(load_tiny(tiny_llama, cache={"dtype": dtype}), token_ids)) for dtype in (cache, "float32")
    )
    assert kl(roomy, joined(results)) < 1e-9 + 0.25 * kl(exact, roomy)


def test_a_long_prompt_is_chunked_between_decode_steps(tiny_llama):
    llm = load_tiny(tiny_llama, max_num_tokens=32, enable_iter_perf_stats=True)
    arrived = threading.Event()
    first = llm.generate_async([5], tokens(30, logits_processor=lambda *_: arrived.wait(60)), streaming=True)
    second = llm.generate_async([7] * 100, tokens(1))
    arrived.set()
    first.result(), second.result()
    stats = llm.get_stats()
    assert len(stats) == 30
    assert [count for count in inflight(stats, "numCtxTokens")[1:] if count][:2] == [31, 31]
    assert sum(inflight(stats, "numCtxTokens")) == 101


def test_without_chunking_prompts_wait_for_a_step_of_their_own(tiny_llama):
    llm = load_tiny(tiny_llama, max_num_tokens=64, enable_chunked_prefill=False, enable_iter_perf_stats=True)
    llm.generate(random_prompts(40, 40), tokens(1))
    assert inflight(llm.get_stats(), "numCtxTokens") == [40, 40]


def test_statistics(tiny_llama):
    llm = load_tiny(
        tiny_llama, cache={"dtype": "nvfp4", "enable_block_reuse": False}, max_batch_size=2, enable_iter_perf_stats=True
    )
    llm.generate(random_prompts(40, 10, 10), [tokens(3), tokens(1), tokens(1)])
    stats = llm.get_stats()
    assert [(s["iter"], s["numActiveRequests"], s["numQueuedRequests"]) for s in stats] == [
        (0, 2, 1),
        (1, 2, 0),
        (2, 1, 0),
    ]
    assert all(step["iterLatencyMS"] > 0 for step in stats)
    assert stats[0]["kvCacheStats"] == {
        "maxNumBlocks": 2 * (16 + 4),
        "freeNumBlocks": 29,
        "usedNumBlocks": (2 + 4) + (1 + 4),
        "tokensPerBlock": 32,
        "reusedBlocks": 0,
        "missedBlocks": 3,
        "cacheHitRate": 0.0,
    }
    assert llm.get_stats() == []

    async def collect():
        llm.generate_async([5], tokens(3))
        return [step["iter"] async for step in llm.get_stats_async(60)]

    assert asyncio.run(collect()) == [3, 4, 5]


def test_the_models_length_and_the_pool_bound_an_open_ended_answer(tiny_llama):
    output = load_tiny(tiny_llama, max_seq_len=20).generate([5] * 15, tokens(100)).outputs[0]
    assert (output.length, output.finish_reason) == (5, "length")
    output = load_tiny(tiny_llama, cache={"max_tokens": 32}).generate([5] * 15, tokens(None)).outputs[0]
    assert (output.length, output.finish_reason) == (18, "length")


def test_a_failed_step_fails_its_requests_and_the_engine_goes_on(tiny_llama, monkeypatch):
    llm = load_tiny(tiny_llama, max_batch_size=1)
    runner = llm._engine.runner

    def fail_once(batch):
        monkeypatch.undo()
        raise MemoryError("out of it")

    monkeypatch.setattr(runner, "run", fail_once)
    with pytest.raises(RequestError, match="MemoryError: out of it") as caught:
        llm.generate([[5], [6]], tokens(3))
    assert [each.outputs[0].length for each in caught.value.outputs] == [0, 3]


@pytest.mark.parametrize("seed", range(6))
def test_any_load_finishes_with_the_answers_of_a_quiet_engine(tiny_llama, seed):
    draw = random.Random(seed)
    llm = load_tiny(
        tiny_llama,
        cache={"max_tokens": draw.choice([128, 256]), "tokens_per_block": draw.choice([16, 32, 64])},
        max_num_tokens=draw.choice([3, 17, 200]),
        max_batch_size=draw.choice([2, 64]),
    )
    prompts = random_prompts(*(draw.randint(1, 80) for _ in range(12)))
    params = [
        tokens(draw.randint(1, 45), temperature=1, seed=i, n=draw.randint(1, 2), prompt_logprobs=draw.choice([None, 0]))
        for i in range(12)
    ]
    results = [llm.generate_async(*each, streaming=draw.random() < 0.5) for each in zip(prompts, params, strict=True)]
    aborted = draw.sample(results, 3)
    for result in aborted:
        result.abort()
    for result, expected in zip(results, load_tiny(tiny_llama).generate(prompts, params), strict=True):
        for ours, theirs in zip(result.result(120).outputs, expected.outputs, strict=True):
            assert ours.token_ids == theirs.token_ids[: ours.length if result in aborted else None]
            if result not in aborted:
                assert [list(each) for each in ours.prompt_logprobs] == [list(each) for each in theirs.prompt_logprobs]
    assert llm._engine.pool.free_pages == llm._engine.pool.num_pages
