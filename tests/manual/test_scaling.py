"""Tensor parallelism and disaggregated serving, on one machine."""

import signal
from contextlib import ExitStack
from pathlib import Path

import openai
import psutil
import pytest
import torch

from tensorrt_llm import LLM, SamplingParams
from tensorrt_llm.errors import EngineError, RequestError
from tests.support.commands import forked_server, run_command
from tests.support.examples import blocks
from tests.support.server import free_port, wait_until

pytestmark = pytest.mark.post_merge
LINK, FRONT = blocks(Path(__file__).with_name("examples") / "scaling.md", "yaml")


def test_two_ranks_answer_as_one_until_one_falls_silent(tiny_chat, llm, monkeypatch):
    monkeypatch.setenv("TLLM_RANK_TIMEOUT", "15")
    params, before = SamplingParams(max_tokens=1, return_context_logits=True), set(psutil.Process().children())
    with LLM(tiny_chat, tensor_parallel_size=2) as split:
        (rank,) = set(psutil.Process().children()) - before
        ours, expected = (each.generate("Water", params).context_logits for each in (split, llm))
        torch.testing.assert_close(ours, expected, rtol=0, atol=1e-4)
        rank.send_signal(signal.SIGSTOP)
        with pytest.raises(EngineError) as caught:
            split.generate_async("Water").result(timeout=90)  # Less than the default timeout.
    assert isinstance(caught.value, RequestError)


def test_a_size_that_the_model_cannot_take(tiny_chat):
    assert "is 3" in run_command("trtllm-eval", "--model", tiny_chat, "--tp_size", 3, "needle", fails=True)


def test_the_manuals_servers_behind_a_front(tiny_chat, llm, tmp_path):
    def start(name, text, *words):
        (tmp_path / name).write_text(text)
        return servers.enter_context(forked_server(tmp_path / f"{name}.log", *words, tmp_path / name, key="k"))

    link = LINK.replace("10.0.0.1:9001", f"127.0.0.1:{free_port()}") + "  kv_transfer_timeout_ms: 3000\n"
    words = tiny_chat, "--host", "127.0.0.1", "--port", 0, "--api_key", "k", "--config"
    with ExitStack() as servers:
        context = start("context", link.replace("peers:", "# peers:"), *words)
        generation = [start(name, link.replace("listen:", "# listen:"), *words) for name in ("first", "second")]
        config = FRONT.replace("localhost", "127.0.0.1").replace("port: 8000", "port: 0")
        for number, server in enumerate([context, *generation], 1):
            config = config.replace(f"10.0.0.{number}:8001", server.url.removeprefix("http://"))
        front = start("front", config, "disaggregated", "--silence_timeout", 5, "-c")

        def text():
            return front.complete("Water boils at", temperature=0, max_tokens=32).choices[0].text

        assert text() == llm.generate("Water boils at").outputs[0].text
        received = sum(each.metrics()["kv_transfer_received_bytes_total"] for each in generation)
        assert received > 0
        wait_until(lambda: context.metrics()["kv_transfer_sent_bytes_total"] == received)
        assert [front.http.get(path).status_code for path in ("/health", "/version")] == [200, 200]

        half = {"disaggregated_params": {"request_type": "context_only"}}
        context.complete("Nobody fetches this", extra_body=half)
        assert context.metrics()["kv_transfer_blocks"] > 0
        wait_until(lambda: not context.metrics()["kv_transfer_blocks"], 45)  # Less than the default timeout.

        psutil.Process(context.process.pid).suspend()
        with pytest.raises(openai.InternalServerError) as caught:
            front.complete("Hi", timeout=25)  # Likewise.
        assert caught.value.status_code == 503
