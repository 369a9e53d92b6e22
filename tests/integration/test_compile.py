"""`torch_compile_config`: one graph for all batches and lengths, which computes what the eager model does."""

import logging
from contextlib import contextmanager

import pytest
import torch
from torch._dynamo.utils import counters

from tensorrt_llm import LLM, KvCacheConfig, SamplingParams
from tensorrt_llm._torch.models import families
from tensorrt_llm.evaluate import KvLoss
from tensorrt_llm.llmapi import CudaGraphConfig, TorchCompileConfig
from tensorrt_llm.quantize import quantize
from tests.support import models
from tests.support.checkpoints import WIDE
from tests.support.models import FAMILIES, joined, kl, load_tiny, our_logits, random_prompts, save_family, save_tiny

LONG = pytest.mark.post_merge
INDUCTOR = pytest.mark.parametrize("inductor", [False, pytest.param(True, marks=LONG)], ids=["traced", "inductor"])
SCHEMES = ["W4A16", "W8A16", "MXFP8", "MXFP4", "NVFP4", "FP8"]


def sample(names, *in_every_run):
    return [pytest.param(name, marks=[] if name in in_every_run else [LONG]) for name in names]


@contextmanager
def one_graph(inductor=False):
    """Gives the option for one LLM, and checks that all which it then does is served by one graph."""
    counters.clear()
    yield {"torch_compile_config": TorchCompileConfig(enable_inductor=inductor)}
    assert (counters["stats"]["unique_graphs"], dict(counters["graph_break"])) == (1, {})


def every_batch_size(llm):
    """Steps of 32 sequences down to 1, and prompts from one token to several chunks."""
    params = [SamplingParams(max_tokens=count, ignore_eos=True) for count in range(2, 34)]
    llm.generate(random_prompts(*[2] * 32), params)
    assert {each["inflightBatchingStats"]["numGenRequests"] for each in llm.get_stats()} >= set(range(1, 33))
    for prompt in random_prompts(1, 2, 3, 65, 200):
        llm.generate(prompt, SamplingParams(max_tokens=2))


def logits_of(llm, prompts):
    """Of the batch, then of its first prompt alone, whose steps have one token."""
    return joined(our_logits(llm, prompts, 4) + our_logits(llm, prompts[:1], 3))


@pytest.mark.parametrize("inductor", [False, True], ids=["traced", "inductor"])
@pytest.mark.parametrize("model", sample(["tiny", models.SMOL], "tiny"))
def test_one_graph_serves_every_batch_and_length(tiny_llama, model, inductor, record_property):
    options = {"dtype": "float32", "skip_tokenizer_init": True, "max_num_tokens": 64, "enable_iter_perf_stats": True}
    model, prompts = tiny_llama if model == "tiny" else model, random_prompts(150, 1, 33)
    with one_graph(inductor) as compiled:
        llm = LLM(model, **options, **compiled)
        assert counters["stats"]["unique_graphs"] == 1
        assert llm.engine.runner.capture is not None
        every_batch_size(llm)
        difference = (logits_of(llm, prompts) - logits_of(LLM(model, **options), prompts)).abs().max()
    record_property("difference", float(difference))
    assert difference < 1e-3


@INDUCTOR
@pytest.mark.parametrize("cache", sample(["bfloat16", "fp8", "fp8_dynamic", "nvfp4"], "nvfp4"))
def test_every_cache_format(tiny_llama, cache, inductor):
    prompts = random_prompts(300, 300)
    exact, eager = (load_tiny(tiny_llama, cache={"dtype": each}, max_num_tokens=64) for each in ("float32", cache))
    with one_graph(inductor) as compiled:
        llms = exact, eager, load_tiny(tiny_llama, cache={"dtype": cache}, max_num_tokens=64, **compiled)
        exact, eager, ours = (joined(our_logits(llm, prompts)) for llm in llms)
        decoded = llms[-1].generate(random_prompts(3, 40), SamplingParams(ignore_eos=True))
    assert kl(exact, ours) == pytest.approx(kl(exact, eager), rel=0.1)
    assert [each.outputs[0].length for each in decoded] == [32, 32]


@LONG
@pytest.mark.parametrize("inductor", [False, True], ids=["traced", "inductor"])
def test_a_real_model_loses_the_same_on_a_quantized_cache(inductor, record_property):
    task, options = (
        KvLoss(models.PROSE, windows=1),
        {"kv_cache_config": KvCacheConfig(dtype="nvfp4", recipe="calibrated")},
    )
    eager = task.compare(models.SMOL, **options).caches["nvfp4"]["kl"]
    with one_graph(inductor) as compiled:
        ours = task.compare(models.SMOL, **options, **compiled).caches["nvfp4"]["kl"]
    record_property("kl", f"{eager} eager, {ours} compiled")
    assert eager.low < ours.value < eager.high


@INDUCTOR
@pytest.mark.parametrize("scheme", sample(SCHEMES, "NVFP4"))
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_every_weight_format(tmp_path, family, scheme, inductor):
    source = save_tiny(tmp_path / "source", family, **WIDE)
    folder, prompts = quantize(source, tmp_path / "out", scheme=scheme, nsamples=2, seqlen=16), random_prompts(70, 1)
    with one_graph(inductor) as compiled:
        ours = logits_of(load_tiny(folder, "float32", **compiled), prompts)
    torch.testing.assert_close(ours, logits_of(load_tiny(folder, "float32"), prompts), atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", sample(FAMILIES, "gpt_neox", "gemma2", "granite_moe"))
@pytest.mark.parametrize("dtype", sample(["bfloat16", "float32"], "bfloat16"))
def test_every_family(tmp_path, family, dtype):
    folder, prompts = save_family(tmp_path, family), random_prompts(130, 1)
    with one_graph() as compiled:
        llms = load_tiny(folder, dtype, **compiled), load_tiny(folder, dtype)
        ours, eager = (logits_of(llm, prompts) for llm in llms)
    torch.testing.assert_close(ours, eager, atol=1e-3, rtol=0)
    assert type(llms[0].engine.runner.capture) is type(llms[1].engine.runner.capture)


@LONG
@pytest.mark.parametrize("family", ["llama3", "qwen2", "qwen3", "mistral", "phi3", "smollm3", "gemma2", "gemma3"])
def test_lowered_blocks_round_less_than_transformers_layers(tmp_path, family, monkeypatch):
    folder, prompts = save_family(tmp_path, family), random_prompts(130, 130)
    llms = [load_tiny(folder, "float32"), load_tiny(folder, "bfloat16")]
    monkeypatch.delitem(families.FAMILIES, FAMILIES[family][0])
    exact, lowered, theirs = (joined(our_logits(llm, prompts)) for llm in (*llms, load_tiny(folder, "bfloat16")))
    assert (lowered - exact).norm() < (theirs - exact).norm()


def test_cuda_graphs_record_the_compiled_step(gpu, tiny_llama):
    options = {"max_num_tokens": 64, "max_batch_size": 4, "cuda_graph_config": CudaGraphConfig(batch_sizes=[1, 2])}
    prompts = random_prompts(70, 5)
    with one_graph() as compiled:
        ours = logits_of(load_tiny(tiny_llama, "float16", **options, **compiled), prompts)
    assert kl(logits_of(load_tiny(tiny_llama, "float16", **options), prompts), ours) < 1e-6


@pytest.mark.post_merge
def test_what_cannot_be_traced_is_refused_unless_the_graph_may_break(tiny_llama, monkeypatch, caplog):
    monkeypatch.delitem(families.FAMILIES, "llama")
    monkeypatch.setattr(torch.nn.Embedding, "forward", lambda self, x: self.weight[x if x.sum() > -1 else -x])
    with pytest.raises(ValueError, match="torch cannot compile this model; set enable_fullgraph=False"):
        load_tiny(tiny_llama, torch_compile_config=TorchCompileConfig())
    config, prompts = {"enable_fullgraph": False, "enable_piecewise_cuda_graph": True}, random_prompts(9)
    with caplog.at_level(logging.INFO, "tensorrt_llm"):
        ours = logits_of(load_tiny(tiny_llama, torch_compile_config=config), prompts)
    torch.testing.assert_close(ours, logits_of(load_tiny(tiny_llama), prompts))
    assert "no effect here: enable_piecewise_cuda_graph" in caplog.text
