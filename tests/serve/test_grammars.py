"""No schema ends the server or gets a 5xx, and large ones that real clients send get an answer."""

import json

import openai
import pytest

from tensorrt_llm import SamplingParams
from tensorrt_llm.errors import InvalidRequestError
from tensorrt_llm.llmapi import GuidedDecodingParams


def ref_chain(length):
    links = {f"d{at}": {"$ref": f"#/$defs/d{at + 1}"} for at in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "object"}}}


def optional_properties(count):
    properties = {f"p{at}": {"type": "boolean"} for at in range(count)}
    return {"type": "object", "properties": properties, "additionalProperties": False}


def record(fields):
    """As pydantic writes a model with that many fields."""
    kinds = [
        {"type": "string", "maxLength": 200},
        {"type": "integer", "minimum": 0, "maximum": 1000},
        {"enum": [f"choice {at}" for at in range(10)]},
        {"anyOf": [{"type": "string", "format": "date-time"}, {"type": "null"}]},
        {"type": "array", "items": {"type": "number"}, "maxItems": 8},
    ]
    properties = {f"field_{at}_of_{fields}": kinds[at % 5] | {"title": f"Field {at}"} for at in range(fields)}
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def as_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}


def as_tools(*schemas):
    functions = [{"name": f"tool_{at}", "parameters": schema} for at, schema in enumerate(schemas)]
    return {"tools": [{"type": "function", "function": each} for each in functions], "tool_choice": "required"}


BOTH_WAYS = pytest.mark.parametrize("way", [as_format, as_tools], ids=["response_format", "forced tool"])


def chat(server, fields, **more):
    """The prompt is truncated, since a tiny model has no room for the tools' own text."""
    return server.chat("Hi", extra_body=fields | {"truncate_prompt_tokens": 9}, seed=0, **more)


@BOTH_WAYS
def test_a_chain_of_references_that_overflows_the_stack_is_refused(tiny, way):
    with pytest.raises(openai.BadRequestError, match="nested too deeply"):
        chat(tiny, way(ref_chain(3000)))
    assert chat(tiny, way(ref_chain(30)), max_tokens=4).usage.completion_tokens > 0


@BOTH_WAYS
def test_a_large_integer_is_not_rounded(tiny, way):
    schema = {"type": "object", "properties": {"id": {"enum": [1234567890123456789]}}, "required": ["id"]}
    with pytest.raises(openai.BadRequestError, match="1234567890123456789 cannot be written exactly"):
        chat(tiny, way(schema), max_tokens=8)


def test_600_optional_properties_get_an_answer(tiny):
    schema = optional_properties(600)
    for choice in chat(tiny, as_format(schema), n=4, temperature=2, max_tokens=1000).choices:
        assert json.loads(choice.message.content).keys() <= schema["properties"].keys()


def test_128_tools_and_a_large_model_get_an_answer(tiny):
    assert (
        chat(tiny, as_tools(*(record(10 + at % 20) for at in range(128))), max_tokens=50).usage.completion_tokens == 50
    )
    schema = {"type": "object", "properties": {f"part_{at}": record(at) for at in range(60)}, "required": ["part_59"]}
    assert chat(tiny, as_format(schema), max_tokens=50).usage.completion_tokens == 50


def test_a_grammar_that_needs_too_much_memory_is_refused(tiny):
    with pytest.raises(openai.BadRequestError, match="160 MiB"):
        chat(tiny, as_format({"type": "string", "pattern": "^(a{1000}){1000}$"}), max_tokens=9)


def test_a_grammar_that_fails_in_mid_answer_is_the_clients_error(tiny):
    fields = as_format({"type": "string", "pattern": "^[ab]{3}((a{1000}){1000}){1000}$"})
    with pytest.raises(openai.BadRequestError, match="past token"):
        chat(tiny, fields, max_tokens=9)


@pytest.mark.post_merge
def test_a_grammar_whose_tokens_get_ever_slower_ends_its_request(tiny):
    params = SamplingParams(guided_decoding=GuidedDecodingParams(grammar='start: s "b"\ns: s s | s s s | "a"'))
    params.max_tokens, params.bad_token_ids = 2000, tiny.llm.tokenizer.encode("b")
    with pytest.raises(InvalidRequestError, match=r"past token .* 0\.05 s a token"):
        tiny.llm.generate("a", params)


@pytest.mark.post_merge
@pytest.mark.parametrize(
    "guide",
    [
        {"regex": "(" * 100_000 + ")" * 100_000},
        {"regex": "((a{1000}){1000}){1000}"},
        {"grammar": "start: " + "(" * 50_000 + '"a"' + ")" * 50_000},
        {"grammar": "start: A0\n" + "".join(f"A{at}: A{at + 1} A{at + 1}\n" for at in range(60)) + 'A60: "a"'},
        {"grammar": "start: A0\n" + "".join(f"A{at}: A{at + 1}\n" for at in range(100_000)) + 'A100000: "a"'},
        {"grammar": "root ::= " + "(" * 5000 + '"a"' + ")" * 5000},
        {"grammar": "\n" * 10**6},
    ],
    ids=["deep regex", "repeats", "deep Lark", "doubling", "chain", "deep GBNF", "slow to convert"],
)
def test_a_harmful_regex_or_grammar_is_refused(tiny, guide):
    """No route takes these, so they go to the server's LLM."""
    with pytest.raises(InvalidRequestError, match="guided decoding cannot follow"):
        tiny.llm.generate("a", SamplingParams(guided_decoding=GuidedDecodingParams(**guide)))
    assert chat(tiny, as_format({"const": 1})).choices[0].message.content == "1"
