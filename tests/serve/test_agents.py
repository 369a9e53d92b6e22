"""Agent libraries at their defaults, and the routes that they use: Responses, Messages and tokenizing."""

import anthropic
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from transformers import AutoTokenizer

from tensorrt_llm import LLM
from tests.support import agents, models
from tests.support.agents import QUESTION, RESULT, SCHEMA, TIDE, anthropic_client, run_client, valid
from tests.support.chat_families import FAMILIES
from tests.support.scripts import follow_script, hermes_call
from tests.support.server import held, process_server, thread_server

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return FAMILIES["hermes"].save(tmp_path_factory.mktemp("hermes"))


@pytest.fixture(scope="module")
def server(folder):
    settings = {"api_key": "secret", "served_model_name": "org/tiny", "max_stored_bytes": 20_000}
    with thread_server(LLM(folder), **settings) as server:
        yield server


@pytest.fixture
def prompts(server, monkeypatch):
    def script(prompt):
        calls = '"tide"' in prompt and RESULT not in prompt
        return "<think>Hm.</think>" + (hermes_call("tide", port="Brest") if calls else f"At {RESULT}.")

    return follow_script(monkeypatch, server.llm.tokenizer, script)


@pytest.mark.parametrize("client", agents.SDKS + agents.FRAMEWORKS)
def test_a_streamed_answer_and_a_tool_loop(server, prompts, monkeypatch, client):
    pieces, last = run_client(client, server, monkeypatch)
    assert ("".join(pieces), last, len(pieces) > 3) == (f"At {RESULT}.", f"At {RESULT}.", True)
    assert f"{hermes_call('tide', port='Brest')}<|stop|><|start|>tool:{RESULT}<|stop|>" in prompts[-1]


@pytest.mark.post_merge
def test_a_real_model_completes_each_clients_tool_loop(tmp_path, monkeypatch):
    (tmp_path / "options.yaml").write_text("max_seq_len: 2048")
    template = AutoTokenizer.from_pretrained(models.SMOL_3B).chat_template
    (tmp_path / "brief.jinja").write_text("{%- set enable_thinking = false -%}" + template)  # Reasoning takes minutes.
    flags = f"--config={tmp_path}/options.yaml", f"--chat_template={tmp_path}/brief.jinja", "--generation-config=auto"
    with process_server(tmp_path / "log", models.SMOL_3B, "--kv_cache_dtype=nvfp4", *flags) as server:
        for client in agents.SDKS:
            assert RESULT in run_client(client, server, monkeypatch)[1]


def test_stored_responses(server, prompts):
    responses = server.client.responses
    first = responses.create(model="tiny", input="One", instructions="Old.", metadata={"a": "b"})
    assert responses.retrieve(first.id) == first
    assert (first.metadata, first.usage.output_tokens_details.reasoning_tokens) == ({"a": "b"}, 18)
    second = responses.create(model="tiny", input="Two", instructions="New.", previous_response_id=first.id)
    responses.create(
        model="tiny",
        input=[{"role": "user", "content": "One"}, *first.output, {"role": "user", "content": "Two"}],
        instructions="New.",
    )
    assert (prompts[1], "Old." in prompts[1], "Hm." in prompts[1]) == (prompts[2], False, True)
    responses.delete(first.id)
    third = responses.create(model="tiny", input="Three", previous_response_id=second.id, store=False)
    assert "One" in prompts[-1]
    for _ in range(10):
        last = responses.create(model="tiny", input="a" * 2000, max_output_tokens=1)
    for gone in (first, second, third):
        with pytest.raises(openai.NotFoundError, match="send the whole conversation"):
            responses.create(model="tiny", input="Hi", previous_response_id=gone.id)
    last = valid(Response, responses.retrieve(last.id))
    assert (last.status, last.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_structured_output(server):
    class Port(pydantic.BaseModel):
        is_open: bool

    assert isinstance(server.client.responses.parse(model="tiny", input="Hi", text_format=Port).output_parsed, Port)
    message = anthropic_client(server).messages.parse(model="tiny", max_tokens=99, messages=HI, output_format=Port)
    assert isinstance(message.parsed_output, Port)


def test_every_event_of_a_call_validates_also_if_it_is_cut_off(server, prompts):
    for most, last in ((200, "response.completed"), (70, "response.incomplete")):
        tools = [TIDE | {"type": "function", "parameters": SCHEMA}]
        stream = server.client.responses.create(
            model="tiny", input="Hi", tools=tools, max_output_tokens=most, stream=True
        )
        events = [valid(ResponseStreamEvent, each) for each in stream]
        kinds = [item.type for item in events[-1].response.output]
        assert (events[-1].type, kinds) == (last, ["reasoning", "function_call" if most > 70 else "message"])
        tools = [TIDE | {"input_schema": SCHEMA}]
        stream = anthropic_client(server).messages.create(
            model="tiny", messages=HI, tools=tools, max_tokens=most, stream=True
        )
        events = [valid(anthropic.types.RawMessageStreamEvent, each) for each in stream]
        assert events[-2].delta.stop_reason == ("tool_use" if most > 70 else "max_tokens")


def test_messages_fields(server, prompts):
    client, cached = anthropic_client(server), {"cache_control": {"type": "ephemeral"}}
    fields = {"model": "tiny", "messages": HI, "system": [{"type": "text", "text": "Be brief. " * 9, **cached}]}
    counted = client.messages.count_tokens(**fields).input_tokens
    for _ in range(2):
        message = client.messages.create(max_tokens=99, stop_sequences=["6:"], metadata={"user_id": "a"}, **fields)
    assert (message.stop_reason, message.stop_sequence, message.content[1].text) == ("stop_sequence", "6:", "At 0")
    usage = message.usage
    assert (usage.input_tokens + usage.cache_read_input_tokens, usage.cache_read_input_tokens > 0) == (counted, True)
    thinking = {"type": "enabled", "budget_tokens": 8}
    assert client.messages.create(max_tokens=20, thinking=thinking, **fields).content[0].thinking == "H"
    client.messages.create(model="tiny", max_tokens=1, messages=[*HI, {"role": "assistant", "content": "Well"}])
    assert prompts[-1].endswith("assistantWell")


@pytest.mark.parametrize(
    ("path", "fields", "words"),
    [
        ("responses", {"input": "a", "tools": [{"type": "web_search"}]}, "tools[0].type is 'web_search'"),
        ("responses", {"input": [{"type": "item_reference", "id": "a"}]}, "only these are supported: message"),
        ("responses", {"input": "a", "truncation": "auto"}, "truncation"),
        ("responses", {"input": "a", "include": ["message.output_text.logprobs"]}, "no logprobs"),
        ("responses", {"input": "a", "temperature": -1}, "temperature"),
        ("messages", {"messages": HI}, "max_tokens: Field required"),
        ("messages", {"messages": HI, "max_tokens": 1, "mcp_servers": []}, "'mcp_servers' is unknown"),
        ("messages", {"messages": [{"role": "user", "content": [{"type": "audio"}]}], "max_tokens": 1}, "'audio'"),
    ],
)
def test_what_would_change_the_answer_is_refused(server, path, fields, words):
    response = server.http.post(f"/v1/{path}", json=fields)
    assert (response.status_code, words in response.json()["error"]["message"]) == (400, True), response.text


def test_errors_take_each_protocols_shape(server, monkeypatch):
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        anthropic_client(server).with_options(api_key="wrong").messages.create(model="tiny", max_tokens=1, messages=HI)
    anthropic.types.ErrorResponse.model_validate(refusal.value.body)

    def fail_later(*_):
        raise RuntimeError("broken")

    def after_a_step(start):
        with held(server.llm, monkeypatch) as steps:
            steps.release()
            stream = start()
            monkeypatch.setattr(server.llm.engine.runner, "run", fail_later)
        try:
            return list(stream)
        finally:
            monkeypatch.undo()

    with pytest.raises(anthropic.APIStatusError, match=r"broken.*api_error"):
        after_a_step(
            lambda: anthropic_client(server).messages.create(model="tiny", max_tokens=9, messages=HI, stream=True)
        )
    with pytest.raises(openai.APIError, match="broken"):
        after_a_step(lambda: server.client.responses.create(model="tiny", input="Hi", stream=True))


def test_models_and_tokens(server):
    assert server.client.models.retrieve("org/tiny") == server.client.models.list().data[0]
    assert valid(anthropic.types.ModelInfo, anthropic_client(server).models.retrieve("tiny")).id == "org/tiny"
    with pytest.raises(openai.NotFoundError):
        server.client.models.retrieve("other")
    tokens = server.llm.tokenizer.encode(QUESTION)
    for path in ("/tokenize", "/_internal/tokenize"):
        assert (
            server.http.post(path, json={"prompt": QUESTION}).json().items()
            >= {"count": len(tokens), "tokens": tokens}.items()
        )
    assert server.http.post("/detokenize", json={"tokens": tokens}).json() == {"prompt": QUESTION}
    assert (
        server.http.post("/tokenize", json={"messages": HI}).json()["count"]
        == server.chat(HI, max_tokens=1).usage.prompt_tokens
    )
    assert server.http.post("/tokenize", json={}).status_code == 400
    assert server.http.post("/detokenize", json={"tokens": [999]}).status_code == 400


def test_cors_is_off_unless_an_origin_is_allowed(server, folder):
    def allowed(by, origin):
        asking = {"Origin": origin, "Access-Control-Request-Method": "POST", "Authorization": ""}
        return by.http.options("/v1/messages", headers=asking).headers.get("access-control-allow-origin")

    assert allowed(server, "https://a.example") is None
    with thread_server(LLM(folder), api_key="secret", allowed_origins=("https://a.example",)) as other:
        assert [allowed(other, f"https://{host}.example") for host in "ab"] == ["https://a.example", None]
