"""Each field of `SamplingParams`."""

import json
import re
from typing import Literal

import pydantic
import pytest
import torch
import transformers
from tokenizers.processors import TemplateProcessing

from tensorrt_llm import LLM, SamplingParams
from tensorrt_llm.llmapi import GuidedDecodingParams

END = "<|end|>"


def answer(llm, prompt="Hi", **fields):
    return llm.generate(prompt, SamplingParams(**fields)).outputs[0]


def saying(llm, text):
    """A logits processor that makes the answer to "Hi" this text, where nothing forbids that."""
    token_ids = llm.tokenizer.encode(text)

    def process(request_id, logits, so_far, stream_ptr, client_id):
        assert (logits.shape, stream_ptr, client_id) == ((1, 1, 264), None, None)
        logits[0, 0, token_ids[len(so_far[0]) - 2]] = 100

    return process


def preferring(llm, **wanted):
    """A logits processor that gives these letters these logits, and every other token a very low one."""

    def process(request_id, logits, *_):
        logits.fill_(-100)
        for letter, logit in wanted.items():
            logits[0, 0, llm.tokenizer.convert_tokens_to_ids(letter)] = logit

    return process


@pytest.mark.parametrize(
    ("fields", "prompt", "text"),
    [
        ({}, "x", "aaaa"),
        ({"repetition_penalty": 1.5}, "x", "abaa"),
        ({"repetition_penalty": 1.5}, "a", "baaa"),
        ({"presence_penalty": 1.5}, "a", "abaa"),
        ({"frequency_penalty": 0.6}, "a", "aaba"),
        ({"bad": "aa"}, "x", "abab"),
        ({"bad_token_ids": [64]}, "x", "bbbb"),
    ],
)
def test_penalties_and_bans(llm, fields, prompt, text):
    assert answer(llm, prompt, max_tokens=4, logits_processor=[preferring(llm, a=5, b=4)], **fields).text == text


@pytest.mark.parametrize(
    ("fields", "drawn"),
    [
        ({"temperature": 1}, "abc"),
        ({"temperature": 0.01}, "a"),
        ({"temperature": 0}, "a"),
        ({"top_k": 2}, "ab"),
        ({"top_k": 1}, "a"),
        ({"top_p": 0.6}, "ab"),
        ({"top_p": 0}, "a"),
        ({"temperature": 1, "min_p": 0.5}, "ab"),
    ],
)
def test_what_shapes_the_draw(llm, fields, drawn):
    process = preferring(llm, a=1, b=0.5, c=0)  # 51%, 31% and 19%.
    assert set(answer(llm, max_tokens=60, seed=0, logits_processor=process, **fields).text) == set(drawn)


def test_a_seed_holds_in_any_batch(llm):
    seeded = [SamplingParams(temperature=1, seed=seed, ignore_eos=True, pad_id=0) for seed in (1, 2)]
    first, second = (each.outputs[0] for each in llm.generate(["Hi", "Hi"], seeded))
    assert llm.generate("Hi", seeded[0]).outputs[0].token_ids == first.token_ids != second.token_ids
    assert first.length == 32


@pytest.mark.parametrize(
    ("fields", "text", "finish_reason", "stop_reason"),
    [
        ({}, "one, two", "stop", None),
        ({"max_tokens": 3}, "one", "length", None),
        ({"end_id": 11}, "one,", "stop", None),
        ({"ignore_eos": True, "max_tokens": 11}, "one, twoab", "length", None),
        ({"ignore_eos": True, "max_tokens": 11, "skip_special_tokens": False}, f"one, two{END}ab", "length", None),
        ({"stop": ["tw", "zz"]}, "one, ", "stop", "tw"),
        ({"stop": "tw", "include_stop_str_in_output": True}, "one, tw", "stop", "tw"),
        ({"stop_token_ids": [11]}, "one", "stop", 11),
        ({"stop": "o", "min_tokens": 3}, "one, tw", "stop", "o"),
        ({"exclude_input_from_output": False}, "Hione, two", "stop", None),
        ({"detokenize": False}, "", "stop", None),
    ],
)
def test_where_an_answer_begins_and_ends(llm, fields, text, finish_reason, stop_reason):
    given = answer(llm, logits_processor=saying(llm, f"one, two{END}ab"), **fields)
    if "end_id" in fields:  # The manual promises only that it stays among the ids.
        given.text = llm.tokenizer.decode(given.token_ids)
    assert (given.text, given.finish_reason, given.stop_reason) == (text, finish_reason, stop_reason)


@pytest.mark.parametrize("length_penalty", [0, 3])
def test_the_best_answers(llm, length_penalty):
    fields = {"temperature": 1, "seed": 0, "stop_token_ids": [66], "logits_processor": preferring(llm, a=1, b=1, c=0)}
    fields |= {"include_stop_str_in_output": True, "best_of": 6, "length_penalty": length_penalty}
    every, best = (llm.generate("Hi", SamplingParams(n=n, **fields)).outputs for n in (6, 2))
    ranked = sorted(every, key=lambda each: -each.cumulative_logprob / each.length**length_penalty)
    assert sorted(each.text for each in best) == sorted(each.text for each in ranked[:2])
    assert [each.index for each in best] == [0, 1]


def test_logprobs_and_logits(llm):
    fields = {"logprobs": 2, "prompt_logprobs": 1, "return_context_logits": True, "return_generation_logits": True}
    result = llm.generate("Water", SamplingParams(max_tokens=3, ignore_eos=True, **fields))
    (given,) = result.outputs
    torch.testing.assert_close(given.generation_logits[0], result.context_logits[-1])
    following = result.prompt_token_ids[1:] + given.token_ids[:1]
    for positions, logits, token_ids, top in (
        (given.logprobs, given.generation_logits, given.token_ids, 2),
        (given.prompt_logprobs, result.context_logits, following, 1),
    ):
        for position, row, token_id in zip(positions, logits.log_softmax(-1), token_ids, strict=True):
            assert position.keys() == {token_id, *row.topk(top).indices.tolist()}
            assert position[token_id].logprob == pytest.approx(float(row[token_id]), abs=1e-5)
            assert position[token_id].rank == 1 + (row > row[token_id]).sum()
    total = sum(each[token_id].logprob for each, token_id in zip(given.logprobs, given.token_ids, strict=True))
    assert given.cumulative_logprob == pytest.approx(total, abs=1e-5)


def test_what_the_tokenizer_is_told(tiny_chat):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_chat)
    start = TemplateProcessing(single="<|start|> $A", special_tokens=[("<|start|>", 256)])
    tokenizer.backend_tokenizer.post_processor = start
    with LLM(tiny_chat, tokenizer=tokenizer) as llm:
        for fields, token_ids in (
            ({}, [256, 64, 65, 66]),
            ({"add_special_tokens": False}, [64, 65, 66]),
            ({"truncate_prompt_tokens": 2}, [65, 66]),
        ):
            assert llm.generate("abc", SamplingParams(max_tokens=1, **fields)).prompt_token_ids == token_ids
        for spaces in (True, False):
            fields = {"skip_special_tokens": False, "spaces_between_special_tokens": spaces}
            given = answer(llm, max_tokens=2, logits_processor=preferring(llm, **{"<|start|>": 1}), **fields)
            assert given.text == tokenizer.decode([256, 256], **fields)


class Pet(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat", "dog"]


@pytest.mark.parametrize(
    ("guide", "pattern"),
    [
        ({"json": Pet}, r'\{"kind": ?"(cat|dog)"\}'),
        ({"json": Pet.model_json_schema()}, r'\{"kind": ?"(cat|dog)"\}'),
        ({"regex": "[0-9]{3}"}, "[0-9]{3}"),
        ({"grammar": 'start: "yes" | "no"'}, "yes|no"),
        ({"grammar": 'root ::= "yes" | "no"'}, "yes|no"),
    ],
)
def test_guided_decoding(llm, guide, pattern):
    assert re.fullmatch(pattern, answer(llm, guided_decoding=GuidedDecodingParams(**guide)).text)


def test_any_json_object(llm):
    guide = GuidedDecodingParams(json_object=True)
    assert json.loads(answer(llm, guided_decoding=guide, logits_processor=preferring(llm, a=2, **{"}": 1})).text) == {}
