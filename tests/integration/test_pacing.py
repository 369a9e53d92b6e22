"""On a CPU, prefill chunks are sized by measured time while others decode. The clock here is a fake."""

import threading
import time

import pytest
import torch

from tensorrt_llm import SamplingParams
from tests.support.models import load_tiny, random_prompts, save_tiny

LONG = 3000


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("long"), "llama", max_position_embeddings=4096, num_hidden_layers=1)


@pytest.fixture
def slow_llm(folder, monkeypatch):
    """Loads an LLM whose steps take the time of a larger model's."""

    def load(seconds_per_token=1e-3, decode_seconds=0.02, **options):
        llm, now = load_tiny(folder, enable_iter_perf_stats=True, **options), [0.0]
        runner = llm._engine.runner

        def run(plan, real=runner.run):
            now[0] += decode_seconds
            for start, tokens, past, *_ in torch.tensor(plan.sequences).view(-1, 5).tolist():
                attention, is_scored = (past + tokens / 2) / 500, start in plan.logit_rows
                now[0] += (tokens > 1) * tokens * seconds_per_token * (1 + attention + 2 * is_scored)
            return real(plan)

        monkeypatch.setattr(runner, "run", run)
        monkeypatch.setattr(time, "perf_counter", lambda: now[0])
        return llm

    return load


def steps(llm):
    """The prompt tokens and the seconds of each that read a prompt."""
    found = [(each["inflightBatchingStats"]["numCtxTokens"], each["iterLatencyMS"] / 1e3) for each in llm.get_stats()]
    return [each for each in found if each[0]]


def read_beside_a_stream(llm, prompts, **params):
    """Returns the results, and the steps that read the prompts."""
    arrived, decoding = threading.Event(), threading.Event()

    def pause(_, __, history, *___):
        if len(history[0]) == 10:
            decoding.set()
            arrived.wait(60)

    stream = llm.generate_async([5] * 5, SamplingParams(max_tokens=None, ignore_eos=True, logits_processor=pause), True)
    assert decoding.wait(60)
    llm.get_stats()
    results = [llm.generate_async(each, SamplingParams(max_tokens=1, **params)) for each in prompts]
    arrived.set()
    for each in results:
        each.result(60)
    stream.abort()
    stream.result(60)
    return results, steps(llm)


@pytest.mark.parametrize("options", [{}, {"max_num_tokens": None}], ids=str)
@pytest.mark.parametrize("lengths", [[LONG], [100] * 30], ids=["one prompt", "many"])
def test_a_stream_never_waits_long_for_prompts(slow_llm, options, lengths):
    _, taken = read_beside_a_stream(slow_llm(**options), random_prompts(*lengths))
    assert sum(tokens for tokens, _ in taken) == LONG
    assert 0.2 < max(seconds for _, seconds in taken) < 0.5
    assert sum(seconds for _, seconds in taken) / len(taken) > 0.15  # The chunks are not needlessly short.


def test_chunks_shrink_with_position_and_change_no_answer(slow_llm):
    llm, prompts = slow_llm(cache={"enable_block_reuse": False}), random_prompts(LONG)
    (result,), taken = read_beside_a_stream(llm, prompts, logprobs=5)
    assert taken[2][0] > 2 * taken[-2][0]
    (alone,) = llm.generate(prompts, SamplingParams(max_tokens=1, logprobs=5))
    ours, theirs = ({i: x.logprob for i, x in each.outputs[0].logprobs[0].items()} for each in (result, alone))
    assert ours == pytest.approx(theirs, abs=1e-3)


def test_a_jump_in_position_or_to_scoring_is_foreseen(slow_llm):
    llm, (prompt,) = slow_llm(), random_prompts(LONG)
    llm.generate(prompt[:2000], SamplingParams(max_tokens=1))
    (result,), taken = read_beside_a_stream(llm, [prompt])
    assert result.cached_tokens > 1900
    taken += read_beside_a_stream(llm, random_prompts(600), prompt_logprobs=0)[1]
    assert max(seconds for _, seconds in taken) < 0.5


def test_prompts_get_their_time_even_if_decoding_takes_longer(slow_llm):
    _, taken = read_beside_a_stream(slow_llm(decode_seconds=0.5), random_prompts(600))
    assert max(tokens for tokens, _ in taken) >= 128
    _, taken = read_beside_a_stream(slow_llm(seconds_per_token=1), random_prompts(96))
    assert [tokens for tokens, _ in taken] == [32] * 3


@pytest.mark.parametrize("options", [{"max_num_tokens": 8192}, {"enable_chunked_prefill": False}], ids=str)
def test_a_users_setting_fixes_the_chunks(slow_llm, options):
    _, taken = read_beside_a_stream(slow_llm(**options), random_prompts(LONG))
    assert [tokens for tokens, _ in taken] == [LONG]


def test_the_chunks_of_a_call_that_is_alone_do_not_depend_on_the_clock(slow_llm):
    llm = slow_llm()
    llm.generate(random_prompts(LONG), SamplingParams(max_tokens=1))
    llm.generate(random_prompts(5, LONG, LONG, LONG), SamplingParams(max_tokens=4, ignore_eos=True))
    assert [tokens for tokens, _ in steps(llm)] == [LONG, 8192, 5 + 3 * LONG - 8192]
