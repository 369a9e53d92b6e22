"""Two ranks against one."""

import gc
import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest
import torch

from benchmarks.hosts import LINK
from tensorrt_llm import LLM, KvCacheConfig, SamplingParams
from tensorrt_llm._torch.distributed import follower, launch
from tensorrt_llm._torch.loading import speed_ups
from tensorrt_llm._torch.runner.model_runner import ModelRunner
from tensorrt_llm.errors import EngineError, UnsupportedError
from tensorrt_llm.llmapi import TorchCompileConfig
from tensorrt_llm.quantize import quantize
from tests.support.models import (
    FAMILIES,
    GPT2,
    GRANITE,
    LOWERED,
    joined,
    kl,
    load_tiny,
    our_logits,
    random_prompts,
    save_tiny,
)
from tests.support.server import Server, children_of, command, free_port, process_server, wait_until

SMALL = {"max_tokens": 1024}
WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
later = pytest.mark.post_merge


@pytest.fixture(scope="module")
def _followers():
    followers = launch.start_followers(2, follower.__name__, True)
    close, followers.close = followers.close, lambda: None
    yield followers
    close()


@pytest.fixture
def one_follower(_followers, monkeypatch):
    """Starting one takes longer than most tests do."""
    monkeypatch.setattr(launch, "start_followers", lambda *_: _followers)


def logits_of(folder, size, prompts, cache=SMALL, new_tokens=1, **options):
    with load_tiny(folder, "float32", cache, tensor_parallel_size=size, **options) as llm:
        return joined(our_logits(llm, prompts, new_tokens))


@pytest.mark.parametrize("family", [*FAMILIES, "granite", "glm4_moe"])
def test_each_family_matches_one_rank(one_follower, tmp_path, family, caplog):
    model_type, settings = FAMILIES.get(family) or (family, LOWERED[family])
    folder, prompts = save_tiny(tmp_path, model_type, **settings), random_prompts(130, 7)
    assert kl(logits_of(folder, 1, prompts, new_tokens=6), logits_of(folder, 2, prompts, new_tokens=6)) < 1e-8
    assert "cannot be lowered" not in caplog.text


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        *(("llama", {"num_attention_heads": 8, "num_key_value_heads": heads, "head_dim": 32}) for heads in (1, 2, 8)),
        ("mixtral", {"num_local_experts": 4, "head_dim": 32}),
    ],
)
def test_nvfp4_loses_as_much_as_on_one_rank(one_follower, tmp_path, monkeypatch, model_type, settings):
    folder, prompts, losses = save_tiny(tmp_path, model_type, **settings), random_prompts(*[300] * 6), []
    exact = logits_of(folder, 1, prompts)
    for size in (1, 2):
        monkeypatch.setenv("TLLM_CACHE_DIR", str(tmp_path / f"calibrated on {size}"))
        losses.append(kl(exact, logits_of(folder, size, prompts, SMALL | {"dtype": "nvfp4"})))
    assert losses[0] > 1e-5
    assert losses[1] == pytest.approx(losses[0], rel=0.2)


@pytest.mark.parametrize("scheme", ["W4A16", pytest.param("NVFP4", marks=later), pytest.param("MXFP4", marks=later)])
@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_four_bit_weights_match_one_rank(one_follower, tmp_path, model_type, scheme):
    source = save_tiny(tmp_path / "source", model_type, num_local_experts=2, **WIDE)
    folder = quantize(source, tmp_path / "packed", scheme=scheme, disable_opt_rtn=True, nsamples=2, seqlen=32)
    prompts = random_prompts(90)
    assert kl(logits_of(folder, 1, prompts, new_tokens=4), logits_of(folder, 2, prompts, new_tokens=4)) < 1e-5
    with pytest.raises(UnsupportedError, match=r"sizes that it can take are: 1, 2"):
        load_tiny(folder, tensor_parallel_size=4 if scheme == "W4A16" else 3)


def sizes_of(llm):
    """This rank's bytes of weights, and of a page."""
    storages, seen, reached = {}, set(), [llm._engine.model.decoder.model]
    while reached:
        if isinstance(x := reached.pop(), torch.Tensor):
            storages[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        elif isinstance(x, torch.nn.Module | dict | list) or type(x).__module__.startswith("tensorrt_llm"):
            reached += [] if id(x) in seen else gc.get_referents(x)
            seen.add(id(x))
    return sum(storages.values()), llm._engine.pool.geometry.page_bytes


@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_a_rank_holds_half(one_follower, tmp_path, model_type):
    folder = save_tiny(tmp_path, model_type, num_local_experts=2, **WIDE)
    one, two = (sizes_of(load_tiny(folder, cache=SMALL, tensor_parallel_size=size)) for size in (1, 2))
    assert two == pytest.approx([each / 2 for each in one], rel=0.02)


def test_reuse_forks_and_the_host_tier_reach_every_rank(one_follower, tiny_llama):
    shared = random_prompts(70)[0]
    prompts = [shared + each for each in random_prompts(5, 40, 9, 60)]
    params = SamplingParams(max_tokens=70, n=2, temperature=1, seed=3, ignore_eos=True)
    answers = []
    for size in (1, 2):
        cache = {"max_tokens": 448, "host_cache_size": 2**21}
        with load_tiny(tiny_llama, "float32", cache, tensor_parallel_size=size) as llm:
            answers.append([[x.token_ids for x in each.outputs] for each in llm.generate(prompts, params)])
            assert llm._engine.load.preemptions > 0
    assert answers[0] == answers[1]


def test_a_token_that_is_still_on_the_leaders_device_reaches_every_rank(one_follower, tiny_llama, monkeypatch):
    prompts, kept, keep = random_prompts(50, 9), [], ModelRunner.keep_sampled
    expected = logits_of(tiny_llama, 1, prompts, new_tokens=6)
    monkeypatch.setattr(speed_ups, "overlaps", lambda *_: True)
    monkeypatch.setattr(ModelRunner, "keep_sampled", lambda *args: kept.append(True) or keep(*args))
    assert kl(expected, logits_of(tiny_llama, 2, prompts, new_tokens=6)) < 1e-8
    assert kept


@later
def test_a_compiled_step_matches(one_follower, tiny_llama):
    prompts = random_prompts(50, 9)
    compiled = logits_of(tiny_llama, 2, prompts, new_tokens=5, torch_compile_config=TorchCompileConfig())
    assert kl(logits_of(tiny_llama, 1, prompts, new_tokens=5), compiled) < 1e-8


@later
@pytest.mark.parametrize(("model", "scheme"), [(GPT2, None), (GRANITE, None), (GPT2, "W4A16")])
def test_real_models(tmp_path, prose, model, scheme):
    """Run it with -s to see the figures. Both sizes use the calibration that one rank has made."""
    if scheme:
        model = quantize(model, tmp_path / "packed", scheme=scheme, disable_opt_rtn=True, nsamples=2, seqlen=32)
    logits, sizes = {}, {}
    for size, dtype in ((1, "auto"), (2, "auto"), (1, "nvfp4"), (2, "nvfp4")):
        cache = KvCacheConfig(dtype=dtype, max_tokens=2048)
        with LLM(model, dtype="float32", tensor_parallel_size=size, kv_cache_config=cache) as llm:
            logits[size, dtype], sizes[size] = (
                our_logits(llm, [llm.tokenizer.encode(prose)[:1000]])[0][1],
                sizes_of(llm),
            )
        gc.collect()
    exact, one, two = (kl(logits[1, "auto"], logits[key]) for key in list(logits)[1:])
    shares = [b / a for a, b in zip(sizes[1], sizes[2], strict=True)]
    print(f"KL {exact:.2g}; with nvfp4 {one:.3g} on one rank and {two:.3g} on two; weights and cache {shares}")
    assert exact < 1e-5
    assert two == pytest.approx(one, rel=0.2)
    assert shares == pytest.approx([0.5, 0.5], abs=0.03)


@pytest.mark.parametrize("how", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=later)])
def test_a_lost_rank_fails_the_request(tiny_llama, monkeypatch, how):
    monkeypatch.setenv("TLLM_RANK_TIMEOUT", "20")
    before = set(psutil.Process().children())
    with load_tiny(tiny_llama, cache=SMALL, tensor_parallel_size=2) as llm:
        (rank,) = set(psutil.Process().children()) - before
        answer = llm.generate_async([5], SamplingParams(max_tokens=500, ignore_eos=True), streaming=True)
        next(answer)
        rank.send_signal(how)
        with pytest.raises(EngineError, match="rank"):
            answer.result(timeout=60)
        with pytest.raises(EngineError, match="must be loaded again"):
            llm.generate([5])
    wait_until(lambda: not rank.is_running(), 20)


@later
def test_followers_end_with_a_killed_server(tiny_chat, tmp_path):
    with process_server(tmp_path / "log", tiny_chat, "--tp_size", 2) as server:
        assert server.complete("Hello", max_tokens=3, extra_body={"ignore_eos": True}).usage.completion_tokens == 3
        alive = children_of(server.process)
        assert len(alive()) == 1
    wait_until(lambda: not alive(), 20)


_UNDER_TORCHRUN = """
import json, sys
from tensorrt_llm import LLM, KvCacheConfig, SamplingParams
for dtype in ("auto", "nvfp4"):
    cache = KvCacheConfig(dtype=dtype, max_tokens=1024)
    with LLM(sys.argv[1], skip_tokenizer_init=True, tensor_parallel_size=2, kv_cache_config=cache) as llm:
        print(json.dumps(llm.generate([5, 6, 7], SamplingParams(max_tokens=16)).outputs[0].token_ids))
"""


@later
def test_torchrun_across_two_hosts(hosts, tiny_llama, tmp_path):
    script = tmp_path / "program.py"
    script.write_text(_UNDER_TORCHRUN)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--master-addr={hosts[0].address}"]
    with ExitStack() as stack:
        nodes = []
        for rank, host in enumerate(hosts):
            environment = os.environ | {"GLOO_SOCKET_IFNAME": LINK, "TLLM_CACHE_DIR": str(tmp_path / host.name)}
            with host.inside():
                words = [*torchrun, f"--node-rank={rank}", script, tiny_llama]
                nodes.append(stack.enter_context(subprocess.Popen(words, env=environment, stdout=subprocess.PIPE)))
            stack.callback(nodes[-1].terminate)
        printed = [node.communicate(timeout=400)[0].decode() for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0]
    (calibration,) = tmp_path.glob("*/calibration/*.safetensors")
    alone = [load_tiny(tiny_llama, cache=each) for each in ({}, {"dtype": "nvfp4", "calibration_file": calibration})]
    expected = [llm.generate([5, 6, 7], SamplingParams(max_tokens=16)).outputs[0].token_ids for llm in alone]
    assert [json.loads(line) for line in printed[0].splitlines()] == expected
    assert printed[1] == ""
    assert hosts[1].bytes_sent() > 10_000


@later
def test_the_server_under_torchrun(tiny_chat, tmp_path):
    log, port = tmp_path / "log", free_port()
    words = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}", "--no-python"]
    words += [command("trtllm-serve"), tiny_chat, "--tp_size=2", f"--port={port}"]
    with log.open("w") as file, subprocess.Popen([command("torchrun"), *words], stderr=file) as process:
        try:
            wait_until(lambda: "Serving on" in log.read_text() or process.poll() is not None, 300)
            fields = {"max_tokens": 300, "stream_options": {"include_usage": True}, "extra_body": {"ignore_eos": True}}
            stream, alive = Server(f"http://127.0.0.1:{port}").chat("Hi", stream=True, **fields), children_of(process)
            process.terminate()  # torchrun passes it on to every rank.
            assert list(stream)[-1].usage.completion_tokens == 300
        finally:
            process.terminate()
    wait_until(lambda: not alive(), 60)
