"""The shape and the words of errors, as the openai client and a plain one see them."""

import openai
import pytest
from openai.types import ErrorObject

from tensorrt_llm import LLM, KvCacheConfig
from tensorrt_llm.serve.completions import CompletionReply
from tests.support.server import thread_server

USER = {"role": "user", "content": "a"}


def test_the_openai_client_shows_the_cause_and_the_field(tiny):
    with pytest.raises(openai.BadRequestError, match=r"temperature is -1: .* greater than or equal to 0") as raised:
        tiny.complete("a", temperature=-1)
    assert (raised.value.type, raised.value.code, raised.value.param) == ("BadRequestError", "400", "temperature")


@pytest.mark.parametrize(
    ("fields", "param", "message"),
    [
        ({"prompt": []}, "prompt", "prompt: the prompt is empty; give at least one token"),
        ({"prompt": [[1], [2, "b"]]}, "prompt[1][1]", "prompt[1][1] is 'b': Input should be a valid integer"),
        ({"prompt": "a", "stop": [1, 2]}, "stop[0]", "stop[0] is 1: Input should be a valid string"),
        ({"messages": [USER, 5]}, "messages[1]", "messages[1] is 5: Input should be an object"),
        (
            {"messages": [{"role": "user", "content": [{"type": "text"}]}]},
            "messages[0].content[0].text",
            "messages[0].content[0].text: Field required",
        ),
        (
            {"prompt": "a", "suffix": "b", "tpo_p": 1},
            "suffix",
            "the body: the field 'suffix' is unknown or not supported; leave it out; "
            "the field 'tpo_p' is unknown or not supported; the nearest valid one is 'top_p'",
        ),
    ],
)
def test_an_error_names_its_field_and_nothing_of_our_code(tiny, fields, param, message):
    body = tiny.http.post("/v1/completions" if "prompt" in fields else "/v1/chat/completions", json=fields).json()
    assert (body["message"], body["param"]) == (message, param)


def test_a_hint_names_only_a_similar_option():
    with pytest.raises(ValueError, match=r"(?s)'colour' is unknown or not supported; leave it out .* one is 'dtype'"):
        KvCacheConfig(colour=1, dtpye="fp8")


def check_shape(body, status):
    error = ErrorObject.model_validate(body["error"], strict=True)
    assert (body["object"], body["code"], error.code) == ("error", status, str(status))
    assert (body["message"], body["type"], body["param"]) == (error.message, error.type, error.param)


@pytest.mark.parametrize(
    ("status", "path", "content"),
    [
        (400, "/v1/completions", b"{"),
        (400, "/v1/completions", b'{"prompt": "\xff"}'),
        (400, "/v1/completions", b'{"prompt": ""}'),
        (404, "/v1/completions", b'{"prompt": "a", "model": "other"}'),
        (404, "/v1/embeddings", b"{}"),
        (405, "/health", b"{}"),
        pytest.param(413, "/v1/completions", b" " * 2**23, id="413"),
    ],
)
def test_every_error_has_openais_object_beside_upstreams_keys(tiny, status, path, content):
    response = tiny.http.post(path, content=content, headers={"Content-Type": "application/json"})
    assert response.status_code == status
    check_shape(response.json(), status)


def test_a_fault_of_the_servers_own_is_such_an_error_too(tiny, monkeypatch):
    piece = CompletionReply.piece
    monkeypatch.setattr(CompletionReply, "piece", lambda self, new: piece(self, new) if new.is_first else 1 / 0)
    with pytest.raises(openai.APIError, match="ZeroDivisionError") as raised:
        list(tiny.complete("a", max_tokens=3, stream=True, extra_body={"ignore_eos": True}))
    assert raised.value.code == "500"
    monkeypatch.setattr(CompletionReply, "piece", lambda *_: 1 / 0)
    response = tiny.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1}, headers={"Connection": "close"})
    check_shape(response.json(), 500)


def test_every_outcome_is_counted_from_zero(tiny_chat):
    def counts():
        metrics = server.metrics()
        return [metrics.get(f"requests_total:{each}") for each in ("finished", "refused", "failed", "disconnected")]

    with thread_server(LLM(tiny_chat)) as server:
        assert counts() == [0, 0, 0, 0]
        for fields in ({"prompt": 1}, {"prompt": "a", "n": 999}, {"prompt": ""}, {"prompt": "a", "max_tokens": 1}):
            server.http.post("/v1/completions", json=fields)
        assert counts() == [1, 3, 0, 0]
