"""Limits, clients that leave, an engine that dies, SIGTERM, and requests of any shape."""

import asyncio
import json
import random
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx2
import openai
import psutil
import pytest

from benchmarks import tiny_model
from tensorrt_llm import LLM
from tests.support.building import ROOT, run
from tests.support.server import children_of, command, held, process_server, thread_server, wait_until

ENDLESS = {"max_tokens": 2000, "extra_body": {"ignore_eos": True}}


def test_a_large_body_gets_413_with_or_without_its_length(tiny_chat):
    with thread_server(LLM(tiny_chat), max_body_bytes=100) as server:
        body, headers = json.dumps({"prompt": "a" * 100}).encode(), {"Content-Type": "application/json"}
        for content in (body, iter([body[:60], body[60:]])):
            response = server.http.post("/v1/completions", content=content, headers=headers)
            assert (response.status_code, "--max_body_bytes" in response.json()["message"]) == (413, True)
        assert server.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1}).is_success


def test_a_full_queue_gets_429_while_the_engine_is_busy(tiny_chat, monkeypatch):
    with thread_server(LLM(tiny_chat, max_batch_size=1), max_queue_size=2) as server, ThreadPoolExecutor(8) as pool:
        with held(server.llm, monkeypatch):
            first = pool.submit(server.complete, "a", max_tokens=2)
            wait_until(lambda: server.metrics()["num_requests_running"])
            others = [pool.submit(server.complete, "a", max_tokens=2) for _ in range(5)]
            wait_until(lambda: sum(each.done() for each in others) == 3)
        assert Counter(type(each.exception()) for each in (first, *others)) == {type(None): 3, openai.RateLimitError: 3}
        assert server.complete("a", max_tokens=2).choices


@pytest.mark.parametrize("stream", [False, True])
def test_clients_that_leave_free_their_pages_and_their_places(tiny_chat, monkeypatch, stream):
    with thread_server(LLM(tiny_chat, max_batch_size=1)) as server, held(server.llm, monkeypatch) as steps:
        for _ in range(2):  # One runs, and one waits.
            with pytest.raises(openai.APITimeoutError):
                server.complete("a", stream=stream, timeout=1, **ENDLESS)
        wait_until(lambda: server.metrics().get("requests_total:disconnected") == 2)
        assert server.metrics()["kv_cache_used_blocks"] > 0
        steps.release()
        names = "kv_cache_used_blocks", "num_requests_running", "num_requests_waiting"
        wait_until(lambda: not any(map(server.metrics().get, names)))


def test_a_failed_step_is_a_500_and_the_server_goes_on(tiny_chat, monkeypatch):
    with thread_server(LLM(tiny_chat)) as server:
        with monkeypatch.context() as patch:
            patch.setattr(server.llm._engine.runner, "run", lambda batch: 1 / 0)
            with pytest.raises(openai.InternalServerError, match="ZeroDivisionError"):
                server.complete(["a", "b"], stream=True)
            assert [server.http.get(path).status_code for path in ("/health", "/health_generate")] == [200, 500]
        assert server.http.get("/health_generate").status_code == 200


def test_when_the_engine_dies_all_requests_fail_and_health_turns_503(tiny_chat, monkeypatch):
    with thread_server(LLM(tiny_chat, max_batch_size=1)) as server, ThreadPoolExecutor() as pool:
        with held(server.llm, monkeypatch) as steps:
            steps.release()
            streaming = server.complete("a", stream=True, **ENDLESS)
            waiting = pool.submit(server.complete, "b")
            wait_until(lambda: server.llm._engine.executor._arrivals or server.metrics()["num_requests_waiting"])
            monkeypatch.setattr(server.llm._engine.pool, "commit", lambda *_: 1 / 0)
        with pytest.raises(openai.APIError, match="engine has died"):
            list(streaming)
        assert waiting.exception().status_code == 503
        assert server.http.get("/health").status_code == 503
        assert server.http.post("/v1/completions", json={"prompt": "a"}).status_code == 503


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.post_merge)])
def test_sigterm_to_every_rank_lets_running_and_waiting_requests_finish(tiny_chat, tmp_path, ranks):
    flags = "--max_batch_size=1", f"--tp_size={ranks}", "--drain_seconds=600"
    with process_server(tmp_path / "log", tiny_chat, *flags) as server, ThreadPoolExecutor() as pool:
        streaming = server.complete("a", stream=True, stream_options={"include_usage": True}, **ENDLESS)
        waiting = pool.submit(server.complete, "b", max_tokens=5, extra_body={"ignore_eos": True})
        wait_until(lambda: server.metrics()["num_requests_waiting"])
        followers = children_of(server.process)
        assert len(followers()) >= ranks - 1
        for process in (*followers(), server.process):
            process.send_signal(signal.SIGTERM)
        assert list(streaming)[-1].usage.completion_tokens == 2000
        assert waiting.result().usage.completion_tokens == 5
        assert server.process.wait(60) == 0
        wait_until(lambda: not followers())
    assert "Traceback" not in (tmp_path / "log").read_text()


@pytest.mark.post_merge
def test_requests_that_outlast_the_drain_get_503(tmp_path):
    model, endless = tiny_model.save(tmp_path / "model"), ENDLESS | {"max_tokens": 100_000}
    with process_server(tmp_path / "log", model, "--drain_seconds=1") as server, ThreadPoolExecutor() as pool:
        streaming, whole = server.complete("a", stream=True, **endless), pool.submit(server.complete, "b", **endless)
        wait_until(lambda: server.metrics()["num_requests_running"] == 2)
        server.process.send_signal(signal.SIGTERM)
        with pytest.raises(openai.APIError, match="--drain_seconds") as cut:
            list(streaming)
        assert (cut.value.code, whole.exception().status_code, whole.exception().body) == ("503", 503, cut.value.body)
        assert server.process.wait(60) == 0
    assert "Traceback" not in (tmp_path / "log").read_text()


@pytest.mark.parametrize(
    ("phases", "examples"),
    [("fuzzing", 50), pytest.param("examples,coverage,fuzzing,stateful", 200, marks=pytest.mark.post_merge)],
)
def test_schemathesis_finds_no_server_error(tiny_chat, tmp_path, phases, examples):
    with process_server(tmp_path / "log", tiny_chat, "--max_seq_len", 96, "--max_n", 4) as server:
        flags = f"--checks not_a_server_error --seed 0 --max-examples {examples} --suppress-health-check all".split()
        flags += ["--phases", phases]
        environment = {"SCHEMATHESIS_HOOKS": "tests.support.fuzzing", "PYTHONPATH": str(ROOT)}
        run(command("schemathesis"), "run", f"{server.url}/openapi.json", *flags, cwd=tmp_path, env=environment)
        assert server.metrics()["requests_total:finished"] > 0.15 * examples
    assert "Traceback" not in (tmp_path / "log").read_text()


def mixed_request(draw):
    """Its path and body. It needs at most 120 tokens for each answer."""
    text = draw.choice("abc") * draw.choice([0, 70]) + "".join(draw.choices("défg你", k=draw.randint(1, 10)))
    body = {"max_tokens": draw.randint(1, 20), "n": draw.choice([1, 1, 1, 2]), "stream": draw.random() < 0.5}
    body |= draw.choice([{}, {"stop": "e"}, {"logprobs": True}, {"response_format": {"type": "json_object"}}])
    body |= draw.choice([{}, {}, {"cache_salt": "other"}, {"ignore_eos": True}])
    if draw.random() < 0.5:
        return "/v1/completions", body | {"prompt": text, "echo": draw.random() < 0.1}
    return "/v1/chat/completions", body | {"messages": [{"role": "user", "content": text}]}


async def storm(url, requests, seed):
    draw, outcomes, left = random.Random(seed), Counter(), iter(range(requests))

    async def client():
        async with httpx2.AsyncClient(base_url=url, timeout=300, trust_env=False) as http:
            for number in left:
                path, body = mixed_request(draw)
                if number % 5:
                    response = await http.post(path, json=body)
                    outcomes[response.status_code, '"error"' in response.text] += 1
                    continue
                # It leaves at any moment: in the queue, or in the middle of an answer that would take much longer.
                body |= {"max_tokens": 1500, "min_tokens": 1500, "response_format": None}
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(http.post(path, json=body), draw.uniform(0.05, 1.5))
                outcomes["left"] += 1

    await asyncio.gather(*(client() for _ in range(64)))
    return outcomes


@pytest.mark.post_merge
def test_2000_mixed_requests_on_a_quarter_of_the_pool_that_they_need(tiny_chat, tmp_path, record_property):
    # 64 clients have 80 answers on average, each with a ring and three pages: 560 pages of 4,608 bytes.
    flags = "--kv_cache_dtype", "nvfp4", "--kv_cache_bytes", 140 * 4608, "--host_cache_size", 40 * 4608
    with process_server(tmp_path / "log", tiny_chat, *flags) as server:
        outcomes, resident = Counter(), []
        for seed in range(4):
            outcomes += asyncio.run(storm(server.url, 500, seed))
            wait_until(lambda: server.metrics()["num_requests_running"] + server.metrics()["num_requests_waiting"] == 0)
            resident.append(psutil.Process(server.process.pid).memory_info().rss / 2**20)
        metrics = server.metrics()
    record_property("resident_mib", resident)
    record_property("preemptions", metrics["preemptions_total"])
    assert outcomes == {(200, False): 1600, "left": 400}
    assert (metrics["kv_cache_max_blocks"], metrics["kv_cache_used_blocks"]) == (140, 0)
    assert min(metrics["preemptions_total"], metrics["kv_cache_reused_blocks_total"]) > 0
    assert resident[-1] - resident[1] < 8
    assert "Traceback" not in (tmp_path / "log").read_text()
