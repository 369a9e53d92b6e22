"""Each agent library, at its defaults: a streamed answer, and a tool loop that returns its last text."""

import asyncio

import anthropic
import pydantic
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

QUESTION, RESULT = "When is high tide in Brest?", "06:42"
NO_TELEMETRY = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false", "OTEL_SDK_DISABLED": "true"}
SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
TIDE = {"name": "tide", "description": "Gives the time of high tide in a port."}
ASKED = ({"role": "user", "content": QUESTION},)


def tide(port: str) -> str:
    """Gives the time of high tide in a port."""
    return RESULT if port == "Brest" else "unknown port"


def valid(kind, value):
    """The SDKs build their objects without checking them."""
    pydantic.TypeAdapter(kind).validate_python(value.to_dict(warnings=False))
    return value


def openai_chat(server):
    chunks = [valid(ChatCompletionChunk, x) for x in server.chat(list(ASKED), stream=True)]
    messages, tools = list(ASKED), [{"type": "function", "function": TIDE | {"parameters": SCHEMA}}]
    with server.client.chat.completions.stream(model=server.model, messages=messages, tools=tools) as stream:
        for event in stream:
            assert event.type != "chunk" or valid(ChatCompletionChunk, event.chunk)
        messages.append(stream.get_final_completion().choices[0].message)
    for call in messages[-1].tool_calls:
        port = _Port.model_validate_json(call.function.arguments).port
        messages.append({"role": "tool", "tool_call_id": call.id, "content": tide(port)})
    last = valid(ChatCompletion, server.chat(messages, tools=tools)).choices[0].message.content
    return [chunk.choices[0].delta.content or "" for chunk in chunks], last


class _Port(pydantic.BaseModel):
    port: str


def openai_responses(server):
    create, tools = server.client.responses.create, [TIDE | {"type": "function", "parameters": SCHEMA}]
    events = [valid(ResponseStreamEvent, x) for x in create(model=server.model, input=QUESTION, stream=True)]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    with server.client.responses.stream(model=server.model, input=QUESTION, tools=tools) as stream:
        first = stream.get_final_response()
    calls = [item for item in first.output if item.type == "function_call"]
    outputs = [
        {
            "type": "function_call_output",
            "call_id": x.call_id,
            "output": tide(_Port.model_validate_json(x.arguments).port),
        }
        for x in calls
    ]
    last = valid(Response, create(model=server.model, input=outputs, tools=tools, previous_response_id=first.id))
    return [event.delta for event in events if event.type == "response.output_text.delta"], last.output_text


def anthropic_client(server):
    return anthropic.Anthropic(base_url=server.url, api_key=server.key, max_retries=0)


def anthropic_messages(server):
    client, messages = anthropic_client(server).messages, list(ASKED)
    fields = {"model": server.model, "max_tokens": 1024}
    events = [
        valid(anthropic.types.RawMessageStreamEvent, x) for x in client.create(messages=messages, stream=True, **fields)
    ]
    fields["tools"] = [TIDE | {"input_schema": SCHEMA}]
    with client.stream(messages=messages, **fields) as stream:
        first = stream.get_final_message()
    assert first.stop_reason == "tool_use"
    calls = [block for block in first.content if block.type == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": x.id, "content": tide(**x.input)} for x in calls]
    messages += [{"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    last = valid(anthropic.types.Message, client.create(messages=messages, **fields))
    deltas = [event.delta for event in events if event.type == "content_block_delta"]
    return [each.text for each in deltas if each.type == "text_delta"], last.content[-1].text


def _pydantic_ai(server, prefix):
    from pydantic_ai import Agent

    async def run(model):
        async with Agent(model).run_stream(QUESTION) as result:
            pieces = [text async for text in result.stream_text(delta=True, debounce_by=None)]
        return pieces, (await Agent(model, tools=[tide]).run(QUESTION)).output

    return asyncio.run(run(f"{prefix}:{server.model}"))


def pydantic_ai_responses(server):
    return _pydantic_ai(server, "openai-responses")


def pydantic_ai_chat(server):
    return _pydantic_ai(server, "openai-chat")


def openai_agents(server):
    import agents
    import openai

    async def run():
        model = agents.OpenAIResponsesModel(server.model, openai.AsyncOpenAI())
        streamed = agents.Runner.run_streamed(agents.Agent("sailor", model=model), QUESTION)
        events = [event.data async for event in streamed.stream_events() if event.type == "raw_response_event"]
        agent = agents.Agent("sailor", instructions="Be brief.", model=model, tools=[agents.function_tool(tide)])
        last = await agents.Runner.run(agent, QUESTION)
        return [event.delta for event in events if event.type == "response.output_text.delta"], last.final_output

    return asyncio.run(run())


def langchain(server):
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    model, function, messages = ChatOpenAI(model=server.model), tool(tide), list(ASKED)
    pieces, model = [chunk.text for chunk in model.stream(QUESTION)], model.bind_tools([function])
    messages.append(model.invoke(messages))
    return pieces, model.invoke([*messages, *map(function.invoke, messages[-1].tool_calls)]).text


def run_client(client, server, monkeypatch):
    for name, value in (NO_TELEMETRY | {"OPENAI_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": server.key}).items():
        monkeypatch.setenv(name, value)
    return client(server)


SDKS = [openai_chat, openai_responses, anthropic_messages]
FRAMEWORKS = [pydantic_ai_chat, pydantic_ai_responses, openai_agents, langchain]


def assert_every_route_works(server):
    """For a front, on any model. Two stored conversations go on at once, so that several servers get one."""
    responses, greedy = server.client.responses, {"model": server.model, "max_output_tokens": 4, "temperature": 0}
    for question in ("One?", "Two?"):
        first = responses.create(input=question, **greedy)
        assert responses.retrieve(first.id) == first
        history = [{"role": "user", "content": question}, {"role": "assistant", "content": first.output_text}, *ASKED]
        expected = responses.create(input=history, **greedy)
        *_, last = responses.create(input=QUESTION, previous_response_id=first.id, stream=True, **greedy)
        assert (last.response.output_text, last.response.usage.input_tokens) == (
            expected.output_text,
            expected.usage.input_tokens,
        )
        responses.delete(first.id)
        assert server.http.get(f"/v1/responses/{first.id}").status_code == 404
        assert (
            server.http.post("/v1/responses", json={"input": "a", "previous_response_id": first.id}).status_code == 404
        )
    client, fields = anthropic_client(server), {"model": server.model, "messages": list(ASKED)}
    with client.messages.stream(max_tokens=4, **fields) as stream:
        usage = stream.get_final_message().usage
    assert usage.input_tokens + usage.cache_read_input_tokens == client.messages.count_tokens(**fields).input_tokens
    assert server.client.models.retrieve(server.model).id == server.model
    assert server.http.post("/tokenize", json={"prompt": "ab"}).json()["count"] == 2
    assert "<title>trtllm-serve" in server.http.get("/").text
