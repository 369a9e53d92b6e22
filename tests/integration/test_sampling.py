"""How tokens are chosen, and what is reported about them."""

import re
from collections import Counter

import pytest
import torch

from tensorrt_llm import SamplingParams
from tensorrt_llm.llmapi import GuidedDecodingParams
from tests.support.models import load_tiny

FRANCE = "The capital of France is"
SHARES = [0.4, 0.25, 0.2, 0.1, 0.05]  # Of tokens 10 to 14.


@pytest.fixture(scope="module")
def tiny(tiny_llama):
    return load_tiny(tiny_llama)


def fixed_logits(values, first=10):
    def processor(request_id, logits, token_ids, stream, client_id):
        logits.fill_(-torch.inf)[..., first : first + len(values)] = torch.as_tensor(values)

    return processor


@pytest.mark.parametrize(
    ("params", "weights"),
    [
        ({"temperature": 1}, SHARES),
        ({"temperature": 0.5}, [share**2 for share in SHARES]),
        ({"top_k": 2}, SHARES[:2]),
        ({"top_k": 0}, SHARES),
        ({"top_k": 9999}, SHARES),
        ({"top_p": 0.8}, SHARES[:3]),
        ({"top_k": 3, "top_p": 0.7}, SHARES[:2]),
        ({"temperature": 1, "min_p": 0.2}, SHARES[:4]),
        ({"temperature": 1e-9}, [1]),
    ],
    ids=str,
)
def test_draws_follow_the_distribution(tiny, params, weights):
    processor = fixed_logits(torch.tensor(SHARES).log())
    result = tiny.generate([5], SamplingParams(n=100, max_tokens=20, seed=1, logits_processor=processor, **params))
    counts = Counter(token for output in result.outputs for token in output.token_ids)
    assert sorted(counts) == list(range(10, 10 + len(weights)))
    for token, weight in enumerate(weights, 10):
        assert counts[token] / 2000 == pytest.approx(weight / sum(weights), abs=0.035)


@pytest.mark.parametrize("params", [{}, {"temperature": 0, "top_k": 5}, {"top_k": 1}, {"top_p": 0}], ids=str)
def test_greedy_settings(tiny, params):
    result = tiny.generate([5], SamplingParams(logits_processor=fixed_logits([0.0, 0.01, 0.0]), **params))
    assert result.outputs[0].token_ids == [11] * 32


def test_a_seed_gives_the_same_answer_in_any_batch(tiny):
    def params(seed):
        return SamplingParams(temperature=1, seed=seed, n=2, ignore_eos=True)

    alone = tiny.generate([5, 6], params(7))
    _, beside, other = tiny.generate([[9] * 50, [5, 6], [5, 6]], [params(None), params(7), params(8)])
    assert [each.token_ids for each in alone.outputs] == [each.token_ids for each in beside.outputs]
    assert len({tuple(each.token_ids) for each in alone.outputs + other.outputs}) == 4


@pytest.mark.parametrize(
    ("logits", "params", "expected"),
    [
        ([3.0, 2.0, 1.2], {"repetition_penalty": 2}, [11, 10, 10, 10]),  # The prompt's token 10 counts.
        ([-1.0, -1.5, -2.5], {"repetition_penalty": 2}, [11, 10, 10, 10]),
        ([3.0, 2.0, 1.2], {"presence_penalty": 1.5}, [10, 11, 10, 10]),
        ([3.0, 2.0, 1.2], {"frequency_penalty": 1.5}, [10, 11, 10, 12]),
        ([3.0, 2.0, 1.2], {"presence_penalty": 1.5, "prompt_ignore_length": 0}, [11, 10, 10, 10]),
        ([3.0, 2.0, 1.2], {"frequency_penalty": 1.5, "prompt_ignore_length": -3}, [11, 10, 12, 11]),
        ([3.0, 2.0, 1.2], {"frequency_penalty": 1.5, "prompt_ignore_length": 9}, [10, 11, 10, 12]),
        ([3.0, 2.0, 1.2], {"bad_token_ids": [10]}, [11] * 4),
        ([3.0, 2.0, 1.2], {"end_id": 10, "min_tokens": 2}, [11, 11, 10]),
        ([3.0, 2.0, 1.2], {"stop_token_ids": [10], "min_tokens": 2, "pad_id": 11}, [11, 11]),
    ],
    ids=str,
)
def test_penalties_and_bans(tiny, logits, params, expected):
    result = tiny.generate([10], SamplingParams(max_tokens=4, logits_processor=fixed_logits(logits), **params))
    assert result.outputs[0].token_ids == expected


def test_bad_words(smol):
    assert "Paris" not in smol.generate(FRANCE, SamplingParams(max_tokens=8, bad="Paris")).outputs[0].text
    text = smol.generate(FRANCE, SamplingParams(max_tokens=4, bad=["Paris."])).outputs[0].text
    assert text.startswith(" Paris")
    assert "Paris." not in text


@pytest.mark.parametrize("length_penalty", [None, 1.0])
def test_best_of_returns_the_likeliest(tiny, length_penalty):
    shared = {"temperature": 1, "seed": 3, "max_tokens": 12, "end_id": 12, "length_penalty": length_penalty}
    shared["logits_processor"] = fixed_logits(torch.tensor(SHARES).log())
    everything = tiny.generate([5], SamplingParams(n=8, **shared)).outputs
    best = tiny.generate([5], SamplingParams(n=2, best_of=8, **shared)).outputs
    everything.sort(key=lambda each: -each.cumulative_logprob / (each.length if length_penalty else 1))
    assert [(each.index, each.token_ids) for each in best] == [(i, everything[i].token_ids) for i in range(2)]


def test_the_logits_processor_gets_upstreams_arguments(smol):
    calls = []

    def record(request_id, logits, token_ids, stream, client_id):
        calls.append((request_id, logits.shape, token_ids, stream, client_id))

    result = smol.generate(FRANCE, SamplingParams(max_tokens=2, logits_processor=[fixed_logits([0.0], 77), record]))
    prompt, shape = result.prompt_token_ids, (1, 1, 49152)
    assert calls == [(result.request_id, shape, [ids], None, None) for ids in (prompt, [*prompt, 77])]
    assert result.outputs[0].token_ids == [77, 77]


@pytest.mark.parametrize("top", [0, 3])
def test_logprobs_agree_with_the_logits(smol, top):
    params = SamplingParams(
        max_tokens=4,
        temperature=2,
        seed=0,
        logprobs=top,
        prompt_logprobs=top,
        return_context_logits=True,
        return_generation_logits=True,
    )
    result = smol.generate(FRANCE, params)
    output, prompt = result.outputs[0], result.prompt_token_ids
    assert result.context_logits.shape == (len(prompt), 49152)
    assert torch.equal(result.context_logits[-1], output.generation_logits[0])
    for entries, logits, targets in (
        (output.logprobs, output.generation_logits, output.token_ids),
        (output.prompt_logprobs, result.context_logits, prompt[1:] + output.token_ids[:1]),
    ):
        for entry, row, target in zip(entries, logits.double().log_softmax(-1), targets, strict=True):
            assert target in entry
            assert len(entry) <= top + 1
            assert sorted(float(row[i]) for i in entry)[len(entry) - top :] == sorted(row.topk(top).values.tolist())
            for token, each in entry.items():
                assert each.logprob == pytest.approx(float(row[token]), abs=1e-4)
                assert int((row > row[token]).sum()) < each.rank <= int((row >= row[token]).sum())
    total = sum(entry[token].logprob for entry, token in zip(output.logprobs, output.token_ids, strict=True))
    assert output.cumulative_logprob == pytest.approx(total)


@pytest.mark.parametrize(
    ("guide", "pattern"),
    [
        ({"regex": r"[0-9]{3}-é"}, r"[0-9]{3}-é"),
        ({"grammar": 'root ::= "yes" | "no"'}, "yes|no"),
        ({"json": '{"type": "integer", "minimum": 10, "maximum": 99}'}, r"\d\d"),
    ],
)
def test_guided_decoding(smol, guide, pattern):
    params = SamplingParams(guided_decoding=GuidedDecodingParams(**guide), n=3, temperature=1.5, seed=0)
    for answer in smol.generate("Say something:", params).outputs:
        assert (bool(re.fullmatch(pattern, answer.text)), answer.finish_reason) == (True, "stop")


def test_a_bad_guide_is_refused(smol):
    with pytest.raises(ValueError, match="exactly one"):
        GuidedDecodingParams(regex="a", json_object=True)
    with pytest.raises(ValueError, match="cannot follow this schema or grammar"):
        smol.generate("a", SamplingParams(guided_decoding=GuidedDecodingParams(regex="(")))
