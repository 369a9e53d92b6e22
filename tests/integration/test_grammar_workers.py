"""The processes that hold grammars: one that is slow or lost harms no other request, and none outlives its LLM."""

import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tensorrt_llm import LLM, KvCacheConfig, SamplingParams
from tensorrt_llm._torch.sampling.guided import protocol, worker_pool
from tensorrt_llm.errors import InvalidRequestError
from tensorrt_llm.llmapi import GuidedDecodingParams
from tests.support.server import children_of, wait_until

PATTERN = "[a-f]{10}-[0-9]{10}"


def guided(pattern=PATTERN, **fields):
    fields = {"max_tokens": 200, "temperature": 1, "seed": 0} | fields
    return SamplingParams(guided_decoding=GuidedDecodingParams(regex=pattern), **fields)


def at_token(count, action):
    """A logits processor, for a prompt of one token."""
    return lambda _, logits, token_ids, *__: action() if len(token_ids[0]) == count else None


@pytest.fixture(scope="module")
def llm(tiny_chat):
    before = set(psutil.Process().children())
    with (
        pytest.MonkeyPatch.context() as patch,
        LLM(tiny_chat, kv_cache_config=KvCacheConfig(max_tokens=1024), enable_iter_perf_stats=True) as llm,
    ):
        patch.setattr(worker_pool, "MAX_SPARE", 0)  # So every worker that a test finds is its request's.
        llm.fork_servers = lambda: set(psutil.Process().children()) - before
        llm.workers = lambda: [worker for each in llm.fork_servers() for worker in each.children()]
        llm.expected = llm.generate("a", guided()).outputs[0].text
        assert re.fullmatch(PATTERN, llm.expected)
        yield llm
    assert not llm.fork_servers()


@pytest.fixture(autouse=True)
def _no_worker_outlives_its_request(request):
    yield
    if "llm" in request.fixturenames:
        wait_until(lambda: not request.getfixturevalue("llm").workers(), 30)


@pytest.fixture
def stalled(llm):
    """A request whose worker is stopped in mid-answer, and that worker."""
    wait_until(lambda: not llm.workers())
    workers = []

    def stop():
        workers.extend(llm.workers())
        workers[0].suspend()

    request = llm.generate_async("a", guided(logits_processor=at_token(5, stop)))
    wait_until(lambda: workers and workers[0].status() == psutil.STATUS_STOPPED)
    return request, workers[0]


def test_a_stalled_grammar_holds_up_nobody(llm, stalled):
    request, worker = stalled
    try:
        assert llm.generate_async("a", guided()).result(60).outputs[0].text == llm.expected
        assert llm.generate_async("b", SamplingParams(max_tokens=9, ignore_eos=True)).result(60).outputs[0].length == 9
        with pytest.raises(TimeoutError):
            request.result(0.05)
    finally:
        worker.resume()
    assert request.result(60).outputs[0].text == llm.expected


def test_a_lost_worker_fails_only_its_request(llm, stalled):
    request, worker = stalled
    neighbour = llm.generate_async("a", guided(logits_processor=at_token(5, worker.kill)))
    with pytest.raises(InvalidRequestError, match="past token 5"):
        request.result(60)
    assert neighbour.result(60).outputs[0].text == llm.expected


def test_a_stalled_request_can_be_cancelled(llm, stalled):
    request, worker = stalled
    request.abort()
    try:
        assert request.result(60).outputs[0].finish_reason == "cancelled"
    finally:
        worker.resume()


def test_an_answer_goes_on_after_its_idle_worker_and_the_fork_server_are_killed(llm):
    killed = []

    def kill():
        killed.extend([*llm.workers(), *llm.fork_servers()])
        for each in killed:
            each.kill()
        wait_until(lambda: all(not each.is_running() or each.status() == psutil.STATUS_ZOMBIE for each in killed))

    wait_until(lambda: not llm.workers())
    assert llm.generate("a", guided(logits_processor=at_token(15, kill))).outputs[0].text == llm.expected
    assert len(killed) == 2


def test_a_batch_shares_one_worker(llm):
    wait_until(lambda: not llm.workers())
    counts = []
    params = guided(n=2, logits_processor=at_token(3, lambda: counts.append(len(llm.workers()))))
    results = llm.generate(list("abcdef"), params)
    assert all(re.fullmatch(PATTERN, answer.text) for result in results for answer in result.outputs)
    assert counts == [1] * 12


def test_more_grammars_than_workers_and_pages(llm, monkeypatch):
    monkeypatch.setattr(worker_pool, "MAX_WORKERS", 9)
    pool, counts = llm.engine.guides._pool, []
    count = at_token(30, lambda: counts.append(len(pool._in_use)))
    patterns = [f"[a-z]{{{100 + each}}}[0-9]" for each in range(14)]
    llm.get_stats(0)
    results = llm.generate(["a"] * 14, [guided(each, logits_processor=count) for each in patterns])
    assert all(re.fullmatch(pattern, each.outputs[0].text) for pattern, each in zip(patterns, results, strict=True))
    assert max(counts) == 9
    assert any(step["inflightBatchingStats"]["numPausedRequests"] for step in llm.get_stats(0))


def test_a_small_worker_serves_the_next_grammar_and_a_large_one_ends(llm, monkeypatch):
    monkeypatch.setattr(worker_pool, "MAX_SPARE", 1)
    assert llm.generate("a", guided("first")).outputs[0].text == "first"
    (spare,) = llm.workers()
    assert llm.generate("a", guided()).outputs[0].text == llm.expected
    assert llm.workers() == [spare]
    spare.kill()
    wait_until(lambda: not llm.workers())
    assert llm.generate("a", guided("(a{500}){500}", max_tokens=2)).outputs[0].text == "aa"


def test_a_costly_grammar_waits_for_its_turn_to_compile_and_a_quick_one_does_not(llm, monkeypatch):
    with ThreadPoolExecutor() as threads:
        with llm.engine.guides._pool._slow_turn:
            assert threads.submit(llm.generate, "a", guided()).result(60).outputs[0].text == llm.expected
            monkeypatch.setattr(protocol, "QUICK_COMPILE_SECONDS", 0.001)  # So that it is costly on any machine.
            costly = threads.submit(llm.generate, "a", guided("(a{300}){300}", max_tokens=2))
            with pytest.raises(TimeoutError):
                costly.result(1)
        assert costly.result(60).outputs[0].text == "aa"


SCRIPT = """
import os, sys, time
sys.modules["llguidance"] = None
import tensorrt_llm.commands.serve, tensorrt_llm.serve.app
from tensorrt_llm import LLM, SamplingParams
from tensorrt_llm.llmapi import GuidedDecodingParams

def answer(pattern):
    return llm.generate("a", SamplingParams(guided_decoding=GuidedDecodingParams(regex=pattern))).outputs[0].text

llm = LLM(sys.argv[1])
print(llm.generate("a", SamplingParams(max_tokens=2, ignore_eos=True)).outputs[0].length)
try:
    answer("a")
except ValueError as error:
    print(error)
del sys.modules["llguidance"]
print(answer("parent"), "llguidance" in sys.modules, flush=True)
if (child := os.fork()) == 0:
    print(answer("child"), flush=True)
    llm.shutdown()
    os._exit(0)
os.waitpid(child, 0)
print(answer("again"), flush=True)
input()
print(answer("draining"), flush=True)
llm.generate("a", SamplingParams(guided_decoding=GuidedDecodingParams(regex="a+"), logits_processor=lambda *_: input()))
"""


@pytest.mark.post_merge
def test_a_users_script_from_a_missing_package_to_kill_9(tiny_chat, tmp_path):
    """It has no __main__ guard."""
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "script.py", tiny_chat]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as script:
        try:
            lines = [script.stdout.readline().strip() for _ in range(5)]
            assert lines.pop(1).endswith("pip install llguidance")
            assert lines == ["2", "parent False", "child", "again"]

            (fork_server,) = psutil.Process(script.pid).children()
            assert not any("torch" in each.path for each in fork_server.memory_maps())
            fork_server.send_signal(signal.SIGTERM)  # As systemd does, to every process of a service.
            print(file=script.stdin, flush=True)
            assert script.stdout.readline() == "draining\n"

            def stopped_worker():
                try:
                    for worker in fork_server.children():
                        worker.suspend()  # So that it cannot see its own socket close.
                        return True
                except psutil.NoSuchProcess:
                    return False

            wait_until(stopped_worker)
            alive = children_of(script)
            assert fork_server in alive()
        finally:
            script.kill()
    wait_until(lambda: not alive(), 30)
