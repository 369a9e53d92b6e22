"""The engine on a GPU that puts all work off: overlap must change no token, and a step may wait only once."""

import threading

import pytest
import torch

from tensorrt_llm import LLM, KvCacheConfig, SamplingParams
from tensorrt_llm._torch.kernels.cuda import runtime
from tensorrt_llm._torch.pyexecutor.step import Step
from tensorrt_llm._torch.runner.buffers import PlanBuffers
from tensorrt_llm._torch.sampling.logit_bias import LogitBias
from tensorrt_llm.llmapi import CudaGraphConfig, GuidedDecodingParams
from tests.support.deferred import deferred_gpu
from tests.support.interpreter import use_triton
from tests.support.models import load_tiny, random_prompts, save_family

pytestmark = pytest.mark.emulated

SMALL = {"max_num_tokens": 48, "max_batch_size": 6, "cuda_graph_config": CudaGraphConfig(batch_sizes=[2])}
SETTINGS = [
    {"max_tokens": 14, "stop_token_ids": list(range(0, 256, 5)), "temperature": 1.5, "seed": 3},
    {"max_tokens": 12, "temperature": 0.9, "top_k": 20, "repetition_penalty": 1.3, "frequency_penalty": 1.0, "seed": 1},
    {"max_tokens": 9, "temperature": 1.0, "top_p": 0.9, "n": 2, "logprobs": 2, "prompt_logprobs": 1, "seed": 2},
    {"max_tokens": 12, "logits_processor": LogitBias({7: 2.0}), "return_context_logits": True},
    {"max_tokens": 4, "guided_decoding": GuidedDecodingParams(regex="[a-z]{3}")},
]


@pytest.fixture
def stream():
    with deferred_gpu() as stream:
        yield stream


@pytest.fixture
def calls(monkeypatch):
    """A name for each step, and for each one that stays in flight."""
    names = []
    for kind, name in ((Step, "wait"), (PlanBuffers, "keep_sampled")):
        plain = getattr(kind, name)
        monkeypatch.setattr(kind, name, lambda *args, plain=plain: names.append(plain.__name__) or plain(*args))
    return names


def serve(folder, stream, defers=True, **options):
    """Requests that stop, fork, are aborted and preempted. Returns their tokens and ends."""
    torch.manual_seed(0)
    cache, started = KvCacheConfig(dtype="float16", max_tokens=192, host_cache_size=2**20), threading.Event()
    with LLM(folder, dtype="float32", kv_cache_config=cache, **SMALL, **options) as llm:
        abort = lambda _, __, ids, *___: started.wait(60) and len(ids[0]) == 33 and results[0].abort()  # noqa: E731
        params = [SamplingParams(max_tokens=20, logits_processor=abort), *(SamplingParams(**x) for x in SETTINGS)]
        stream.is_deferring = defers
        results = list(map(llm.generate_async, random_prompts(28, 5, 60, 30, 29, 3), params))
        started.set()
        ends = [[(x.token_ids, x.finish_reason) for x in each.result().outputs] for each in results]
        ends[0] = [(token_ids[:5], reason) for token_ids, reason in ends[0]]  # An abort drops a token in flight.
        assert llm.engine.load.preemptions > 0
        assert all(len(x.prompt_logprobs) == 30 for x in results[3].outputs)
        assert results[4].context_logits.any(1).all()
    stream.is_deferring = False
    stream.wait("the end")
    return ends


def test_overlap_changes_no_token_and_a_step_waits_once(tiny_chat, stream, calls):
    expected = serve(tiny_chat, stream, defers=False, disable_overlap_scheduler=True)
    assert [each[0][1] for each in expected[:3]] == ["cancelled", "stop", "length"]
    for disabled in (True, False):
        del calls[:], stream.waits[:]
        assert serve(tiny_chat, stream, disable_overlap_scheduler=disabled) == expected
        assert ("keep_sampled" in calls) != disabled
        assert set(stream.waits) == {"an event"}
        assert len(stream.waits) <= calls.count("wait")


def test_a_mixture_on_tritons_ops_waits_once_a_step(tmp_path, stream, calls, monkeypatch):
    use_triton(monkeypatch)
    llm = load_tiny(save_family(tmp_path, "mixtral"), "float16", {"dtype": "float16"}, **SMALL)
    prompts, params = random_prompts(3, 4), SamplingParams(max_tokens=3, ignore_eos=True, logprobs=1)
    expected = llm.generate(prompts, params)  # An op's first use waits for its check.
    calls.clear()
    stream.is_deferring = True
    results = llm.generate(prompts, params)
    assert [x.outputs[0].logprobs for x in results] == [x.outputs[0].logprobs for x in expected]
    assert stream.waits == ["an event"] * calls.count("wait") == ["an event"] * 3


@pytest.mark.parametrize("fault", ["no wait", "the event comes before the copy"])
def test_a_planted_early_read_is_caught(tiny_llama, stream, monkeypatch, fault):
    llm = load_tiny(tiny_llama, "float32", {"dtype": "float16"}, **SMALL)
    params, fence, download, fences = SamplingParams(max_tokens=4, ignore_eos=True), runtime.fence, runtime.download, []
    expected = llm.generate([5, 6, 7], params).outputs[0].token_ids
    monkeypatch.setattr(runtime, "download", lambda x: fences.append(fence(x.device)) or download(x))
    monkeypatch.setattr(runtime, "fence", lambda device: (lambda: None) if fault == "no wait" else fences.pop())
    assert llm.generate([5, 6, 7], params).outputs[0].token_ids == expected  # Work that is done at once hides it.
    stream.is_deferring = True
    assert llm.generate([5, 6, 7], params).outputs[0].token_ids != expected
