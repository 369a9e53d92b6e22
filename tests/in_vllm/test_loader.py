"""Quantizing through vLLM's loader, and loading our exports in vLLM."""

import re
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

from tensorrt_llm._torch.models.samples import run_samples
from tensorrt_llm.quantize import quantize
from tests.support.checkpoints import FAMILIES, PROMPT, WIDE, exact_logits, in_transformers
from tests.support.in_vllm import NEEDS_VLLM, TINY, in_vllm, isolated, prompt_logits
from tests.support.models import PROSE, kl, save_tiny, their_logits, transformers_model
from tests.support.server import save_tiny_chat

pytestmark = [*NEEDS_VLLM, pytest.mark.post_merge]
SCHEMES = ["W4A16", "W8A16", "MXFP8", "MXFP4", "NVFP4"]
NO_KERNEL = r"Failed to find a kernel|No \w+ MoE backend|no attribute 'cpu_gemm_wna16'"  # The last needs AVX-512.
QUICK = {"nsamples": 8, "seqlen": 64}


def save_source(folder, family):
    # With all experts chosen, rounding sends no token to another.
    settings = FAMILIES[family] | ({"num_experts_per_tok": 4} if family == "mixtral" else {})
    return save_tiny(save_tiny_chat(folder / "source"), family, vocab_size=264, **WIDE, **settings)


def export_all(source, folder, settings, through_vllm):
    return [
        quantize(source, folder / str(index), enable_vllm_loading=through_vllm, **QUICK, **options)
        for index, options in enumerate(settings)
    ]


def at_the_start_of_the_context(decoder, samples, *rest):
    """As vLLM reads them."""
    run_samples(decoder, samples._replace(spread=False), *rest)


def both_ways(source, folder, settings):
    ours = isolated(export_all, source, folder / "vllm", settings, True)
    with patch("tensorrt_llm.quantize.statistics.run_samples", at_the_start_of_the_context):
        return zip(settings, ours, export_all(source, folder / "direct", settings, False), strict=True)


def assert_same(ours, direct):
    assert (ours / "config.json").read_text() == (direct / "config.json").read_text()
    found, expected = (load_file(each / "model.safetensors") for each in (ours, direct))
    assert found.keys() == expected.keys()
    for name, tensor in found.items():
        if name.endswith(("input_global_scale", "input_scale", "k_scale", "v_scale")):
            torch.testing.assert_close(tensor, expected[name], rtol=0.05, atol=0)
        else:
            assert tensor.dtype == expected[name].dtype
            assert torch.equal(tensor.flatten().view(torch.uint8), expected[name].flatten().view(torch.uint8)), name


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_exports_equal_the_direct_ones_and_load(tmp_path, family):
    source = save_source(tmp_path, family)
    settings = [
        {"scheme": s, "disable_opt_rtn": nearest, "dataset": PROSE} for s in SCHEMES for nearest in (True, False)
    ]
    exact = their_logits(transformers_model(source), PROMPT)
    for options, ours, direct in both_ways(source, tmp_path, settings):
        logits = exact_logits(ours, PROMPT)
        assert kl(in_transformers(ours, PROMPT)[0], logits) < 0.002
        if options["disable_opt_rtn"]:
            assert_same(ours, direct)
        else:
            assert kl(exact, logits) == pytest.approx(kl(exact, exact_logits(direct, PROMPT)), rel=0.25)


@pytest.mark.parametrize("family", ["qwen2", "phi3", "gpt2", "granitemoe", "qwen2_moe"])
def test_other_families(tmp_path, family):
    options = {
        "scheme": "NVFP4",
        "format": "modelopt",
        "disable_opt_rtn": True,
        "kv_cache_dtype": "fp8",
        "dataset": PROSE,
    }
    ((_, ours, direct),) = both_ways(save_source(tmp_path, family), tmp_path, [options])
    assert_same(ours, direct)


def test_vllm_samples_its_own_text(tmp_path):
    source, options = save_source(tmp_path, "llama"), {"vllm_model_kwargs": {"max_num_seqs": 4}}
    searched, nearest = isolated(export_all, source, tmp_path, [options, {"disable_opt_rtn": True}], True)
    exact = their_logits(transformers_model(source), PROMPT)
    assert kl(exact, exact_logits(searched, PROMPT)) < kl(exact, exact_logits(nearest, PROMPT))


@pytest.mark.parametrize(
    ("family", "keywords", "message"),
    [
        ("llama", {"max_num_seq": 4}, "max_num_seqs"),
        ("llama", {"enforce_eager": False}, "sets enforce_eager"),
        ("gpt_oss", {}, "has biases, or a clamped"),
    ],
)
def test_refusals(tmp_path, family, keywords, message):
    with pytest.raises(ValueError, match=message):
        isolated(export_all, save_source(tmp_path, family), tmp_path, [{"vllm_model_kwargs": keywords}], True)
    assert [each.name for each in tmp_path.iterdir()] == ["source"]


def assert_loads_in_vllm(tmp_path, family, scheme):
    (folder,) = export_all(save_source(tmp_path, family), tmp_path, [{"scheme": scheme}], False)
    try:
        theirs = in_vllm(folder, prompt_logits, PROMPT, **TINY)
    except (ValueError, NotImplementedError, AttributeError) as error:
        if torch.cuda.is_available() or not re.search(NO_KERNEL, str(error)):
            raise
        pytest.skip(f"vLLM has no kernel for {scheme} on this CPU")
    ours = exact_logits(folder, PROMPT, device="cpu")
    assert kl(ours, theirs) < (0.01 if scheme.endswith("A16") else 0.4 * kl(ours, ours.roll(1, 0)))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_vllm_loads_a_dense_export(tmp_path, scheme):
    assert_loads_in_vllm(tmp_path, "llama", scheme)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_vllm_loads_exported_experts(tmp_path, scheme):
    assert_loads_in_vllm(tmp_path, "mixtral", scheme)
