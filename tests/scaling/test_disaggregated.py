"""`trtllm-serve disaggregated`, through the openai client."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import openai
import pytest
import yaml
from click.testing import CliRunner

from benchmarks.serving import local_copy, worker_flags
from tensorrt_llm import LLM, KvCacheConfig
from tensorrt_llm.commands.serve import disaggregated
from tensorrt_llm.serve.hosting import bind
from tests.support.models import SMOL
from tests.support.server import front_server, process_server, thread_server, wait_until

ENDLESS = {"temperature": 0, "extra_body": {"ignore_eos": True}}
TEXT = "The quick brown fox jumps over the lazy dog. " * 4


def worker(folder):
    cache = KvCacheConfig(dtype="nvfp4", max_tokens=8192, enable_block_reuse=False)
    return thread_server(
        LLM(folder, kv_cache_config=cache, cache_transceiver_config={"backend": "DEFAULT"}), api_key="k"
    )


@pytest.fixture(scope="module")
def servers(tiny_chat, tmp_path_factory):
    with (
        worker(tiny_chat) as context,
        worker(tiny_chat) as generation,
        front_server(tmp_path_factory.mktemp("front"), [context], [generation], "--api_key=k", key="k") as front,
    ):
        yield front, context, generation


def contents(answer):
    chunks = [answer] if hasattr(answer, "choices") else list(answer)
    return [(each.model_dump()["choices"], each.usage) for each in chunks]


@pytest.mark.parametrize(
    ("route", "prompt", "fields"),
    [
        ("complete", TEXT, {"logprobs": 2}),
        ("complete", TEXT, {"n": 2, "echo": True}),
        ("complete", TEXT, {"best_of": 3}),
        ("chat", TEXT, {"logprobs": True, "stop": "e"}),
        ("chat", TEXT, {"response_format": {"type": "json_object"}}),
        ("chat", TEXT, {"stream": True, "stream_options": {"include_usage": True}, "max_tokens": 1}),
    ],
)
def test_answers_equal_one_servers(servers, route, prompt, fields):
    front, context, _ = servers
    fields, sent = {"max_tokens": 20, "seed": 1} | fields, context.metrics()["kv_transfer_sent_bytes_total"]
    assert contents(getattr(front, route)(prompt, **fields)) == contents(getattr(context, route)(prompt, **fields))
    wait_until(lambda: context.metrics()["kv_transfer_sent_bytes_total"] > sent, 10)


def test_several_prompts_streams_and_prompt_logprobs(servers):
    front, context, _ = servers
    prompts, fields = [TEXT, "b", TEXT], {"max_tokens": 12, "n": 2, "seed": 2}
    expected = [each.text for each in context.complete(prompts, **fields).choices]
    assert [each.text for each in front.complete(prompts, **fields).choices] == expected
    pieces = [chunk.choices[0] for chunk in front.complete(prompts, stream=True, **fields)]
    assert ["".join(each.text for each in pieces if each.index == index) for index in range(6)] == expected
    scored = {"echo": True, "logprobs": 1, "max_tokens": 0}
    assert contents(front.complete(TEXT, **scored)) == contents(context.complete(TEXT, **scored))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b'{"prompt": "a", "disaggregated_params": {"request_type": "context_only"}}', "leave it out"),
        (b'{"prompt": "a", "temprature": 1}', "nearest valid one is 'temperature'"),
        (b'{"prompt": "a", "temperature": NaN}', "finite"),
        (b"[1]", "should be an object"),
        (b"{", "JSON"),
        pytest.param(b"[" * 100_000, "body", id="deep"),
    ],
)
def test_bad_requests_get_the_servers_words(servers, body, message):
    answer = servers[0].http.post("/v1/completions", content=body, headers={"content-type": "application/json"})
    assert (answer.status_code, message in answer.text) == (400, True), answer.text


def test_the_key_is_needed(servers):
    assert servers[0].http.get("/v1/models", headers={"authorization": "Bearer wrong"}).status_code == 401
    assert servers[0].http.get("/health", headers={"authorization": ""}).status_code == 200


def test_a_client_that_leaves_frees_its_pages(servers):
    front, context, generation = servers
    with front.complete(TEXT, max_tokens=1800, stream=True, **ENDLESS) as stream:
        next(stream)
    wait_until(lambda: generation.metrics().get("requests_total:disconnected"), 20)
    wait_until(lambda: is_empty(context) and is_empty(generation), 20)


def is_empty(server):
    metrics = server.metrics()
    return metrics["kv_cache_used_blocks"] == metrics["kv_transfer_blocks"] == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"context_servers": {"urls": ["a:1"], "num_instances": 2}}, "num_instances is 2 but urls has 1"),
        ({"context_servers": {"urls": ["a"]}}, "must be host:port"),
        ({"context_servers": {"urls": ["a:1", "http://a:1/"]}}, "given twice"),
        ({"context_servers": {"urls": []}}, "at least 1"),
        ({"hostnmae": "a"}, "nearest valid one is 'hostname'"),
        ({"generation_servers": None}, "generation_servers"),
        ({}, "after 1 s, the context server http://127.0.0.1:"),
    ],
)
def test_bad_files(tmp_path, change, message):
    with bind("127.0.0.1", 0) as closed:
        down = {"urls": [f"127.0.0.1:{closed.getsockname()[1]}"]}
        file = tmp_path / "front.yaml"
        file.write_text(yaml.dump({"port": 0, "context_servers": down, "generation_servers": down} | change))
        result = CliRunner().invoke(disaggregated, ["-c", str(file), "-t", "1"])
    assert (result.exit_code, message in result.output) == (1, True), result.output


def process_worker(folder, name, model, *flags, **link):
    return process_server(folder / f"{name}.log", model, *worker_flags(folder / f"{name}.yaml", **link), *flags)


@pytest.mark.post_merge
@pytest.mark.parametrize("dtype", ["bfloat16", "fp8", "fp8_dynamic", "nvfp4"])
def test_a_real_model_between_two_hosts(hosts, tmp_path, prose, dtype):
    model = local_copy(SMOL)
    (near, far), flags = hosts, ["--kv_cache_dtype", dtype, "--kv_cache_bytes=200MB"]
    pages, fields = f"{far.address}:9001", {"max_tokens": 40, "logprobs": True, "temperature": 0}
    with ExitStack() as stack:
        with far.inside():
            context = stack.enter_context(
                process_worker(tmp_path, "c", model, *flags, "--host", far.address, listen=pages)
            )
        stack.enter_context(near.inside())
        generation = stack.enter_context(process_worker(tmp_path, "g", model, *flags, peers=[pages]))
        front = stack.enter_context(front_server(tmp_path, [context], [generation]))
        for question in ("Why is the sky blue?", f"Sum this up: {prose}"):
            whole = generation.chat(question, extra_body={"cache_salt": "whole" + question}, **fields)
            assert contents(front.chat(question, extra_body={"cache_salt": question}, **fields)) == contents(whole)
        assert far.bytes_sent() > generation.metrics()["kv_transfer_received_bytes_total"] > 5e6


@pytest.mark.post_merge
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_servers_are_lost_during_requests(tiny_chat, tmp_path, how):
    flags, long_prompt = ["--max_num_tokens=2", "--max_batch_size=2"], TEXT * 9
    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        starting = [process_worker(tmp_path, f"{n}", tiny_chat, *flags, kv_transfer_timeout_ms=8000) for n in range(5)]
        workers = list(threads.map(stack.enter_context, starting))
        readers, writers = workers[:2], workers[2:]
        front = stack.enter_context(front_server(tmp_path, readers, writers, "--silence_timeout=5"))
        expected = writers[0].complete(long_prompt, max_tokens=225, **ENDLESS).choices[0].text

        def lose_the_busy_one(servers):
            busy = wait_until(lambda: [each for each in servers if each.metrics()["num_requests_running"]])[0]
            busy.process.send_signal(how)
            servers.remove(busy)

        for servers in (readers, writers):  # The client has got nothing yet, so it notices nothing.
            answer = threads.submit(front.complete, long_prompt, max_tokens=225, **ENDLESS)
            lose_the_busy_one(servers)
            assert answer.result(120).choices[0].text == expected

        stream = front.complete("a", max_tokens=2000, stream=True, **ENDLESS)
        next(stream)
        lose_the_busy_one(writers)
        with pytest.raises(openai.APIError, match=r"the generation server .* has (broken off|been silent)"):
            list(stream)
        assert front.complete(long_prompt, max_tokens=225, **ENDLESS).choices[0].text == expected
        wait_until(lambda: all(map(is_empty, readers + writers)), 20)

        readers[0].process.send_signal(how)
        with pytest.raises(openai.InternalServerError, match="context server"):
            front.complete("a", max_tokens=1)
        wait_until(lambda: front.http.get("/health").status_code == 503, 20)
