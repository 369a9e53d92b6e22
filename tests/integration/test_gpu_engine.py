"""`LLM` on the CUDA kernels, emulated or with --gpu real, against the CPU's."""

import logging

import pytest
import torch

from tensorrt_llm import SamplingParams
from tensorrt_llm._torch.kernels.cuda import runtime
from tensorrt_llm._torch.models import families
from tensorrt_llm._torch.runner.buffers import PlanBuffers
from tensorrt_llm.llmapi import CudaGraphConfig
from tests.support import emulator, targets
from tests.support.models import (
    FAMILIES,
    joined,
    kl,
    load_tiny,
    our_logits,
    random_prompts,
    save_family,
    their_logits,
    transformers_model,
)

GRAPHS = CudaGraphConfig(batch_sizes=[1, 4], enable_padding=True)


def load(folder, cache, dtype="float32", **options):
    options = {"max_num_tokens": 64, "max_batch_size": 4, "cuda_graph_config": GRAPHS} | options
    return load_tiny(folder, dtype, {"dtype": cache} if isinstance(cache, str) else cache, **options)


def loss_against_the_cpu(folder, cache, results, dtype="float32"):
    """The CPU reads the same tokens, so that one different choice cannot lead the two apart."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runtime, "gpu_index", lambda device: None)
        expected = our_logits(load(folder, cache, dtype, device="cpu"), [token_ids for token_ids, _ in results])
    return kl(*(joined(each) for each in (expected, results)))


@pytest.fixture
def replays(monkeypatch):
    """The batch sizes that graphs have served."""
    sizes, load = [], PlanBuffers.load_fixed

    def note(buffers, plan, size):
        if runtime.gpu_index(runtime.default_device()) is not None:  # Not the CPU, which gives the expected logits.
            sizes.append(len(plan.table_rows))
        load(buffers, plan, size)

    monkeypatch.setattr(PlanBuffers, "load_fixed", note)
    return sizes


@pytest.mark.parametrize("kind", ["float16", "fp8", "fp8_dynamic", "nvfp4"])
def test_generating_agrees_with_the_cpu(gpu, tiny_llama, kind, replays, record_property):
    results = our_logits(load(tiny_llama, kind), random_prompts(90, 1, 33), 8)
    record_property("kl", loss := loss_against_the_cpu(tiny_llama, kind, results))
    # Where rounding tips a code, the two differ by a little of the format's own loss.
    assert loss < (1e-5 if kind == "float16" else loss_against_the_cpu(tiny_llama, "float32", results) / 10)
    assert 3 in replays


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_agrees_with_the_cpu(gpu, family, tmp_path, replays, caplog):
    folder = save_family(tmp_path, family)
    with caplog.at_level(logging.INFO, "tensorrt_llm"):
        results = our_logits(load(folder, "float16"), random_prompts(110, 5), 4)
    assert loss_against_the_cpu(folder, "float16", results) < 1e-4
    assert bool(replays) == (family != "phimoe") != ("without CUDA graphs, since the experts" in caplog.text)


def test_graphs_change_no_sampled_answer(gpu, tiny_llama, replays):
    prompts = random_prompts(20, 7, 40)
    params = [SamplingParams(max_tokens=n, temperature=0.8, top_p=0.9, seed=n, ignore_eos=True) for n in (3, 9, 6)]
    answers = []
    for graphs in (None, CudaGraphConfig(batch_sizes=[2])):
        results = load(tiny_llama, "fp8", cuda_graph_config=graphs, max_num_tokens=128).generate(prompts, params)
        answers.append([each.outputs[0].token_ids for each in results])
    assert answers[0] == answers[1]
    assert replays == [2] * 3  # Without padding, only the steps of exactly that size.


def test_steps_overlap_unless_that_is_disabled(gpu, tiny_llama, monkeypatch):
    prompts, params, results = random_prompts(20, 70), SamplingParams(max_tokens=6, logprobs=1, ignore_eos=True), []
    kept, keep = [], PlanBuffers.keep_sampled
    monkeypatch.setattr(PlanBuffers, "keep_sampled", lambda *args: kept.append(True) or keep(*args))
    for disabled in (True, False):
        results.append(load(tiny_llama, "nvfp4", disable_overlap_scheduler=disabled).generate(prompts, params))
        assert bool(kept) != disabled
    assert all(a.outputs[0].logprobs == b.outputs[0].logprobs for a, b in zip(*results, strict=True))


def test_by_default_a_batch_between_two_sizes_is_padded_to_a_graph(gpu, tiny_llama, replays):
    llm = load_tiny(tiny_llama, "float32", {"dtype": "float16"}, max_batch_size=40, max_num_tokens=128)
    llm.generate(random_prompts(*[2] * 35), SamplingParams(max_tokens=2, ignore_eos=True))
    assert replays == [35]
    assert llm.args.cuda_graph_config.max_batch_size >= 256


def test_the_load_log_and_the_default_dtype(gpu, tiny_llama, caplog):
    with caplog.at_level(logging.INFO, "tensorrt_llm"):
        llm = load(tiny_llama, "auto", "auto")
    assert (llm.args.dtype, llm.args.kv_cache_config.dtype) == ("float16", "float16")
    assert "verified by emulation and have not yet been run on hardware" in caplog.text
    assert len(llm.generate([5, 6, 7], SamplingParams(max_tokens=3, ignore_eos=True)).outputs[0].token_ids) == 3
    with pytest.raises(ValueError, match="no float32 cache"):
        load(tiny_llama, "auto", "float32")


def test_the_pool_takes_its_share_of_what_the_largest_step_leaves(gpu, tiny_llama):
    if not targets.active.emulated_gpu:
        pytest.skip("a real GPU's free memory is not known")
    cache = {"dtype": "float16", "free_gpu_memory_fraction": 0.01}
    llm = load(tiny_llama, cache, enable_iter_perf_stats=True)
    llm.generate([5], SamplingParams(max_tokens=1))
    page_bytes = 32 * 512
    expected = int(0.01 * (emulator.FREE_BYTES - emulator.WORKING_BYTES)) // page_bytes
    assert llm.get_stats()[0]["kvCacheStats"]["maxNumBlocks"] == expected


def test_a_model_that_no_graph_can_record(gpu, tiny_llama, monkeypatch):
    if not targets.active.emulated_gpu:
        pytest.skip("a failed recording may leave a real GPU's allocator unusable")
    monkeypatch.delitem(families.FAMILIES, "llama")
    monkeypatch.setattr(torch.nn.Embedding, "forward", lambda self, ids: self.weight[ids.clamp(0, int(ids.max()))])
    with pytest.raises(RuntimeError, match="cannot be recorded; pass cuda_graph_config=None"):
        load(tiny_llama, "float16")
    assert load(tiny_llama, "float16", cuda_graph_config=None).generate([5]).finished


def test_reuse_windows_forks_and_the_host_tier_agree_with_transformers(gpu, tmp_path):
    folder, prompts = save_family(tmp_path, "gemma2"), random_prompts(150, 150)
    llm = load(folder, {"dtype": "float16", "max_tokens": 224, "host_cache_size": 2**20})
    params = SamplingParams(max_tokens=14, n=3, temperature=1, seed=0, ignore_eos=True, return_generation_logits=True)
    result = [llm.generate(prompt, params) for prompt in (*prompts, prompts[0])][-1]
    assert result.cached_tokens == 128
    model = transformers_model(folder)
    for answer in result.outputs:
        assert kl(their_logits(model, prompts[0] + answer.token_ids[:-1])[149:], answer.generation_logits) < 1e-4
