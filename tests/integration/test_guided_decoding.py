"""What an answer under a grammar holds, for every kind of tokenizer. tests/serve has the grammars that do harm."""

import json
import random
import re
from fractions import Fraction

import pytest

from tensorrt_llm import LLM, SamplingParams
from tensorrt_llm.errors import InvalidRequestError
from tensorrt_llm.llmapi import GuidedDecodingParams
from tests.support.vocabularies import KINDS, save_with_tokenizer


@pytest.fixture(scope="module", params=KINDS)
def llm(request, tmp_path_factory):
    with LLM(save_with_tokenizer(tmp_path_factory.mktemp(request.param), request.param)) as llm:
        llm.kind = request.param
        yield llm


@pytest.fixture(scope="module")
def bytewise(tiny_chat):
    with LLM(tiny_chat) as llm:
        yield llm


def answers(llm, n=4, max_tokens=64, **guide):
    guide = GuidedDecodingParams(**guide)
    params = SamplingParams(guided_decoding=guide, n=n, temperature=5, seed=0, max_tokens=max_tokens)
    return llm.generate("a", params).outputs


def test_the_text_matches_its_regex_from_the_first_space_on(llm):
    parts = [
        " ",
        "  ",
        "a",
        " red fox",
        "[a-z]{2}",
        " ?[0-9]",
        "(b| b)",
        "\n",
        "<think>",
        "</think>",
        "<s>",
        "你好",
        "é",
    ]
    parts += [r"<\|im_end\|> "] + ([] if llm.kind == "metaspace" else ["🦊", "[α-ω]", "\t", "e\u0301"])
    draw = random.Random(0)
    for pattern in [" a b", "a b", *("".join(draw.choices(parts, k=4)) for _ in range(12))]:
        for answer in answers(llm, regex=pattern):
            assert re.fullmatch(pattern, answer.text), (pattern, answer.token_ids)
            assert answer.finish_reason == "stop"


def test_an_added_token_is_text(llm):
    for answer in answers(llm, regex="<think>[a-z]</think>"):
        assert re.fullmatch("<think>[a-z]</think>", answer.text)
        assert answer.token_ids[0] == llm.tokenizer.convert_tokens_to_ids("<think>")
    assert {answer.text for answer in answers(llm, json={"const": "<think>"})} == {'"<think>"'}


def test_a_lark_grammar_can_name_added_and_special_tokens(llm):
    grammar = 'start: <think> /[a-z]{1,3}/ </think> <|im_start|> "<think>" /<think>/  # "<think>'
    ids = llm.tokenizer.convert_tokens_to_ids(["<think>", "</think>", "<|im_start|>"])
    for answer in answers(llm, grammar=grammar):
        assert re.fullmatch("<think>[a-z]{1,3}</think><think><think>", answer.text)
        assert [each for each in answer.token_ids if each in ids][:3] == ids


def test_forced_text_gets_the_tokenizers_own_tokens(llm):
    (answer,) = answers(llm, n=1, regex=" red fox the end\n")
    expected = llm.tokenizer.encode("a red fox the end\n", add_special_tokens=False)[1:]
    assert answer.token_ids == expected


@pytest.mark.parametrize("llm", ["metaspace"], indirect=True)
def test_a_character_that_no_token_spells_is_refused(llm):
    for pattern in ["🦊", "a🦊", "a🦊b", "[ab]🦊"]:
        with pytest.raises(InvalidRequestError, match=r"🦊.*tokens cannot spell"):
            answers(llm, regex=pattern)


@pytest.mark.parametrize(
    "schema",
    [
        {"enum": [1234567890123456789]},
        {"const": {"id": [-1234567890123456789]}},
        {"type": "integer", "const": 1e22},
        {"const": 11.730773603094491},
        {"const": 4.30960447281131e-12},
        {"type": "number", "multipleOf": 3e-9},
        {"type": "integer", "multipleOf": 2**32 - 1},
        {"type": "integer", "minimum": 10**17 + 1, "maximum": 10**17 + 3},
        {"properties": {"default": {"$ref": "#/x/y"}}, "x": {"y": {"const": 2**53 + 1}}},
    ],
    ids=json.dumps,
)
def test_a_number_that_would_be_rounded_is_refused(bytewise, schema):
    for guide in [{"json": schema}, {"json": json.dumps(schema)}, {"grammar": f"start: %json {json.dumps(schema)}"}]:
        with pytest.raises(InvalidRequestError, match=r"exactly|at most 8 digits|minimum .* is greater"):
            answers(bytewise, **guide)


def test_numbers_that_are_exact_or_mean_nothing_are_taken(bytewise):
    for number in [2**53, -(2**53), 0.1, 3.141592653589793, 1e-7]:
        schema = {"const": number, "default": 2**64 + 1, "examples": [{"const": 2**64 + 1}]}
        assert [json.loads(each.text) for each in answers(bytewise, n=1, json=schema)] == [number]
    assert answers(bytewise, json={"type": "integer", "minimum": 0, "maximum": 2**64 - 1})[0].text.isdigit()


@pytest.mark.parametrize(
    ("schema", "outside", "inside"),
    [
        ({"type": "integer", "minimum": 10**17 + 1}, 10**17, 10**17 + 100),
        ({"type": "integer", "minimum": 0, "maximum": 10**17 + 15}, 10**17 + 16, 10**17 - 100),
        ({"type": "integer", "exclusiveMinimum": 2**53}, 2**53, 2**53 + 100),
        ({"type": "number", "maximum": 11.730773603094491}, "11.730773603094493", "11.7307736030943"),
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, "0", "0.001"),
        ({"type": "number", "exclusiveMaximum": -5, "minimum": -5.5}, "-5", "-5.001"),
    ],
    ids=str,
)
def test_a_bound_holds_to_the_last_digit(bytewise, schema, outside, inside):
    def answer_when_the_model_wants(number):
        wanted = [*bytewise.tokenizer.encode(str(number)), bytewise.tokenizer.eos_token_id]

        def insist(_, logits, token_ids, *__):
            logits[..., wanted[min(len(token_ids[0]), len(wanted)) - 1]] += 1000

        params = SamplingParams(guided_decoding=GuidedDecodingParams(json=schema), logits_processor=insist)
        return Fraction(bytewise.generate("a", params).outputs[0].text)

    assert answer_when_the_model_wants(inside) == Fraction(inside)
    assert answer_when_the_model_wants(outside) != Fraction(outside)


@pytest.mark.parametrize(
    ("guide", "cause"),
    [
        ({"json": "{"}, "Expecting property name"),
        ({"json": [1]}, "must be an object"),
        ({"json": {"const": object()}}, "not JSON serializable"),
        ({"json": {"minimum": float("nan")}}, "Out of range"),
        ({"json": {"multipleOf": float("inf")}}, "multipleOf is inf"),
        ({"regex": "\ud800"}, "surrogates"),
        ({"regex": "a" * 5000 + "("}, "unclosed group"),
        ({"regex": "a" * (4 * 2**20 + 1)}, "4,194,305 characters but the limit is 4,194,304"),
        ({"grammar": "root ::= missing"}, "'missing' not found"),
        ({"grammar": "start: %json {"}, "Expecting property name"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_refusal_names_its_cause_briefly(bytewise, guide, cause):
    with pytest.raises(InvalidRequestError, match=cause) as caught:
        answers(bytewise, **guide)
    assert len(str(caught.value)) < 2100
