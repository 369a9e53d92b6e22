"""Reasoning and tool calls over Chat Completions, for each convention, on tiny models that are told what to say."""

import json
from contextlib import ExitStack
from functools import cache

import jsonschema_rs
import openai
import pydantic
import pytest

from tensorrt_llm import LLM, SamplingParams
from tensorrt_llm.llmapi.chat.conventions import CALLING, CHATML_TOOLS
from tests.support.chat_families import FAMILIES
from tests.support.scripts import follow_script, hermes_call
from tests.support.server import both_ways, thread_server

PORT = {"enum": ["Brest", "Kiel"]}
STAY = {"type": "object", "properties": {"days": {"type": "integer", "minimum": 1, "maximum": 9}}, "required": ["days"]}
PROPERTIES = {
    "note": {"anyOf": [{"const": "1"}, {"type": "null"}]},
    "port": {"$ref": "#/$defs/port"},
    "code": {"type": "string", "pattern": "^[0-9]{2}$"},
    "stay": STAY | {"additionalProperties": False},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["port", "stay"], "$defs": {"port": PORT}}
SCHEMA |= {"additionalProperties": False}
STRICT = [{"type": "function", "function": {"name": "tide", "parameters": SCHEMA, "strict": True}}]
TEXT = {"type": "object", "properties": {"text": {"type": "string"}, "n": {"type": "integer"}}}
LOOSE = [{"type": "function", "function": {"name": "say", "parameters": TEXT}}]
HI = [{"role": "user", "content": "Hi"}]
THOUGHTS = {
    "harmony": "<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
    "gemma4": "<|channel>thought\n{}\n<channel|>",
    "mistral": "[THINK]{}[/THINK]",
}


@pytest.fixture(scope="module")
def server_of(tmp_path_factory):
    with ExitStack() as servers:

        @cache
        def start(name, template=None):
            llm = LLM(FAMILIES[name].save(tmp_path_factory.mktemp(name)))
            return servers.enter_context(thread_server(llm, chat_template=template))

        yield start


@pytest.fixture
def saying(server_of, monkeypatch):
    def say(text, name="hermes", template=None):
        server = server_of(name, template)
        monkeypatch.undo()
        server.prompts = follow_script(monkeypatch, server.llm.tokenizer, text)
        return server

    return say


def reasoning(name, text):
    family = FAMILIES[name]
    return THOUGHTS.get(name, "<think>{}</think>").format(text).removeprefix(family.opening) if family.reasons else ""


def answer(name, text):
    return "<|channel|>final<|message|>" * (name == "harmony") + text


def call(name, function, **arguments):
    return CALLING[name].syntaxes[0].write([(function, arguments)])


# Starting a grammar's worker takes a second for each.
QUICK = ("hermes", "qwen3_coder", "gemma4", "harmony")
each_family = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else [pytest.mark.post_merge]) for name in FAMILIES]
)


@each_family
def test_a_strict_schema_is_enforced_once_a_call_begins(saying, name):
    thought, expected = reasoning(name, "Hm."), "Hm." if FAMILIES[name].reasons else None
    server = saying(thought + call(name, "tide", port="Oslo", stay="long"), name)
    for choice in server.chat(HI, tools=STRICT + LOOSE, n=4, seed=0, parallel_tool_calls=False).choices:
        (made,) = choice.message.tool_calls
        assert jsonschema_rs.is_valid(SCHEMA, json.loads(made.function.arguments)), made
        assert (getattr(choice.message, "reasoning_content", None), choice.finish_reason) == (expected, "tool_calls")
    assert both_ways(saying(thought + answer(name, "No <call>."), name), tools=STRICT) == (
        expected,
        "No <call>.",
        [],
        "stop",
    )
    server = saying(
        call(name, "say", n=3, text="a </b> c")
        if name == "gemma4"
        else thought + call(name, "say", text="a </b> c", n=3),
        name,
    )
    assert both_ways(server, tools=STRICT + LOOSE)[2] == [("say", {"text": "a </b> c", "n": 3})]


@each_family
def test_a_forced_call_and_a_format_follow_the_reasoning(saying, name):
    server, expected = saying(reasoning(name, "Hm.") + "Well", name), "Hm." if FAMILIES[name].reasons else None
    thought, _, [(_, arguments)], _ = both_ways(server, tools=STRICT, tool_choice="required", reasoning_effort="low")
    assert (thought, jsonschema_rs.is_valid(SCHEMA, arguments)) == (expected, True)
    response_format = {"type": "json", "schema": PORT}
    thought, text, _, _ = both_ways(server, reasoning_effort="low", extra_body={"response_format": response_format})
    assert (thought, json.loads(text) in PORT["enum"]) == (expected, True)


def test_a_schema_that_tags_cannot_express_is_enforced_as_json(saying):
    either = {"anyOf": [STAY | {"additionalProperties": False}, {"const": {"a": 1}}]}
    tools = [{"type": "function", "function": {"name": "f", "parameters": either, "strict": True}}]
    [(_, arguments)] = both_ways(
        saying(call("qwen3_coder", "f", days="x"), "qwen3_coder"), tools=tools, parallel_tool_calls=False
    )[2]
    assert jsonschema_rs.is_valid(either, arguments)


def test_a_response_format_beside_tools_allows_either(saying):
    fields = {"tools": LOOSE, "response_format": {"type": "json_schema", "json_schema": {"schema": PORT}}}
    assert both_ways(saying(hermes_call("say", n=1)), **fields)[2] == [("say", {"n": 1})]
    assert both_ways(saying('"Kiel"'), **fields)[1] == '"Kiel"'


def test_what_parse_returns_can_be_sent_back(saying):
    class Say(pydantic.BaseModel):
        text: str

    server, messages = (
        saying(lambda prompt: '{"text": "b"}' if "tool:" in prompt else hermes_call("Say", text="a")),
        list(HI),
    )
    fields = {"model": server.model, "tools": [openai.pydantic_function_tool(Say)], "response_format": Say}
    first = server.client.chat.completions.parse(messages=messages, **fields).choices[0].message
    assert first.tool_calls[0].function.parsed_arguments == Say(text="a")
    messages += [first, {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": "ok"}]
    second = server.client.chat.completions.parse(messages=messages, **fields).choices[0].message
    assert server.chat([*messages, second, second.model_dump(), *HI], max_tokens=1).choices
    assert second.parsed == Say(text="b")


def test_fields_that_cannot_change_the_answer_are_taken(saying):
    fields = {"store": True, "metadata": {"a": "b"}, "service_tier": "auto", "prompt_cache_key": "k"}
    fields |= {"safety_identifier": "s", "stream_options": {"include_obfuscation": False}, "modalities": ["text"]}
    part = {"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}
    messages = [{"role": "assistant", "content": "a", "annotations": []}, {"role": "user", "content": [part]}]
    server = saying("Yes")
    assert "".join(x.choices[0].delta.content or "" for x in server.chat(messages, stream=True, **fields)) == "Yes"
    for name, value in {"verbosity": "low", "web_search_options": {}, "modalities": ["audio"]}.items():
        with pytest.raises(openai.BadRequestError, match=name):
            server.chat(HI, **{name: value})


def test_the_effort_and_documents_reach_the_template(saying):
    server = saying("Yes", template="{{ enable_thinking }}" + FAMILIES["hermes"].template)
    server.chat(HI, reasoning_effort="high", extra_body={"documents": [{"text": "d"}]})
    server.chat(HI, reasoning_effort="none", extra_body={"chat_template_kwargs": {"documents": [{"text": "e"}]}})
    assert [x.partition("<")[0] for x in server.prompts] == ['True[{"text": "d"}]high', 'False[{"text": "e"}]none']


def test_glm_is_not_taken_for_hermes_and_an_unknown_convention_is_refused(saying):
    server = saying("</think><tool_call>say<arg_key>text</arg_key><arg_value>7</arg_value></tool_call>", "glm47")
    assert both_ways(server, tools=LOOSE) == (None, None, [("say", {"text": "7"})], "tool_calls")
    server = saying("Well", template=FAMILIES["glm47"].template.replace("arg_key", "k"))
    with pytest.raises(openai.BadRequestError, match=r"no convention that is known.*--tool_parser"):
        server.chat(HI, tools=LOOSE)


@pytest.mark.parametrize("name", THOUGHTS)
def test_reasoning_between_special_tokens(saying, name):
    server = saying(reasoning(name, "Hm, so.") + answer(name, "Yes"), name)
    assert both_ways(server) == ("Hm, so.", "Yes", [], "stop")
    counted = len(server.llm.tokenizer.encode(reasoning(name, "Hm, so.").removesuffix("<|start|>assistant")))
    assert server.chat(HI).usage.completion_tokens_details.reasoning_tokens == counted


def test_a_closing_tag_in_an_argument_does_not_end_the_call(saying):
    arguments = {"text": "a </tool_call> b"}
    assert both_ways(saying(hermes_call("say", **arguments)), tools=LOOSE)[2] == [("say", arguments)]


def test_harmony_stops_at_its_call_token(saying):
    server = saying(call("harmony", "say", n=1) + "<|call|>and more", "harmony")
    assert both_ways(server, tools=LOOSE) == (None, None, [("say", {"n": 1})], "tool_calls")


def test_our_own_call_id_goes_back_to_a_template_that_wants_nine_characters(saying):
    server = saying(call("mistral", "say", n=1), "mistral")
    message = server.chat(HI, tools=LOOSE).choices[0].message
    server.chat(
        [*HI, message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "ok"}], tools=LOOSE
    )
    assert '[TOOL_CALLS]say[ARGS]{"n": 1}' in server.prompts[-1]


@pytest.mark.parametrize(
    ("name", "said", "stop", "expected"),
    [
        ("hermes", "<think>a\n\nb</think>\n\nc\n\nd", "\n\n", ("a\n\nb", "c", [])),
        ("hermes", "\n\nc", "\n\n", (None, None, [])),
        ("hermes", "<think>a</think>b<c", "<", ("a", "b", [])),
        ("hermes", "<think>a</think>b", "</think>", ("a", None, [])),
        ("hermes", hermes_call("say", text="x"), "x", (None, None, [("say", {"text": "x"})])),
        ("mistral", "[THINK]a.b[/THINK]c.d", ".", ("a.b", "c", [])),
    ],
)
def test_stops_apply_to_the_answer(saying, name, said, stop, expected):
    assert both_ways(saying(said, name), stop=stop, tools=LOOSE)[:3] == expected


def test_content_parts_reach_a_template_that_takes_them(saying):
    parts = [{"role": "user", "content": [{"type": "text", "text": word} for word in "ab"]}]
    template = "{% for p in messages[0].content %}({{ p.text }}){% endfor %}"
    server = saying("", template=template)
    server.chat(parts)
    assert server.prompts == [server.llm.tokenizer.apply_chat_template(parts, chat_template=template, tokenize=False)]
    (server := saying("")).chat(parts)
    assert "user:a\nb<" in server.prompts[0]


def test_arguments_stream_and_a_call_that_is_cut_off_is_text(saying):
    server = saying(text := hermes_call("say", text="abcdef"))
    deltas = [chunk.choices[0].delta.tool_calls for chunk in server.chat(HI, tools=LOOSE, stream=True)]
    assert [each[0].function.arguments for each in deltas if each][-8:] == [*'abcdef"}']
    (choice,) = server.chat(HI, tools=LOOSE, max_tokens=55).choices
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (text[:55], None, "length")


def test_a_budget_closes_the_reasoning(saying):
    message = (
        saying("<think>" + "a" * 99)
        .chat(HI, max_tokens=30, extra_body={"thinking_token_budget": 12})
        .choices[0]
        .message
    )
    assert (message.reasoning_content, message.content) == ("a" * 5, "a" * 10)


def test_tools_for_templates_that_lack_them(saying):
    without = FAMILIES["deepseek_v31"].template.replace("{{ tools | tojson if tools }}", "")
    server = saying("</think>" + call("deepseek_v31", "say", n=1), "deepseek_v31", without)
    assert both_ways(server, tools=LOOSE)[2] == [("say", {"n": 1})]
    assert '{"name": "say"' in server.prompts[0]
    with pytest.raises(openai.BadRequestError, match="--chat_template chatml_tools"):
        saying("", template="{{ messages[0].content }}").chat(HI, tools=LOOSE)
    server = saying(said := hermes_call("say", n=1), template=CHATML_TOOLS.read_text())
    message = server.chat(HI, tools=LOOSE).choices[0].message
    server.chat([*HI, message, {"role": "tool", "tool_call_id": "a", "content": "ok"}], tools=LOOSE)
    assert server.prompts[1].startswith(f"{server.prompts[0]}{said}<|im_end|>")


def test_llm_chat(server_of):
    llm = server_of("hermes").llm
    params = SamplingParams(max_tokens=200, temperature=1, seed=0)
    (output,) = llm.chat(HI, params, tools=STRICT, tool_choice="required").outputs
    assert (output.text, output.message["tool_calls"][0]["function"]["name"]) == ("", "tide")
    longer = [*HI, output.message, {"role": "tool", "content": "<|stop|>"}]
    first, second = llm.chat([HI, longer], SamplingParams(max_tokens=3))
    assert first.prompt_token_ids == llm.tokenizer.apply_chat_template(
        HI, add_generation_prompt=True, return_dict=False
    )
    assert second.prompt_token_ids.count(llm.tokenizer.eos_token_id) == 3
    with pytest.raises(ValueError, match="nearest valid one is 'tools'"):
        llm.chat(HI, tool=STRICT)


@pytest.mark.parametrize(("choice", "is_greedy"), [("auto", True), ("trtllm", False)])
def test_sampling_defaults_from_the_checkpoint(tmp_path, choice, is_greedy):
    (FAMILIES["hermes"].save(tmp_path) / "generation_config.json").write_text('{"do_sample": true, "top_k": 1}')
    with thread_server(LLM(tmp_path), generation_config=choice) as server:

        def answers(**fields):
            return len({server.complete("a", max_tokens=20, seed=x, extra_body=fields).choices[0].text for x in (1, 2)})

        assert (answers() == 1, answers(top_k=0)) == (is_greedy, 2)
