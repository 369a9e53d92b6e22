"""Whatever becomes of a request, the disaggregated front answers as one server does, and keeps no page for it."""

import json
import math
import random
import re
import shutil
import socket
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple

import httpx2
import openai
import pytest
from safetensors.torch import load_file, save_file

from tensorrt_llm import LLM, KvCacheConfig, SamplingParams
from tests.support.agents import assert_every_route_works
from tests.support.server import Server, free_port, front_server, save_tiny_chat, thread_server, wait_until

SOON = 30  # Seconds. Pages that are left to expire take 60.
JSON = {"content-type": "application/json"}
GREEDY = {"temperature": 0, "max_tokens": 8, "timeout": SOON, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Each byte is a token. It is longer than the pools, so those set the limit."""
    folder = tmp_path_factory.mktemp("model")
    save_tiny_chat(folder)
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 8192}))
    return folder


def worker(model, dtype="float32", settings=(), **link):
    cache = KvCacheConfig(dtype=dtype, max_tokens=4096, enable_block_reuse=False)
    llm = LLM(model, dtype="float32", kv_cache_config=cache, cache_transceiver_config={"backend": "DEFAULT"} | link)
    return thread_server(llm, **dict(settings))


class Deployment(NamedTuple):
    front: Server
    context: Server
    generation: Server


@contextmanager
def deployed(model, folder, **link):
    with (
        worker(model, **link) as context,
        worker(model, **link) as generation,
        front_server(folder, [context], [generation]) as front,
    ):
        yield Deployment(front, context, generation)


@pytest.fixture(scope="module")
def shared(model, tmp_path_factory):
    with deployed(model, tmp_path_factory.mktemp("front")) as deployment:
        yield deployment


@pytest.fixture(scope="module")
def single(model):
    with worker(model) as server:
        yield server


def text(seed, length):
    return "".join(random.Random(seed).choices("abcdefgh ", k=length))


def texts(answer):
    return [choice.text for choice in answer.choices]


def pages(*servers):
    return sum(
        figures["kv_cache_used_blocks"] + figures["kv_transfer_blocks"] for figures in map(Server.metrics, servers)
    )


@contextmanager
def stalled(server):
    """Its engine takes no step, as if others filled its pool. The server itself stays well."""
    reached, over = threading.Event(), threading.Event()

    def wait(*_):
        reached.set()
        over.wait(120)

    server.llm.generate_async([1], SamplingParams(max_tokens=1, logits_processor=wait))
    try:
        assert reached.wait(SOON)
        yield
    finally:
        over.set()


@contextmanager
def pages_waiting(front, context, generation):
    """Three clients' connections. The generation server has room for two prompts, so the third's pages wait for it."""
    url, before = httpx2.URL(front.url), generation.metrics()["kv_transfer_received_bytes_total"]
    page_bytes = generation.llm._engine.pool.geometry.page_bytes

    def one_waits():
        fetched, read = generation.metrics(), context.metrics()
        arrived = fetched["kv_transfer_received_bytes_total"] - before > page_bytes * fetched["kv_transfer_blocks"]
        one_is_left = fetched["kv_transfer_blocks"] == 2 * read["kv_transfer_blocks"] > 0
        return arrived and one_is_left and not read["num_requests_running"] + read["num_requests_waiting"]

    with stalled(generation), ExitStack() as stack:
        clients = [stack.enter_context(closing(HTTPConnection(url.host, url.port, SOON))) for _ in range(3)]
        for n, client in enumerate(clients):
            client.request("POST", "/v1/completions", json.dumps({"prompt": text(n, 1500), "max_tokens": 8}), JSON)
        wait_until(one_waits, SOON)
        yield clients


def test_responses_messages_and_tokenizing(shared):
    assert_every_route_works(shared.front)


def test_a_request_may_have_more_prompts_than_a_pool_holds(shared, single):
    prompts = [text(n, 1000) for n in range(5)]
    assert texts(shared.front.complete(prompts, **GREEDY)) == texts(single.complete(prompts, **GREEDY))


def test_requests_that_the_generation_server_refuses_keep_no_pages(shared, single):
    for n in range(4):
        body = {"prompt": text(n, 880), "max_tokens": 5000}
        ours, theirs = (each.http.post("/v1/completions", json=body) for each in (shared.front, single))
        assert (ours.status_code, ours.json()) == (400, theirs.json())
    wait_until(lambda: not pages(shared.context, shared.generation), SOON)
    assert texts(shared.front.complete(text(9, 880), **GREEDY)) == texts(single.complete(text(9, 880), **GREEDY))


def test_clients_that_leave_the_queue_leave_no_pages(shared):
    with pages_waiting(*shared) as clients:
        for client in reversed(clients):
            client.close()
        wait_until(lambda: not pages(shared.context), SOON)
    wait_until(lambda: not pages(shared.context, shared.generation), SOON)


def test_a_front_that_is_killed_leaves_no_pages(shared, tmp_path):
    _, context, generation = shared
    with front_server(tmp_path, [context], [generation]) as front, pages_waiting(front, context, generation):
        front.process.kill()
        wait_until(lambda: not pages(context), SOON)
    wait_until(lambda: not pages(context, generation), SOON)


def test_a_generation_server_that_is_down_leaves_no_pages(model, tmp_path):
    with worker(model) as context, ExitStack() as running:
        generation = running.enter_context(worker(model))
        with front_server(tmp_path, [context], [generation]) as front:
            running.close()
            for _ in range(2):  # Before the front has noticed, and after.
                answer = front.http.post("/v1/completions", json={"prompt": text(0, 880)})
                assert (answer.status_code, "generation server" in answer.text) == (503, True)
                wait_until(lambda: not pages(context), SOON)
                wait_until(lambda: front.http.get("/health").status_code == 503, SOON)


def test_pages_wait_for_as_long_as_their_request_is_queued(model, single, tmp_path):
    prompts = [text(n, 1500) for n in range(10)]
    with deployed(model, tmp_path, kv_transfer_timeout_ms=2000) as servers, ThreadPoolExecutor(10) as threads:
        front, context, generation = servers
        with stalled(generation):
            answers = [threads.submit(front.complete, prompt, **GREEDY | {"timeout": 120}) for prompt in prompts]
            wait_until(lambda: generation.metrics()["kv_transfer_received_bytes_total"], SOON)
            time.sleep(3)
        assert [texts(each.result())[0] for each in answers] == texts(single.complete(prompts, **GREEDY))
        wait_until(lambda: not pages(context, generation), SOON)
        assert context.metrics()["e2e_request_latency_seconds_count"] <= len(prompts)  # None was read again.


@contextmanager
def stoppable(port, stopped, stops=False):
    """A port before `port`, which passes nothing on once `stopped` is set. If it `stops`, a connection sets that."""

    def carry(source, target):
        with suppress(OSError):  # Either side may hang up.
            while (data := source.recv(2**16)) and not stopped.is_set():
                target.sendall(data)
            if not stopped.is_set():
                target.shutdown(socket.SHUT_WR)

    def accept():
        with suppress(OSError):  # The listener is shut.
            while True:
                near = sockets.enter_context(listener.accept()[0])
                far = sockets.enter_context(socket.create_connection(("127.0.0.1", port)))
                if stops:
                    stopped.set()
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=carry, args=ends, daemon=True).start()

    with ExitStack() as sockets, socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"
        listener.shutdown(socket.SHUT_RDWR)


def test_a_context_server_that_stops_before_its_transfer_is_replaced(model, single, tmp_path):
    stopped, port, other = threading.Event(), free_port(), f"127.0.0.1:{free_port()}"
    with (
        worker(model, listen=f"127.0.0.1:{port}") as first,
        stoppable(httpx2.URL(first.url).port, stopped) as routes,
        stoppable(port, stopped, stops=True) as offers,
        worker(model, listen=other) as second,
        worker(model, peers=[offers, other]) as generation,
        front_server(tmp_path, [Server(f"http://{routes}"), second], [generation], "--silence_timeout=3") as front,
    ):
        assert texts(front.complete("Hello", **GREEDY)) == texts(single.complete("Hello", **GREEDY))
        assert f"{routes} has been silent for 3 s" in (tmp_path / "front.log").read_text()
        wait_until(lambda: not pages(second, generation), SOON)


def test_a_server_with_another_cache_format_is_left_out(model, single, tmp_path):
    with worker(model) as context, worker(model, "fp8") as odd, ExitStack() as running:
        fitting = running.enter_context(worker(model))
        with front_server(tmp_path, [context], [odd, fitting]) as front:
            for _ in range(3):
                assert texts(front.complete("Hello", **GREEDY)) == texts(single.complete("Hello", **GREEDY))
            assert not any(count for name, count in odd.metrics().items() if name.startswith("requests_total"))
            assert front.http.get("/health").status_code == 200
            running.close()
            wait_until(lambda: front.http.get("/health").status_code == 503, SOON)
            with pytest.raises(openai.InternalServerError) as refusal:
                front.complete("Hello", **GREEDY)
            assert "the cache format is 'float32' here but 'fp8' there" in refusal.value.response.text


def test_a_chat_keeps_the_context_servers_tokens(model, single, tmp_path):
    """A template may tell the time, so two servers need not come to the same prompt."""
    later = {"chat_template": "Later: {{ messages[0].content }}"}
    with (
        worker(model) as context,
        worker(model, settings=later) as generation,
        front_server(tmp_path, [context], [generation]) as front,
    ):
        ours, theirs = (each.chat("Hello", **GREEDY) for each in (front, single))
        assert (ours.choices, ours.usage) == (theirs.choices, theirs.usage)
        assert generation.metrics()["kv_transfer_received_bytes_total"]


def test_logits_that_hold_nan_give_one_servers_error(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    weights["model.norm.weight"][0] = math.nan
    save_file(weights, folder / "model.safetensors")
    with deployed(folder, tmp_path) as (front, context, generation):
        for server in (front, generation):
            answer = server.http.post("/v1/completions", json={"prompt": "a"})
            assert (answer.status_code, "NaN or infinity" in answer.text) == (500, True)
        wait_until(lambda: not pages(context, generation), SOON)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads a process's peak memory from /proc")
def test_the_front_builds_no_objects_from_a_body(shared):
    def peak():
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{shared.front.process.pid}/status").read_text())[1])

    before, body = peak(), b'{"prompt": [%b[]]}' % (b"[]," * 1_390_000)
    answer = shared.front.http.post("/v1/completions", content=body, headers=JSON)
    assert peak() - before < 10 * len(body)  # Parsed, it takes over 20 times its size.
    assert answer.status_code == 400


def test_the_front_ends_a_drain_with_the_documented_error_and_no_pages(shared, tmp_path):
    _, context, generation = shared
    with (
        front_server(tmp_path, [context], [generation], "--drain_seconds=1") as front,
        pages_waiting(front, context, generation) as clients,
    ):
        front.process.terminate()
        for response in map(HTTPConnection.getresponse, clients):
            assert response.status == 503
            assert "--drain_seconds" in json.load(response)["error"]["message"]
        assert front.process.wait(SOON) == 0
        wait_until(lambda: not pages(context), SOON)
    wait_until(lambda: not pages(context, generation), SOON)


KINDS = {
    "refused": [
        {"temperature": -1},
        {"temprature": 1},
        {"model": "another"},
        {"max_tokens": 5000},
        {"stream": False, "stream_options": {"include_usage": True}},
        {"stop_token_ids": [9999]},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "nothing"}}}},
    ],
    "oversized": [{"n": 500}, {"user": "a" * 2**22}, {"length": 4500}, {"length": 9000}],
    "abandoned": [{"max_tokens": 2000, "ignore_eos": True}],
    "valid": [
        {},
        {"n": 3},
        {"stop": "a"},
        {"max_tokens": 1},
        {"echo": True},
        {"logprobs": 1},
        {"echo": True, "logprobs": 1, "length": 40},
        {"truncate_prompt_tokens": 50},
        {"cache_salt": "s", "min_tokens": 5},
        {"response_format": {"type": "json_object"}},
    ],
}


def mix(seed):
    """Each row of the table twice, streamed and not, and more of the abandoned. Gives the kind, route and body."""
    draws = random.Random(seed)
    rows = [(kind, fields) for kind, rows in KINDS.items() for fields in rows * (4 if kind == "abandoned" else 1)]
    requests = []
    for stream, (kind, fields) in ((stream, row) for stream in (False, True) for row in rows):
        body = {"max_tokens": draws.randint(2, 20), "seed": draws.randrange(99), "n": draws.choice([1, 1, 2])}
        body |= ({"stream": True, "stream_options": {"include_usage": True}} if stream else {}) | fields
        length = body.pop("length", draws.choice([1, 30, 300, 1000]))
        prompts = [text(draws.random(), length) for _ in range(draws.choice([1, 1, 2, 5]))]
        if draws.random() < 0.4:
            requests.append((kind, "chat/completions", body | {"messages": [{"role": "user", "content": prompts[0]}]}))
        else:
            requests.append((kind, "completions", body | {"prompt": prompts}))
    draws.shuffle(requests)
    return requests


def leaves(value, path=()):
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*path, key))
    elif path[-1] not in ("id", "created"):
        yield path, value


def reply(server, kind, route, body):
    """Its status and all its values. A stream's chunks are ordered by choice, since the choices run side by side."""
    if kind == "abandoned":
        seconds = 2 * SOON if body.get("stream") else 0.2  # A stream is left after its first token.
        with suppress(httpx2.ReadTimeout), server.http.stream("POST", f"/v1/{route}", json=body, timeout=seconds):
            pass
        return None, {}
    answer = server.http.post(f"/v1/{route}", json=body, timeout=2 * SOON)
    if not answer.headers["content-type"].startswith("text/event-stream"):
        return answer.status_code, dict(leaves(answer.json()))
    *events, done, _ = answer.text.split("\n\n")
    assert done == "data: [DONE]"
    chunks = [json.loads(each.removeprefix("data: ")) for each in events]
    return answer.status_code, dict(leaves(sorted(chunks, key=lambda x: [each["index"] for each in x["choices"]])))


def test_a_seeded_mix_gets_one_servers_replies_and_leaves_no_page(model, single, tmp_path):
    requests = mix(0)
    with deployed(model, tmp_path) as (front, context, generation), ThreadPoolExecutor(6) as threads:
        expected = list(threads.map(lambda request: reply(single, *request), requests))
        replies = list(threads.map(lambda request: reply(front, *request), requests))
        ended = time.monotonic()
        wait_until(lambda: not pages(context, generation), SOON)
        print(f"{len(requests)} requests; no page is held {time.monotonic() - ended:.2f} s after the last")
        assert generation.metrics()["requests_total:disconnected"]
        assert generation.metrics()["kv_transfer_received_bytes_total"]
    for (kind, route, _), (status, values), wanted in zip(requests, replies, expected, strict=True):
        assert (status, values) == (wanted[0], pytest.approx(wanted[1], abs=1e-3)), (kind, route)
        assert (status == 200) == (kind == "valid"), values
    assert Counter(status for status, _ in replies).keys() == {None, 200, 400, 404, 413}
    assert "WARNING" not in (tmp_path / "front.log").read_text().upper()
