"""The engine on a stand-in GPU that refuses a tensor on the wrong side, and counts the memory in use."""

import gc
from dataclasses import replace

import pytest
import torch

from tensorrt_llm import LLM, KvCacheConfig, SamplingParams
from tensorrt_llm._torch.calibration import samples
from tensorrt_llm._torch.kernels.cuda import runtime
from tensorrt_llm._torch.kv_cache.tier import HostTier, Tier
from tensorrt_llm._torch.loading.install import Installer
from tensorrt_llm._torch.sampling import draw
from tensorrt_llm.llmapi import CudaGraphConfig, GuidedDecodingParams, RequestError
from tensorrt_llm.quantization.recipes import Transform
from tensorrt_llm.quantize import quantize
from tests.support.fake_gpu import fake_gpu
from tests.support.models import FAMILIES, load_tiny, random_prompts, save_family
from tests.support.placement import GPU, MixUpError
from tests.support.server import wait_until

pytestmark = pytest.mark.emulated

SMALL = {"max_num_tokens": 64, "max_batch_size": 4, "cuda_graph_config": CudaGraphConfig(batch_sizes=[2])}
FEW = SamplingParams(max_tokens=3, ignore_eos=True)
EVERY_OPTION = [
    {"temperature": 0.7, "top_k": 9, "top_p": 0.9, "min_p": 0.01, "n": 2, "best_of": 3},
    {"temperature": 1.0, "top_p": 0.5, "repetition_penalty": 1.2, "presence_penalty": 0.5, "frequency_penalty": 0.5},
    {"logprobs": 2, "prompt_logprobs": 2, "return_context_logits": True, "return_generation_logits": True},
    {"bad_token_ids": [9], "min_tokens": 2, "logits_processor": lambda _, logits, *__: logits.mul_(2)},
    {"guided_decoding": GuidedDecodingParams(regex="[a-z]{5}")},
]


@pytest.fixture(autouse=True)
def _on_a_fake_gpu(tiny_llama, tiny_chat, tmp_path, monkeypatch):
    monkeypatch.setenv("TLLM_CACHE_DIR", str(tmp_path / "cache"))  # So that each test calibrates.
    with fake_gpu():
        yield


def load_calibrate_step_sample_and_swap(folder, monkeypatch):
    copies, copy_from = set(), Tier.copy_from

    def noted(target, source, pairs):
        copies.update([(source.memory.device.type, target.memory.device.type)] if pairs else [])
        copy_from(target, source, pairs)

    monkeypatch.setattr(Tier, "copy_from", noted)
    cache = KvCacheConfig(dtype="nvfp4", max_tokens=640, host_cache_size=2**20)
    with LLM(folder, kv_cache_config=cache, **SMALL) as llm:
        assert llm.args.device == "cuda:0"
        params = [SamplingParams(max_tokens=3, seed=0, **each) for each in EVERY_OPTION]
        assert all(each.finished for each in llm.generate(["A few words"] * len(params), params))
        assert len(llm.generate("Alone, there is room to fork", params[0]).outputs) == 2
        first, *others = random_prompts(100, 400, 400)
        assert [llm.generate(prompt, FEW).cached_tokens for prompt in (first, *others, first)][-1] > 0
    assert copies == {("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")}


def test_no_tensor_is_on_the_wrong_side(tiny_chat, monkeypatch):
    load_calibrate_step_sample_and_swap(tiny_chat, monkeypatch)


def _gather_without_moving(host, pages):
    return host.memory.view(torch.int64).view(host.num_pages, -1)[list(pages)]


_DRAW, _BATCH, _MOVE = draw._draw, samples._DenseCache.__init__, Transform.to
PLANTED = {
    "loading leaves the weights on the host": (
        Installer,
        "_placed_projection",
        lambda _, x, **__: x._replace(weight=x.weight.cpu()),
    ),
    "calibration keeps its keys on the host": (
        samples._DenseCache,
        "__init__",
        lambda *a: _BATCH(*a[:-1], a[-1].cpu()),
    ),
    "a kernel gets the host's mean": (Transform, "to", lambda x, device: replace(_MOVE(x, device), mean=x.mean)),
    "sampling draws on the host": (draw, "_draw", lambda *a: _DRAW(*a[:3], a[3].cpu(), *a[4:])),
    "swapping does not move the pages": (HostTier, "_gather", _gather_without_moving),
}


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_mix_up_is_caught(tiny_chat, monkeypatch, fault):
    monkeypatch.setattr(*PLANTED[fault])
    with pytest.raises((MixUpError, RequestError)) as caught:
        load_calibrate_step_sample_and_swap(tiny_chat, monkeypatch)
    assert isinstance(caught.value, MixUpError) or "MixUpError" in repr(caught.value.__cause__)


@pytest.mark.parametrize(
    "family", [x if x in ("gemma2", "gpt_oss") else pytest.param(x, marks=pytest.mark.post_merge) for x in FAMILIES]
)
@pytest.mark.parametrize("attention", ["TRTLLM", "VANILLA"])
def test_each_family_and_backend(tmp_path, family, attention):
    llm = load_tiny(save_family(tmp_path, family), cache={"dtype": "nvfp4"}, attn_backend=attention, **SMALL)
    assert all(len(each.outputs[0].token_ids) == 3 for each in llm.generate(random_prompts(70, 5), FEW))


@pytest.mark.parametrize("scheme", ["FP8", "W4A16", pytest.param("NVFP4", marks=pytest.mark.post_merge)])
def test_quantizing_and_serving_the_export(tmp_path, scheme):
    folder = save_family(tmp_path / "model", "mixtral")
    export = quantize(folder, tmp_path / "out", scheme=scheme, nsamples=2, seqlen=16, kv_cache_dtype="nvfp4")
    assert load_tiny(export, **SMALL).generate([5, 6, 7], FEW).finished


@pytest.fixture
def _no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("_no_collector")
@pytest.mark.parametrize("ending", ["shutdown", "del"])
def test_engines_in_turn_get_the_same_pool(tiny_llama, ending):
    pages, answers, free = [], [], torch.cuda.mem_get_info()[0]
    for _ in range(3):
        options = {"kv_cache_config": KvCacheConfig(dtype="nvfp4"), "enable_iter_perf_stats": True}
        llm = LLM(tiny_llama, skip_tokenizer_init=True, **options, **SMALL)
        answers += llm.generate([[5, 6], [7]], FEW)
        pages.append(llm.get_stats()[0]["kvCacheStats"]["maxNumBlocks"])
        assert torch.cuda.mem_get_info()[0] < 0.15 * free
        llm.shutdown() if ending == "shutdown" else (llm := None)
        wait_until(lambda: torch.cuda.mem_get_info()[0] == free, 10)
    assert len(set(pages)) == 1


def test_no_garbage_is_collected_during_a_capture():
    x, collecting = torch.zeros(2, device=GPU), []
    graph = runtime.GraphRecorder(0).record(lambda: collecting.append(gc.isenabled()) or x.add_(1))
    assert (collecting, gc.isenabled()) == ([True, False], True)
    graph.replay()
    assert x.tolist() == [3, 3]
