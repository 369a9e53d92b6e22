"""The official clients against a real server process with a real model."""

import asyncio
import json

import openai
import pydantic
import pytest

from tests.support.models import SMOL, their_logits, transformers_model
from tests.support.server import process_server

FRANCE = "The capital of France is"
GREEDY = {"temperature": 0, "max_tokens": 12}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    (folder / "options.yaml").write_bytes(b"\xef\xbb\xbfkv_cache_config:\r\n  dtype: fp8\r\n\r\nmax_batch_size: 16\r\n")
    flags = "serve", SMOL, "--kv_cache_dtype", "NVFP4", "--extra_llm_api_options", folder / "options.yaml"
    with process_server(folder / "log", *flags, key="secret") as server:
        assert "KV cache: nvfp4, recipe calibrated" in (folder / "log").read_text()
        assert server.url.startswith("http://127.0.0.1:")
        yield server


def test_completions_and_chat(server):
    result = server.complete(FRANCE, **GREEDY)
    assert result.choices[0].text.startswith(" Paris")
    assert (result.model, result.usage.prompt_tokens, result.usage.total_tokens) == (SMOL, 5, 17)
    (choice,) = server.chat("What is the capital of France?", temperature=0, max_completion_tokens=30).choices
    assert (choice.message.role, choice.finish_reason) == ("assistant", "stop")
    assert choice.message.content == "The capital of France is Paris."


def test_the_async_client_streams_several_at_once(server):
    async def ask(client, country):
        messages = [{"role": "user", "content": f"What is the capital of {country}?"}]
        async with client.chat.completions.stream(model=SMOL, messages=messages, **GREEDY) as stream:
            return "".join([event.delta async for event in stream if event.type == "content.delta"])

    async def both():
        async with openai.AsyncOpenAI(**server.options) as client:
            whole = await client.completions.create(model=SMOL, prompt=FRANCE, **GREEDY)
            return whole.choices[0].text, *await asyncio.gather(ask(client, "Italy"), ask(client, "Japan"))

    assert all(city in text for city, text in zip(("Paris", "Rome", "Tokyo"), asyncio.run(both()), strict=True))


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        (None, '"👩‍👩‍👧 🎉 你好，世界 one two three"'),
        (["，世", "never"], '"👩‍👩‍👧 🎉 你好'),
        ("👧 🎉", '"👩‍👩‍'),
        (["o thr", "one twice"], '"👩‍👩‍👧 🎉 你好，世界 one tw'),
    ],
)
def test_streamed_text_equals_unstreamed_text(server, stop, expected):
    dictated = {"type": "json_schema", "json_schema": {"schema": {"const": "👩‍👩‍👧 🎉 你好，世界 one two three"}}}
    fields = {"temperature": 0, "stop": stop, "extra_body": {"response_format": dictated}}
    pieces = [chunk.choices[0] for chunk in server.complete("Say:", stream=True, **fields)]
    assert "".join(piece.text for piece in pieces) == server.complete("Say:", **fields).choices[0].text == expected
    assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["stop"]


def test_a_later_turn_reports_its_cached_tokens(server, prose):
    messages = [{"role": "user", "content": prose[:600]}]
    first = server.chat(messages, **GREEDY)
    messages += [first.choices[0].message, {"role": "user", "content": "Go on."}]
    *_, last = server.chat(messages, stream=True, stream_options={"include_usage": True}, **GREEDY)
    assert (first.usage.prompt_tokens_details.cached_tokens, last.choices) == (0, [])
    assert last.usage.prompt_tokens - 64 < last.usage.prompt_tokens_details.cached_tokens


def test_an_answer_in_a_json_schema(server):
    class Country(pydantic.BaseModel):
        capital: str = pydantic.Field(max_length=12)
        in_europe: bool

    messages = [{"role": "user", "content": "Describe France in JSON."}]
    result = server.client.chat.completions.parse(model=SMOL, messages=messages, response_format=Country, temperature=0)
    assert result.choices[0].message.parsed.capital == "Paris"
    result = server.chat(
        "Give the age 30 in JSON.", response_format={"type": "json_object"}, temperature=0, max_tokens=99
    )
    assert isinstance(json.loads(result.choices[0].message.content), dict)


def test_lm_eval_scores_and_generates(server, monkeypatch):
    from lm_eval.api.instance import Instance
    from lm_eval.api.registry import get_model

    monkeypatch.setenv("OPENAI_API_KEY", server.key)
    model = get_model("local-completions")(model=SMOL, base_url=f"{server.url}/v1/completions", batch_size=2)
    scores = model.loglikelihood([Instance("loglikelihood", {}, (FRANCE, city), 0) for city in (" Paris", " Rome")])
    expected = their_logits(transformers_model(SMOL), model.tok_encode(FRANCE))[-1].log_softmax(-1)
    assert [greedy for _, greedy in scores] == [True, False]
    assert [score for score, _ in scores] == pytest.approx(expected[model.tok_encode(" Paris Rome")].tolist(), abs=0.2)
    request = Instance("generate_until", {}, (FRANCE, {"until": ["."], "max_gen_toks": 9}), 0)
    assert model.generate_until([request]) == [" Paris"]


def test_the_key_guards_every_route_but_health(server):
    routes = server.http.get("/openapi.json").json()["paths"]
    assert len(routes) == 16
    for path, methods in routes.items():
        for header in (b"", b"Bearer wrong", b"Basic secret", "Bearer é".encode()):
            response = server.http.request(next(iter(methods)), path, headers={"Authorization": header})
            assert response.status_code == (200 if path == "/health" else 401)
