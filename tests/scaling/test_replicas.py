"""Replicas on Ray Serve. Each cluster runs on a host of its own, which has no route out."""

import json
import signal
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from benchmarks.replicas import hit_rate
from tensorrt_llm.serve.routing import PrefixRouter, prefix_names
from tests.support.agents import assert_every_route_works
from tests.support.server import children_of, command, process_server, wait_until

ENDLESS = {"temperature": 0, "extra_body": {"ignore_eos": True}}
FLAGS = ["--num_replicas=2", "--kv_cache_dtype=nvfp4", "--kv_cache_bytes=20MB"]


def names(**fields):
    return prefix_names(json.dumps(fields).encode())


def test_the_router_follows_prefixes_until_a_server_is_too_busy():
    router, idle = PrefixRouter(), {"a": 0, "b": 0}
    first, second = (names(prompt=letter * 300) for letter in "xy")
    assert [router.choose(first, idle), router.choose(second, idle)] == ["a", "b"]
    assert router.choose(names(seed=1, prompt="y" * 300 + "more" * 99), {"a": 0, "b": 4}) == "b"
    assert router.choose(names(prompt="x" * 300, cache_salt="s"), {"a": 1, "b": 0}) == "b"
    assert router.choose(second, {"a": 0, "b": 5}) == "a"
    router.forget("a")
    assert router.choose(first, {"a": 1, "b": 0}) == "b"


def test_a_long_prompt_has_few_names_and_shares_those_of_its_start():
    half, whole = names(prompt="x" * 2**21), names(prompt="x" * 2**22)
    assert len(half) < len(whole) < 600
    assert whole[: len(half) - 1] == half[:-1]


def by_replica(server, name):
    return {key.split(":")[-1]: value for key, value in server.metrics().items() if key.startswith(f"{name}:")}


def lose_the_busy_one(server):
    name = wait_until(lambda: [each for each, n in by_replica(server, "num_requests_running").items() if n])[0]
    replicas = [each for each in children_of(server.process)() if "ServeReplica" in " ".join(each.cmdline())]
    (busy,) = [each for each in replicas if any(name in file.path for file in each.open_files())]
    busy.kill()


@pytest.mark.post_merge
def test_two_replicas_serve_and_outlive_a_loss(isolated, tiny_chat, tmp_path):
    with process_server(tmp_path / "log", tiny_chat, *FLAGS, key="k") as server, ThreadPoolExecutor() as threads:
        expected = server.complete("Hello", max_tokens=1500, **ENDLESS).choices[0].text
        assert (
            "".join(x.choices[0].text for x in server.complete("Hello", max_tokens=1500, stream=True, **ENDLESS))
            == expected
        )
        assert server.chat("Hi", max_tokens=4).choices[0].message.role == "assistant"
        assert_every_route_works(server)
        assert len(Counter(step["replica"] for step in server.http.get("/metrics").json())) == 2
        assert server.http.get("/v1/models", headers={"authorization": ""}).status_code == 401
        assert server.http.get("/nothing").status_code == 404
        with pytest.raises(openai.BadRequestError) as refusal:
            server.complete("a", temperature=-1)
        assert "temperature" in refusal.value.response.text

        with server.complete("a", max_tokens=2000, stream=True, **ENDLESS) as stream:
            next(stream)
        wait_until(lambda: by_replica(server, "requests_total:disconnected"), 20)
        wait_until(lambda: not any(by_replica(server, "kv_cache_used_blocks").values()), 20)

        answer = threads.submit(server.complete, "Hello", max_tokens=1500, **ENDLESS)
        lose_the_busy_one(server)
        assert answer.result(120).choices[0].text == expected

        wait_until(lambda: len(by_replica(server, "num_requests_running")) == 2, 300)  # Ray has started another.
        stream = server.complete("a", max_tokens=2000, stream=True, **ENDLESS)
        next(stream)
        lose_the_busy_one(server)
        with pytest.raises(openai.APIError, match=r"replica \d has been lost"):
            list(stream)
        assert server.complete("Hello", max_tokens=1500, **ENDLESS).choices[0].text == expected

        alive = children_of(server.process)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(120) == 0
        wait_until(lambda: not alive(), 60)


@pytest.mark.post_merge
def test_prefix_routing_hits_more_than_round_robin(isolated, tiny_chat, tmp_path):
    rates = {}
    for routing in ("prefix", "round_robin"):
        with process_server(tmp_path / "log", tiny_chat, *FLAGS, "--routing", routing) as server:
            rates[routing] = hit_rate(server.client, conversations=5, turns=4, words=25)
            assert len(by_replica(server, "requests_total:finished")) == 2
            alive = children_of(server.process)
            server.process.terminate()
            wait_until(lambda alive=alive: not alive(), 60)
    assert rates["prefix"] > rates["round_robin"] + 0.1


@pytest.mark.post_merge
def test_replicas_on_one_cpu_leave_half_its_memory(isolated, tiny_chat, tmp_path):
    page_bytes, free = 32 * 1024, psutil.virtual_memory().available
    with process_server(tmp_path / "log", tiny_chat, "--num_replicas=3") as server:
        pages, alive = by_replica(server, "kv_cache_max_blocks"), children_of(server.process)
        server.process.terminate()
        wait_until(lambda: not alive(), 60)
    assert len(pages) == 3
    assert sum(pages.values()) * page_bytes < 0.55 * free


@pytest.mark.post_merge
def test_an_existing_cluster_is_left_as_it_was_found(isolated, tiny_chat, tmp_path):
    from tensorrt_llm.serve.replicas.cluster import connected

    with connected(None):
        import ray

        address = ray.get_runtime_context().gcs_address
        with process_server(tmp_path / "log", tiny_chat, *FLAGS, "--ray_address", address) as server:
            assert server.complete("a", max_tokens=2, **ENDLESS).usage.completion_tokens == 2
            assert not children_of(server.process)()
            server.process.terminate()
            assert server.process.wait(120) == 0
        wait_until(lambda: ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"], 60)
        assert not [each for each in psutil.Process().children(True) if "ServeReplica" in " ".join(each.cmdline())]


@pytest.mark.post_merge
def test_a_model_that_cannot_load_ends_the_command(isolated, tiny_chat):
    words = [command("trtllm-serve"), tiny_chat, "--port=0", *FLAGS, "--max_seq_len=99999"]
    result = subprocess.run(words, capture_output=True, text=True, timeout=400)
    assert result.returncode == 1
    assert "max_seq_len is 99,999" in result.stderr.splitlines()[-1]
