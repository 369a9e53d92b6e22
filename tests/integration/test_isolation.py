"""Whatever one request brings, it is converted, refused or fails alone, and its cost is bounded."""

import itertools
import subprocess
import sys
import threading
from fractions import Fraction

import numpy as np
import pytest
import torch

from tensorrt_llm import SamplingParams
from tensorrt_llm.llmapi import RequestError
from tests.support.models import VOCAB, load_tiny, random_prompts, save_tiny

PROMPT = [5, 6, 7]


@pytest.fixture
def llm(tiny_llama):
    with load_tiny(tiny_llama) as llm:
        yield llm


def answers(llm, **params):
    params = {"max_tokens": 6, "ignore_eos": True, "seed": 0} | params
    return [each.token_ids for each in llm.generate(PROMPT, SamplingParams(**params)).outputs]


@pytest.mark.parametrize(
    ("odd", "plain"),
    [
        ({"temperature": 10**20}, {"temperature": 1e20}),
        ({"temperature": Fraction(1, 2)}, {"temperature": 0.5}),
        ({"truncate_prompt_tokens": np.uint8(2)}, {"truncate_prompt_tokens": 2}),
        ({"top_p": Fraction(1, 2), "min_p": np.float16(0.25)}, {"top_p": 0.5, "min_p": 0.25}),
        ({"top_k": np.int8(5), "n": np.uint8(2), "seed": False}, {"top_k": 5, "n": 2}),
        (
            {"repetition_penalty": Fraction(3, 2), "presence_penalty": 10**20},
            {"repetition_penalty": 1.5, "presence_penalty": 1e20},
        ),
        ({"bad_token_ids": np.arange(200), "ignore_eos": np.True_}, {"bad_token_ids": list(range(200))}),
        ({"top_k": 10**30, "truncate_prompt_tokens": 10**30}, {"top_k": 0}),
    ],
    ids=lambda params: next(iter(params)),
)
def test_numbers_of_any_type_are_converted(llm, odd, plain):
    assert answers(llm, **odd) == answers(llm, **plain)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("temperature", 10**400, "temperature is too large"),
        ("seed", 10**5000, "seed is too large"),
        ("temperature", "0.5", "must be a finite number"),
        ("frequency_penalty", 1e300, r"from -1e\+20 to 1e\+20"),
        ("n", 4097, "n is 4097 but must be an integer from 1 to 4,096"),
        ("prompt_logprobs", 10**6, "from 0 to 1,024"),
        ("ignore_eos", np.ones(2), "must be True or False"),
        ("stop", ["a"] * 1025, "1,025 strings but the limit is 1,024"),
        ("bad", "a" * 257, "257 characters but the limit is 256"),
        ("stop_token_ids", 5, "must be a list of integers"),
        ("bad_token_ids", range(2**20 + 1), "over 1,048,576 ids"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isidentifier() and len(value) < 30 else "",
)
def test_a_bad_value_is_refused_also_when_it_is_set_later(llm, name, value, message):
    with pytest.raises(ValueError, match=message):
        SamplingParams(**{name: value})
    params = SamplingParams()
    setattr(params, name, value)
    with pytest.raises(RequestError, match=f"prompt 1 of the batch: .*{message}"):
        llm.generate([PROMPT] * 2, [SamplingParams(), params])


def test_edits_after_a_request_has_started_do_not_reach_it(llm):
    edited = threading.Event()
    params = SamplingParams(max_tokens=6, ignore_eos=True, logits_processor=[lambda *_: edited.wait(60)])
    result = llm.generate_async(PROMPT, params)
    params.logits_processor.append(None)
    params.temperature = "hot"
    edited.set()
    assert [result.result(60).outputs[0].token_ids] == answers(llm)


def test_too_many_ids_are_refused_before_they_are_read(llm):
    with pytest.raises(ValueError, match="has 1,390,000 tokens but max_seq_len is 512"):
        llm.generate([-1] * 1_390_000)
    with pytest.raises(ValueError, match="has at least 512 tokens"):
        llm.generate(itertools.repeat(5, 10**7))
    with pytest.raises(ValueError, match="up to 4,096 characters"):
        llm.generate(PROMPT, cache_salt="a" * 4097)


def test_extreme_temperatures(llm):
    def tied(_, logits, *rest):
        logits.zero_()[..., 10:20] = 1

    assert answers(llm, temperature=1e-320, logits_processor=tied) == answers(llm, logits_processor=tied)
    for only_those in ({"top_k": 10}, {"top_p": 9.5 / VOCAB}):
        (token_ids,) = answers(llm, temperature=1e30, logits_processor=tied, **only_those)
        assert set(token_ids) <= set(range(10, 20))


@pytest.mark.parametrize("wanted", [True, False])
def test_logprobs_may_be_a_boolean(llm, wanted):
    (answer,) = llm.generate(PROMPT, SamplingParams(max_tokens=2, logprobs=wanted)).outputs
    assert [list(each) for each in answer.logprobs] == [[each] for each in answer.token_ids if wanted]
    (answer,) = llm.generate(PROMPT, SamplingParams(max_tokens=2, prompt_logprobs=wanted)).outputs
    assert len(answer.prompt_logprobs) == len(PROMPT) * wanted


@pytest.mark.parametrize(("penalty", "best"), [(400, max), (-400, min)])
def test_an_extreme_length_penalty_chooses_by_length(llm, penalty, best):
    def often_ends(_, logits, *rest):
        logits.zero_()[..., 2] = 4

    shared = {"temperature": 1, "max_tokens": 100, "min_tokens": 8, "ignore_eos": False, "logits_processor": often_ends}
    lengths = {len(each) for each in answers(llm, n=3, **shared)}
    assert len(lengths) == 3
    assert len(answers(llm, best_of=3, length_penalty=penalty, **shared)[0]) == best(lengths)


def test_a_failure_in_drawing_fails_only_its_request(llm, monkeypatch):
    expected = answers(llm)
    monkeypatch.setattr(torch, "searchsorted", lambda *_: 1 / 0)  # Greedy decoding does not call it.
    params = [SamplingParams(max_tokens=6, ignore_eos=True, temperature=each) for each in (0, 1, 0)]
    with pytest.raises(RequestError, match="ZeroDivisionError") as caught:
        llm.generate([PROMPT] * 3, params)
    assert [each.outputs[0].token_ids for each in caught.value.outputs] == [*expected, [], *expected]
    assert answers(llm) == expected


def test_an_error_that_cannot_be_printed_fails_only_its_request(llm):
    class UnprintableError(Exception):
        def __str__(self):
            raise TypeError

    def processor(*_):
        raise UnprintableError

    with pytest.raises(RequestError, match="UnprintableError"):
        answers(llm, logits_processor=processor)
    assert answers(llm)


def test_a_prompt_is_scored_once_for_all_answers_and_in_chunks(tmp_path, monkeypatch):
    llm = load_tiny(save_tiny(tmp_path, "llama", max_position_embeddings=1024), enable_iter_perf_stats=True)
    (prompt,), rows, log_softmax = random_prompts(762), [], torch.Tensor.log_softmax
    monkeypatch.setattr(torch.Tensor, "log_softmax", lambda x, dim: rows.append(len(x)) or log_softmax(x, dim))
    params = SamplingParams(max_tokens=1, n=128, temperature=1, seed=0, logprobs=20, prompt_logprobs=20)
    outputs = llm.generate(prompt, params).outputs
    assert len(prompt) <= sum(rows) <= len(prompt) + 2 * 128
    assert [step["inflightBatchingStats"]["numCtxTokens"] for step in llm.get_stats()] == [512, 250]
    for each in outputs:
        assert [next(iter(position)) for position in each.prompt_logprobs] == prompt[1:] + each.token_ids
        assert each.prompt_logprobs == outputs[0].prompt_logprobs[:-1] + each.logprobs


def test_a_short_prompt_does_not_wait_until_a_long_one_is_scored(tmp_path):
    llm = load_tiny(save_tiny(tmp_path, "llama", max_position_embeddings=2048), enable_iter_perf_stats=True)
    scored, plain = SamplingParams(max_tokens=1, prompt_logprobs=0), SamplingParams(max_tokens=1)
    results = llm.generate(random_prompts(1100, 5, 7), [scored, plain, scored])
    assert [step["inflightBatchingStats"]["numCtxTokens"] for step in llm.get_stats()] == [512 + 5, 512, 76 + 7]
    assert [len(each.outputs[0].prompt_logprobs) for each in results] == [1100, 0, 7]


def test_a_step_takes_the_logprobs_of_its_answers_together(llm, monkeypatch):
    params = [
        SamplingParams(max_tokens=1, n=16, temperature=1, seed=0, logprobs=top, return_generation_logits=True)
        for top in (2, 0, 2)
    ]
    rows, log_softmax = [], torch.Tensor.log_softmax
    monkeypatch.setattr(torch.Tensor, "log_softmax", lambda x, dim: rows.append(len(x)) or log_softmax(x, dim))
    results = llm.generate(random_prompts(3, 4, 5), params)
    assert sorted(rows) == [16, 32]
    for result, top in zip(results, (2, 0, 2), strict=True):
        for answer in result.outputs:
            expected = log_softmax(answer.generation_logits[0], -1)
            listed = {*answer.token_ids, *expected.topk(top).indices.tolist()}
            ours = {token_id: entry.logprob for token_id, entry in answer.logprobs[0].items()}
            assert ours == pytest.approx({token_id: expected[token_id].item() for token_id in listed})


FORKING = """
import os, signal, sys, threading
from tensorrt_llm import LLM, SamplingParams
from tensorrt_llm.errors import EngineError

def in_child(*calls):
    if pid := os.fork():
        return os.waitpid(pid, 0)
    signal.alarm(20)
    for call in calls:
        try:
            print(call().outputs[0].length, flush=True)
        except EngineError as error:
            print(error, flush=True)
    os._exit(0)

llm, go_on = LLM(sys.argv[1], skip_tokenizer_init=True), threading.Event()
generate = lambda: llm.generate([5], SamplingParams(max_tokens=3, ignore_eos=True))
running = llm.generate_async([5], SamplingParams(max_tokens=2, logits_processor=lambda *_: go_on.wait(60)))
in_child(generate, running.result)
go_on.set()
print(running.result().outputs[0].length, flush=True)
in_child(generate)
"""


@pytest.mark.post_merge
def test_a_fork_while_a_request_runs_gives_an_error_and_an_idle_one_works(tiny_llama):
    done = subprocess.run([sys.executable, "-c", FORKING, tiny_llama], capture_output=True, text=True, timeout=300)
    assert done.stdout.splitlines() == [
        "this process was forked while the LLM ran a request; load a new LLM here, or start the process with 'spawn'",
        "this process was forked while the request ran; wait for it in the parent process",
        "2",
        "3",
    ], done.stderr
