"""Prefix reuse, shared prompts, the host tier and sliding windows, through `LLM`."""

import sys
import threading

import pytest
import torch

from tensorrt_llm import SamplingParams
from tensorrt_llm.errors import EngineError
from tests.support.models import kl, load_tiny, random_prompts, save_family, save_tiny, their_logits, transformers_model

RING_PAGES = {"float32": 0, "fp8/plain": 0, "fp8_dynamic/plain": 0, "fp8": 3, "nvfp4": 4}
formats = pytest.mark.parametrize("dtype", RING_PAGES)


def params(count=8, **more):
    return SamplingParams(max_tokens=count, ignore_eos=True, return_generation_logits=True, **more)


def chosen(kind):
    dtype, _, recipe = kind.partition("/")
    return {"dtype": dtype, "recipe": recipe or None}


def load(folder, dtype="auto", **cache):
    return load_tiny(folder, cache=chosen(dtype) | cache, enable_iter_perf_stats=True)


def logits(result):
    return result.outputs[0].generation_logits


def total(stats, name):
    return sum(step["inflightBatchingStats"][name] for step in stats)


def loss(model, result):
    """Of every answer, from what transformers makes of the same tokens."""
    prompt = result.prompt_token_ids
    expected = [their_logits(model, prompt + each.token_ids[:-1])[len(prompt) - 1 :] for each in result.outputs]
    return kl(torch.cat(expected), torch.cat([each.generation_logits for each in result.outputs]))


@formats
def test_a_prefix_is_computed_once_and_stays_as_accurate(tiny_llama, dtype):
    llm, model, prompts = load(tiny_llama, dtype=dtype), transformers_model(tiny_llama), random_prompts(*[200] * 6)
    cold = llm.generate(prompts, params(40))
    llm.get_stats()
    warm, stats = llm.generate(prompts, params(40)), llm.get_stats()
    reused = 160 if RING_PAGES[dtype] else 192  # The ring needs the last 32 tokens computed.
    assert [each.cached_tokens for each in cold + warm] == [0] * 6 + [reused] * 6
    assert total(stats, "numCtxTokens") == 6 * (200 - reused)
    assert stats[-1]["kvCacheStats"]["cacheHitRate"] == pytest.approx(reused // 32 / 14)
    assert sum(loss(model, each) for each in warm) < 1e-9 + 1.5 * sum(loss(model, each) for each in cold)


@pytest.mark.parametrize("max_tokens", [None, 2048])
def test_a_repeated_request_gives_the_same_bits_also_in_a_full_pool(tiny_llama, max_tokens):
    llm = load(tiny_llama, dtype="nvfp4", max_tokens=max_tokens)
    for prompt in random_prompts(63, 64, 95, 96, 97, *[400] * 6):
        cold, repeated, again = (llm.generate(prompt, params(40)) for _ in range(3))
        assert repeated.cached_tokens == (len(prompt) - 32) // 32 * 32
        assert torch.equal(logits(cold), logits(repeated))
        assert torch.equal(logits(cold), logits(again))


@pytest.mark.post_merge
def test_a_real_model_repeats_its_greedy_answers(smol, prose, record_property):
    token_ids, greedy, same = smol.tokenizer.encode(prose), SamplingParams(max_tokens=64, ignore_eos=True), 0
    for case in range(50):
        prompt = token_ids[5 * case :][: 70 + 6 * case]
        cold, repeated = (smol.generate(prompt, greedy, cache_salt=f"case {case}") for _ in range(2))
        assert cold.cached_tokens == 0 < repeated.cached_tokens
        same += cold.outputs[0].token_ids == repeated.outputs[0].token_ids
    record_property("same", same)
    assert same == 50


def test_an_answer_is_part_of_the_next_turns_prefix(tiny_llama):
    llm, (prompt,) = load(tiny_llama), random_prompts(40)
    answer = llm.generate(prompt, params(60)).outputs[0].token_ids
    assert llm.generate([*prompt, *answer, 5, 6]).cached_tokens == 96


def test_salts_and_the_switch_keep_prefixes_apart(tiny_llama):
    llm, (prompt,) = load(tiny_llama), random_prompts(70)
    found = [llm.generate(prompt, cache_salt=salt).cached_tokens for salt in (None, "a", "None", "a", None, "\ud83d")]
    assert found == [0, 0, 0, 64, 64, 0]
    assert [each.cached_tokens for each in llm.generate([prompt] * 2, cache_salt=["c", "a"])] == [0, 64]
    with pytest.raises(ValueError, match="cache_salt is '' but must be a non-empty string"):
        llm.generate(prompt, cache_salt="")
    llm = load(tiny_llama, enable_block_reuse=False)
    assert [llm.generate(prompt).cached_tokens for _ in range(2)] == [0, 0]


def test_a_scored_prompt_is_computed_whole(tiny_llama):
    llm, (prompt,) = load(tiny_llama), random_prompts(70)
    llm.generate(prompt)
    result = llm.generate(prompt, SamplingParams(prompt_logprobs=0, return_context_logits=True))
    assert (result.cached_tokens, len(result.outputs[0].prompt_logprobs), len(result.context_logits)) == (0, 70, 70)


@formats
def test_answers_share_their_prompts_pages_and_copy_the_last(tiny_llama, dtype):
    llm, (prompt,) = load(tiny_llama, dtype=dtype, enable_block_reuse=False), random_prompts(200)
    result = llm.generate(prompt, params(n=4, temperature=1, seed=0))
    stats, ring = llm.get_stats(), RING_PAGES[dtype]
    assert total(stats, "numCtxTokens") == 200
    assert stats[-1]["kvCacheStats"]["usedNumBlocks"] == 6 + 4 * (1 + ring)
    assert len({tuple(each.token_ids) for each in result.outputs}) == 4
    exact = transformers_model(tiny_llama)
    for answer in result.outputs:
        seen = []

        def follow(_, scores, token_ids, *__, answer=answer, seen=seen):
            seen.append(scores.flatten().clone())
            scores[..., answer.token_ids[len(token_ids[0]) - 200]] = 1e4

        llm.generate(prompt, params(logits_processor=follow))
        assert kl(torch.stack(seen), answer.generation_logits) < 1e-9 + loss(exact, result) / 20


def test_answers_that_find_no_room_wait_their_turn(tiny_llama):
    (prompt,), settings = random_prompts(70), params(30, n=5, temperature=1, seed=0, prompt_logprobs=0)
    tight = load_tiny(tiny_llama, cache={"max_tokens": 128}, max_batch_size=2, max_num_tokens=50)
    ours, expected = (llm.generate(prompt, settings).outputs for llm in (tight, load(tiny_llama)))
    assert [each.token_ids for each in ours] == [each.token_ids for each in expected]
    assert all([next(iter(at)) for at in each.prompt_logprobs] == [*prompt[1:], each.token_ids[0]] for each in ours)


@formats
def test_a_swapped_sequence_gives_the_same_bits(tiny_llama, dtype):
    """The second request is preempted at a known step and then runs alone, so only the swap could change its bits."""
    first, second = random_prompts(32, 70)
    cache = {"dtype": dtype, "host_cache_size": 2**20, "enable_block_reuse": False}
    tight = load(tiny_llama, max_tokens=160 + 32 * RING_PAGES[dtype], **cache)
    swapped, stats = tight.generate([first, second], [params(100), params(60)])[1], tight.get_stats()
    together = next(i for i, step in enumerate(stats) if step["inflightBatchingStats"]["numPausedRequests"])
    assert 1 < together < 60
    assert total(stats, "numCtxTokens") == 102  # Nothing was computed again.
    undisturbed = load(tiny_llama, **cache).generate([first, second], [params(together), params(60)])[1]
    assert torch.equal(logits(swapped), logits(undisturbed))


@formats
def test_an_evicted_prefix_comes_back_from_the_host_bit_for_bit(tiny_llama, dtype):
    prompt, other = random_prompts(200, 230)
    results = []
    for cache in ({"max_tokens": 256, "host_cache_size": 2**20}, {}, {"max_tokens": 256}):
        llm = load(tiny_llama, dtype=dtype, **cache)
        results.append([llm.generate(each, params()) for each in (prompt, other, prompt)][-1])
    assert results[0].cached_tokens == results[1].cached_tokens > results[2].cached_tokens == 0
    assert torch.equal(logits(results[0]), logits(results[1]))


@pytest.mark.parametrize("family", ["mistral", "gemma2"])
@formats
def test_pages_behind_a_window_are_freed(tmp_path, family, dtype):
    folder = save_family(tmp_path, family)
    llm = load_tiny(folder, cache=chosen(dtype), max_num_tokens=64, enable_iter_perf_stats=True)
    model, (prompt,) = transformers_model(folder), random_prompts(400)
    cold = llm.generate(prompt, params(40))
    ring, used = RING_PAGES[dtype], llm.get_stats()[-1]["kvCacheStats"]["usedNumBlocks"]
    assert used == (ring + 4) + (family == "gemma2") * (ring + 14)  # Positions 339 to 438, and in a full layer all.
    warm = llm.generate(prompt, params(40))
    assert warm.cached_tokens >= 352
    assert max(loss(model, cold), loss(model, warm)) < (1e-5 if dtype == "float32" else 0.02)


def test_max_attention_window_repeats_over_the_layers_and_lets_a_sequence_outgrow_the_pool(tmp_path):
    (prompt,) = random_prompts(300)
    for windows, layer_types in (
        ([50], ["sliding_attention"] * 3),
        ([50, 512], ["sliding_attention", "full_attention"] * 2),
    ):
        settings = {"num_hidden_layers": 3, "use_sliding_window": True, "sliding_window": 50}
        theirs = save_tiny(tmp_path / f"theirs{len(windows)}", "qwen2", layer_types=layer_types[:3], **settings)
        ours = save_tiny(tmp_path / "ours", "qwen2", num_hidden_layers=3)
        cache = {"max_attention_window": windows, "max_tokens": 128 * len(windows)}
        result = load_tiny(ours, cache=cache, max_num_tokens=32).generate(prompt, params(100))
        assert loss(transformers_model(theirs), result) < 1e-5


def test_a_long_prompt_is_not_starved_by_short_ones(tiny_llama):
    llm, order = load(tiny_llama, max_tokens=320), []
    prompts = random_prompts(20, 20, 300, *[20] * 20)
    note = [params(10, logits_processor=lambda *_, i=i: order.append(i)) for i in range(len(prompts))]
    llm.generate(prompts, note)
    assert list(dict.fromkeys(order)) == list(range(len(prompts)))


def test_the_work_for_each_request_does_not_grow_with_the_queue(tiny_llama):
    """It counts all lines of Python that the engine's thread runs, which no other program's load can disturb."""
    llm = load_tiny(tiny_llama, max_batch_size=20, max_num_tokens=8192, enable_iter_perf_stats=True)  # Not paced.

    def lines_for_each(queued):
        lines = 0

        def count(frame, event, _):
            nonlocal lines
            lines += 1
            return count

        def aborting(index):
            return lambda *_: results[-1 - index].abort()

        started, submitted, prompts = threading.Event(), threading.Event(), random_prompts(*[5] * queued)
        threading.settrace(count)
        try:
            settings = [params(2, logits_processor=aborting(i) if i < queued // 5 else None) for i in range(queued)]
            llm.generate_async([5], params(1, logits_processor=lambda *_: (started.set(), submitted.wait(60))))
            started.wait(60)  # The whole queue is then there for the next step.
            results = [llm.generate_async(*each) for each in zip(prompts, settings, strict=True)]
            submitted.set()
            for result in results:
                result.result(120)
            while llm.get_stats():
                pass
        finally:
            threading.settrace(sys.gettrace())
        return lines / queued

    assert 0 < lines_for_each(1000) <= lines_for_each(100)


def test_when_the_engine_dies_every_request_fails_and_no_more_are_taken(tiny_llama, monkeypatch):
    llm = load_tiny(tiny_llama, max_batch_size=1)
    monkeypatch.setattr(llm._engine.pool, "commit", lambda *_: 1 / 0)
    with pytest.raises(EngineError, match="died of ZeroDivisionError") as caught:
        llm.generate([[5], [6], [7]])
    assert all(each.finished for each in caught.value.outputs)
    with pytest.raises(EngineError, match="must be loaded again"):
        llm.generate_async([5])
