"""Each limit on a request, from both sides, and who waits for whom."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorrt_llm import LLM
from tensorrt_llm.llmapi.chat import template as chat_template
from tensorrt_llm.llmapi.chat.patterns import any_of
from tensorrt_llm.serve.bodies import Limits, count_values
from tests.support.server import thread_server, wait_until

USER = {"role": "user", "content": "a"}
CUT = {"max_tokens": 1, "truncate_prompt_tokens": 8}
IGNORE_EOS = {"ignore_eos": True}


def post(server, fields):
    fields = CUT | ({} if "prompt" in fields else {"messages": [USER]}) | fields
    path = "/v1/completions" if "prompt" in fields else "/v1/chat/completions"
    content = json.dumps(fields, separators=(",", ":"))
    return server.http.post(path, content=content, headers={"Content-Type": "application/json"})


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def called(*arguments):
    calls = [{"id": "a", "function": {"name": "f", "arguments": each}} for each in arguments]
    return {"messages": [{"role": "assistant", "tool_calls": calls}]}


@pytest.mark.parametrize(
    ("limit", "fields_of"),
    [
        (2**20, lambda n: {"prompt": [5] * n}),
        (64, lambda n: {"chat_template_kwargs": {"a": nested(n - 2)}}),
        (64, lambda n: called(json.dumps({"a": nested(n - 1)}))),
        (400, lambda n: {"chat_template_kwargs": {"a": 10 ** (n - 1)}}),
        (8192, lambda n: {"messages": [USER] * n}),
        (1024, lambda n: {"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}] * n}]}),
        (1024, lambda n: called(*["{}"] * n)),
        (128, lambda n: {"tools": [{"function": {"name": f"f{index}"}} for index in range(n)]}),
        (16, lambda n: {"stop": ["a"] * n}),
        (256, lambda n: {"stop_token_ids": [5] * n}),
        (16_384, lambda n: {"messages": [{"role": "user", "content": "<|end|> " * n}]}),
        (65_536, lambda n: {"messages": [USER] * 128, "chat_template_kwargs": {"a": "a" * (n - len("{'a': ''}"))}}),
    ],
)
def test_a_limit_is_exact_and_its_error_states_it(tiny, limit, fields_of):
    within, beyond = post(tiny, fields_of(limit)), post(tiny, fields_of(limit + 1))
    assert (within.status_code, beyond.status_code) == (200, 400), within.text
    assert re.search(rf"(limit is|over) {limit:,}\b", beyond.json()["message"])


@pytest.mark.parametrize(
    "fields", [{"chat_template_kwargs": {"a": [1] * 2**18}}, called(*[json.dumps([1] * 2**17)] * 2)]
)
def test_only_token_ids_may_be_more_than_the_other_values(tiny, fields):
    assert "262,144 other values" in post(tiny, fields).json()["message"]


def test_what_real_clients_send_is_within_the_limits(tiny, prose):
    properties = {f"p{index}": {"type": "string", "title": "P", "description": prose[:80]} for index in range(40)}
    tools = [{"function": {"name": f"f{i}", "parameters": {"properties": properties}}} for i in range(128)]
    turn = [*called(json.dumps({"path": "a", "lines": [1, 2]}))["messages"], USER]
    text = (prose * (2**19 // len(prose) + 1))[: 2**19]
    for fields in ({"tools": tools, "messages": turn * 1000}, {"prompt": text}, {"prompt": [[263] * 2**17] * 4}):
        assert post(tiny, fields).status_code == 200


_TEXTS = st.text('\\"[]{},:é a', max_size=6)
_JSON = st.recursive(
    st.none() | st.integers() | _TEXTS,
    lambda inner: st.lists(inner, min_size=1, max_size=4) | st.dictionaries(_TEXTS, inner, min_size=1, max_size=4),
)


@given(_JSON)
@settings(max_examples=100, derandomize=True, deadline=None)
def test_values_are_counted_whatever_the_strings_hold(value):
    def count(value):
        inside = [*value, *value.values()] if isinstance(value, dict) else value if isinstance(value, list) else []
        return 1 + sum(map(count, inside))

    assert count_values(json.dumps(value, ensure_ascii=False).encode(), Limits(999, 999)) == count(value)


@given(st.sets(st.text("a|(", min_size=1, max_size=4), min_size=1), st.text("a|(b"))
@settings(max_examples=100, derandomize=True, deadline=None)
def test_the_longest_marker_is_found(markers, text):
    longest_first = "|".join(map(re.escape, sorted(markers, key=len, reverse=True)))
    assert any_of(markers).split(text) == re.split(f"({longest_first})", text)


@pytest.fixture(scope="module")
def strict(tiny_chat):
    """Its template takes time cubic in the messages, and leaves generators unfinished as it goes."""
    template = (
        "{% for a in messages %}{% for b in messages %}{% for c in messages %}"
        "{% set d = messages | selectattr('role') | first %}{% endfor %}{% endfor %}{% endfor %}a"
    )
    limits = {"max_reply_tokens": 1000, "max_total_body_bytes": 100_000}
    with thread_server(LLM(tiny_chat), chat_template=template, **limits) as server:
        yield server


def test_a_template_is_stopped(strict, monkeypatch):
    monkeypatch.setattr(chat_template, "_RENDER_SECONDS", 0.05)
    for count in range(2000, 2010):
        assert "takes over 0.05 s" in post(strict, {"messages": [USER] * count}).json()["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_that_could_be_too_large_is_refused(strict, stream):
    fields = {"n": 2, "echo": True, "logprobs": 3, "stream": stream}
    assert list(strict.complete("a" * 99, max_tokens=1, **fields))
    with pytest.raises(openai.BadRequestError, match=r"1,010 tokens .* limit is 1,000; .* --max_reply_tokens"):
        strict.complete("a" * 99, max_tokens=2, **fields)


def test_without_max_tokens_an_answer_ends_where_the_reply_is_full(strict):
    result = strict.chat("a", logprobs=True, top_logprobs=18, extra_body=IGNORE_EOS)
    assert (result.usage.completion_tokens, result.choices[0].finish_reason) == (50, "length")


def test_a_long_reply_comes_in_parts_and_says_what_a_short_one_says(tiny):
    fields = {"prompt": "é" * 150, "echo": True, "logprobs": 20, "max_tokens": 0}
    short, long = (tiny.http.post("/v1/completions", json=fields | {"n": n}) for n in (1, 8))
    assert ["content-length" in each.headers for each in (short, long)] == [True, False]
    (expected,), choices = short.json()["choices"], long.json()["choices"]
    assert [len(column) for column in expected["logprobs"].values()] == [300] * 4
    assert choices == [expected | {"index": index} for index in range(8)]


@pytest.fixture
def stuck(strict, monkeypatch):
    """Starts requests whose prompts are being prepared until the test ends."""
    prepare, entered, released = strict.llm.prepare_requests, [], threading.Event()

    def slowly(prompts, params, salts, *others):
        if salts[0] == "stuck":
            entered.append(prompts)
            assert released.wait(120)
        return prepare(prompts, params, salts, *others)

    monkeypatch.setattr(strict.llm, "prepare_requests", slowly)
    with ThreadPoolExecutor(40) as pool:
        answers = []

        def start(fields, count):
            answers.extend(pool.submit(post, strict, fields | {"cache_salt": "stuck"}) for _ in range(count))
            wait_until(lambda: entered)

        yield start
        released.set()
    assert {each.result().status_code for each in answers} == {200}


@pytest.mark.parametrize(
    "fields", [{"prompt": "a" * 5000}, {"prompt": "a", "response_format": {"type": "json_object"}}]
)
def test_an_ordinary_request_waits_neither_for_larger_ones_nor_for_grammars(strict, stuck, fields):
    stuck(fields, 8)
    assert strict.complete("a", max_tokens=1, timeout=60).choices


@pytest.mark.parametrize("fields", [{"prompt": "a " * 60_000}, {"chat_template_kwargs": {"a": [[]] * 4000}}])
def test_large_bodies_get_429_while_others_fill_the_memory_for_them(strict, stuck, fields):
    large = {"prompt": "a " * 40_000}
    assert post(strict, large).status_code == 200
    stuck(fields, 1)
    response = post(strict, large)
    assert (response.status_code, "--max_total_body_bytes" in response.json()["message"]) == (429, True)
    assert post(strict, {"prompt": "a"}).status_code == 200
