"""`trtllm-serve`: its flags, routes, fields and metrics."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx2
import openai
import pytest
import transformers

import tensorrt_llm
from tensorrt_llm import LLM, SamplingParams
from tests.support.commands import forked_server, run_command
from tests.support.examples import blocks
from tests.support.server import wait_until

LOCAL = "--host", "127.0.0.1", "--port", 0
HI = [{"role": "user", "content": "Hi"}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Rome"]}}, "required": ["city"]}
CITY |= {"additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Rome"}}</tool_call>'
# Each is one token of the served tokenizer, so that logit_bias can make the model say it.
REPLIES = {
    "hermes": CALL,
    "qwen3_coder": "<tool_call><function=weather><parameter=city>Rome</parameter></function></tool_call>",
    "llama3": '{"name": "weather", "parameters": {"city": "Rome"}}',
    "reasoning": "<think>Hm</think>Yes",
    "two calls": CALL * 2,
}


def saying(reply):
    return {"logit_bias": {259 + list(REPLIES).index(reply): 100}, "max_tokens": 1}


def calls_in(message):
    return [(each.function.name, json.loads(each.function.arguments)) for each in message.tool_calls or ()]


@pytest.fixture(scope="module")
def model(tiny_chat, tmp_path_factory):
    """The words that start a server of the tiny model with those replies."""
    tokenizer, folder = transformers.AutoTokenizer.from_pretrained(tiny_chat), tmp_path_factory.mktemp("tokenizer")
    tokenizer.add_tokens(list(REPLIES.values()))
    tokenizer.save_pretrained(folder)
    return tiny_chat, "--tokenizer", folder, *LOCAL


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    """On the manual's options file, whose cache format a flag overrides."""
    folder = tmp_path_factory.mktemp("server")
    (folder / "options.yaml").write_text(*blocks(Path(__file__).with_name("examples") / "server.md", "yaml"))
    flags = "--extra_llm_api_options", folder / "options.yaml", "--kv_cache_dtype", "float32"
    flags += "--served_model_name", "org/tiny", "--kv_cache_bytes", "4MiB"
    with forked_server(folder / "log", *model, *flags, key="secret", TLLM_API_KEY="secret") as made:
        yield made


@pytest.fixture(scope="module")
def twin(model):
    with LLM(model[0], tokenizer=str(model[2])) as llm:
        yield llm


def status(server, **body):
    return server.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1} | body).status_code


def test_the_routes_that_describe_the_server(server):
    assert [each.id for each in server.client.models.list()] == ["org/tiny"]
    assert server.http.get("/version").json() == {"version": tensorrt_llm.__version__}
    assert "post" in server.http.get("/openapi.json").json()["paths"]["/v1/chat/completions"]
    server.http.get("/metrics")
    assert server.http.get("/health_generate").status_code == 200
    assert len(server.http.get("/metrics").json()) == 1  # It has run one step.
    assert [status(server, model=name) for name in ("org/tiny", "tiny", None, "other")] == [200, 200, 200, 404]


def test_help_lists_the_flags():
    assert "--kv_cache_dtype" in run_command("trtllm-serve", "--help")


def test_every_route_but_health_needs_the_key(server):
    with httpx2.Client(base_url=server.url, trust_env=False) as stranger:
        assert [stranger.get(path).status_code for path in ("/health", "/version", "/metrics")] == [200, 401, 401]


def test_the_options_file_sets_what_no_flag_does(server):
    server.http.get("/metrics")
    server.complete("z" * 600, max_tokens=1)
    assert [each["inflightBatchingStats"]["numCtxTokens"] for each in server.http.get("/metrics").json()] == [512, 88]
    metrics, page = server.metrics(), 32 * 1024
    assert (metrics["kv_cache_max_blocks"], metrics["kv_cache_host_max_blocks"]) == (2**22 // page, 2 * 10**9 // page)


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0.3},
        {"top_p": 0.3},
        {"top_k": 2},
        {"min_p": 0.5},
        {"seed": 2},
        {"n": 2},
        {"best_of": 4},
        {"max_tokens": 5},
        {"truncate_prompt_tokens": 2},
        {"stop": list("aeiou")},
        {"stop": list("aeiou"), "include_stop_str_in_output": True},
        {"stop_token_ids": list(range(64, 90))},
        {"stop_token_ids": list(range(64, 90)), "min_tokens": 30},
        {"top_k": 2, "presence_penalty": 2},
        {"top_k": 2, "frequency_penalty": 2},
        {"top_k": 2, "repetition_penalty": 2},
    ],
    ids=str,
)
def test_sampling_fields_act_as_in_python(server, twin, fields):
    """The last field is the one that must change the answer."""

    def texts(**own):
        return [each.text for each in server.complete("Water", extra_body=usual | own).choices]

    usual = {"max_tokens": 40, "seed": 1, "temperature": 1, "ignore_eos": True}
    expected = twin.generate("Water", SamplingParams(**usual | fields)).outputs
    assert texts(**fields) == [each.text for each in expected] != texts(**dict(list(fields.items())[:-1]))


def test_prompts_of_every_form_and_their_usage(server):
    def texts(prompt):
        return [each.text for each in server.complete(prompt, temperature=0, max_tokens=3, user="me").choices]

    assert texts("ab") + texts([66]) == texts(["ab", "c"]) == texts([[64, 65], [66]])
    usages = [server.complete("q" * 70, max_tokens=1, extra_body={"cache_salt": salt}).usage for salt in "aab"]
    assert [each.prompt_tokens_details.cached_tokens for each in usages] == [0, 64, 0]
    assert (usages[0].prompt_tokens, usages[0].completion_tokens, usages[0].total_tokens) == (70, 1, 71)


def test_special_tokens(server):
    def text(**fields):
        return server.complete("a", max_tokens=2, logit_bias={257: 100}, extra_body=fields).choices[0].text

    assert (text(ignore_eos=True), text(ignore_eos=True, skip_special_tokens=False)) == ("", "<|end|>" * 2)
    assert server.complete("<|end|>", max_tokens=1, extra_body={"add_special_tokens": False}).usage.prompt_tokens == 1
    spelled, empty = (server.chat(each, max_tokens=1).usage.prompt_tokens for each in ("<|end|>", ""))
    assert spelled == empty + 7


def test_streams(server):
    fields = {"max_tokens": 8, "seed": 0, "extra_body": {"ignore_eos": True}}
    options = {"include_usage": True, "continuous_usage_stats": True}
    *pieces, last = server.complete("Hi", stream=True, stream_options=options, **fields)
    whole = server.complete("Hi", **fields)
    assert ("".join(each.choices[0].text for each in pieces), last.usage) == (whole.choices[0].text, whole.usage)
    assert {each.usage.prompt_tokens for each in pieces} == {2}
    streamed = "".join(each.choices[0].delta.content or "" for each in server.chat(HI, stream=True, **fields))
    assert streamed == server.chat(HI, **fields).choices[0].message.content


def test_logprobs_and_echo(server, llm):
    (choice,) = server.complete("abc", echo=True, max_tokens=0, logprobs=1).choices
    first, second, _ = llm.generate("abc", SamplingParams(prompt_logprobs=0)).outputs[0].prompt_logprobs
    assert (choice.text, choice.logprobs.tokens) == ("abc", ["a", "b", "c"])
    assert choice.logprobs.token_logprobs == pytest.approx([None, first[65].logprob, second[66].logprob], abs=1e-4)
    (choice,) = server.chat(HI, max_completion_tokens=2, logprobs=True, top_logprobs=3, logit_bias={64: 100}).choices
    assert [(each.token, len(each.top_logprobs)) for each in choice.logprobs.content] == [("a", 3)] * 2


def test_what_shapes_a_chats_prompt(server):
    def length(messages=HI, **fields):
        return server.chat(messages, max_tokens=1, extra_body=fields).usage.prompt_tokens

    begun = [*HI, {"role": "assistant", "content": "Well"}]
    assert (length(), length(add_generation_prompt=False), length(prompt_token_ids=[5, 6])) == (20, 9, 2)
    assert length(chat_template_kwargs={"greeting": "Hey"}) == 23
    fields = {"continue_final_message": True, "add_generation_prompt": False}
    assert length(begun, **fields) == 24
    reply = server.chat(begun, max_tokens=1, logit_bias={64: 100}, extra_body=fields | {"echo": True})
    assert reply.choices[0].message.content == "Wella"


def test_response_formats(server):
    schema = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    assert json.loads(server.chat(HI, response_format=schema).choices[0].message.content) == {"city": "Rome"}
    braces = {90: 50, 92: 100}  # Without the format, the answer would be "}}}".
    reply = server.complete("Hi", logit_bias=braces, extra_body={"response_format": {"type": "json_object"}})
    assert json.loads(reply.choices[0].text) == {}


def test_tool_calls_by_the_templates_convention(server):
    def calls(**fields):
        return calls_in(server.chat(HI, tools=TOOLS, **fields).choices[0].message)

    call = "weather", {"city": "Rome"}
    assert calls(**saying("two calls")) == [call, call]
    assert calls(parallel_tool_calls=False, **saying("two calls")) == [call]
    assert calls(tool_choice="none", **saying("hermes")) == []
    named = {"type": "function", "function": {"name": "weather"}}
    assert calls(tool_choice="required", seed=0) == calls(tool_choice=named, seed=0) == [call]


@pytest.mark.post_merge
@pytest.mark.parametrize("parser", ["hermes", "qwen3", "qwen3_coder", "llama3"])
def test_parsers_that_flags_choose(model, tmp_path, parser):
    (tmp_path / "chat.jinja").write_text("{{ messages[0].content }}{{ tools | length if tools }}")
    flags = "--tool_parser", parser, "--reasoning_parser", "qwen3", "--chat_template", tmp_path / "chat.jinja"
    with forked_server(tmp_path / "log", *model, *flags) as server:
        reply = server.chat(HI, tools=TOOLS, **saying("hermes" if parser == "qwen3" else parser))
        assert (calls_in(reply.choices[0].message), reply.usage.prompt_tokens) == ([("weather", {"city": "Rome"})], 3)
        message = server.chat(HI, **saying("reasoning")).choices[0].message
        assert (message.reasoning_content, message.content) == ("Hm", "Yes")


def test_requests_up_to_the_limits_are_served(server):
    for field, most, more in (
        ("n", 128, 129),
        ("logprobs", 20, 21),
        ("stop", ["a" * 256] * 16, ["a"] * 17),
        ("stop_token_ids", [1] * 256, [1] * 257),
    ):
        assert (status(server, **{field: most}), status(server, **{field: more})) == (200, 400)
    assert server.chat(HI, max_tokens=1, extra_body={"unknown": None}).choices
    error = server.http.post("/v1/completions", json={"prompt": "a", "unknown": 1}).json()
    assert (error["object"], error["code"], error["type"]) == ("error", 400, "BadRequestError")
    assert "unknown" in f"{error['message']} {error['param']}"


def test_prometheus_metrics_count_a_request(server):
    server.complete("m" * 70, max_tokens=1)
    wait_until(lambda: not server.metrics()["kv_cache_used_blocks"])
    before = server.metrics()
    assert (status(server, prompt="m" * 70, max_tokens=3, ignore_eos=True), status(server, prompt="m" * 3000)) == (
        200,
        400,
    )
    wait_until(lambda: server.metrics()["requests_total:finished"] > before["requests_total:finished"])
    after = server.metrics()
    growth = {"requests_total:refused": 1, "prompt_tokens_total": 70, "generation_tokens_total": 3}
    growth |= {f"{name}_seconds_count": 1 for name in ("time_to_first_token", "time_per_output_token")}
    growth |= {"e2e_request_latency_seconds_count": 1, "kv_cache_reused_blocks_total": 2, "preemptions_total": 0}
    assert {name: after[name] - before.get(name, 0) for name in growth} == growth
    reused, missed = after["kv_cache_reused_blocks_total"], after["kv_cache_missed_blocks_total"]
    assert after["kv_cache_hit_rate"] == pytest.approx(reused / (reused + missed))
    assert after["kv_cache_reusable_blocks"] >= 2
    assert after["kv_cache_host_used_blocks"] <= after["kv_cache_host_max_blocks"]


def test_limits_that_flags_set(model, tmp_path):
    flags = "--api_key k --max_body_bytes 1000 --max_n 2 --max_queue_size 2 --max_batch_size 1"
    with forked_server(tmp_path / "log", *model, *flags.split(), key="k") as server, ThreadPoolExecutor(8) as pool:
        assert server.http.get("/version", headers={"Authorization": "Bearer other"}).status_code == 401
        assert [status(server, prompt=each) for each in (["a"] * 2, ["a"] * 3, "a" * 1000)] == [200, 400, 413]
        body = {"prompt": "a", "max_tokens": 300, "ignore_eos": True}
        replies = list(pool.map(lambda _: server.http.post("/v1/completions", json=body), range(8)))
        assert {(each.status_code, "Retry-After" in each.headers) for each in replies} == {(200, False), (429, True)}


@pytest.mark.post_merge
def test_a_signal_leaves_requests_the_drain_time(model, tmp_path):
    def start(prompts):
        return server.complete(["a"] * prompts, max_tokens=2000, stream=True, extra_body={"ignore_eos": True})

    with forked_server(tmp_path / "log", *model, "--max_batch_size", 1) as server:
        with start(128):
            metrics = wait_until(lambda: (now := server.metrics())["kv_cache_utilization"] and now)
            assert metrics["num_requests_running"] == 1 < metrics["num_requests_waiting"]
        wait_until(lambda: server.metrics().get("requests_total:disconnected") == 1)
        stream = start(1)
        server.process.terminate()
        assert list(stream)[-1].choices[0].finish_reason == "length"
    with forked_server(tmp_path / "log", *model, "--max_batch_size", 1, "--drain_seconds", 1) as server:
        stream, finished = start(128), 0
        server.process.terminate()
        with suppress(openai.APIError, httpx2.HTTPError):
            for piece in stream:
                finished += bool(piece.choices[0].finish_reason)
        server.process.join(45)
        assert finished < 128
        assert server.process.exitcode == 0
