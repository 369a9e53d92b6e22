"""Quantizing through vLLM's loader."""

import os
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

from tensorrt_llm._torch.calibration.samples import run_samples
from tensorrt_llm.quantize import quantize
from tests.support.checkpoints import PROMPT, exact_logits, in_transformers
from tests.support.in_vllm import NEEDS_VLLM, isolated, save_source
from tests.support.models import PROSE, kl, their_logits, transformers_model

pytestmark = [*NEEDS_VLLM, pytest.mark.post_merge]
SCHEMES = ["W4A16", "W8A16", "MXFP8", "MXFP4", "NVFP4"]
QUICK = {"nsamples": 8, "seqlen": 64}
NEAREST = {"disable_opt_rtn": True}


def export_all(source, folder, settings, through_vllm):
    return [
        quantize(source, folder / str(index), enable_vllm_loading=through_vllm, **QUICK | options)
        for index, options in enumerate(settings)
    ]


@contextmanager
def reading_as_vllm_does():
    """All samples begin at position 0."""

    def read(decoder, samples, *rest):
        run_samples(decoder, samples._replace(spread=False), *rest)

    with patch("tensorrt_llm.exporter.statistics.run_samples", side_effect=read) as patched:
        yield
    assert patched.called


def both_ways(source, folder, settings):
    ours = isolated(export_all, source, folder / "vllm", settings, True)
    with reading_as_vllm_does():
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
        if (family, options["scheme"]) != ("mixtral", "MXFP8"):  # transformers refuses those.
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
    searched, nearest = isolated(export_all, source, tmp_path, [options, NEAREST], True)
    exact = their_logits(transformers_model(source), PROMPT)
    assert kl(exact, exact_logits(searched, PROMPT)) < kl(exact, exact_logits(nearest, PROMPT))


def export_and_then_go_without_vllm(source, folder, options):
    exports = export_all(source, folder / "vllm", [options], True)
    export_all(source, folder / "afterwards", [NEAREST], False)
    return exports


@pytest.mark.parametrize("family", ["smollm3", "gpt_neox", "olmo2"])
def test_families_that_vllm_serves_with_transformers_classes(tmp_path, family):
    source = save_source(tmp_path, family)
    options = {"scheme": "NVFP4", "disable_opt_rtn": True, "kv_cache_dtype": "fp8", "dataset": PROSE}
    (ours,) = isolated(export_and_then_go_without_vllm, source, tmp_path, options)
    with reading_as_vllm_does():
        assert_same(ours, *export_all(source, tmp_path / "direct", [options], False))


def test_samples_that_vllm_prefills_in_chunks(tmp_path):
    settings = {
        "scheme": "FP8",
        "dataset": PROSE,
        "seqlen": 200,
        "vllm_model_kwargs": {"max_num_batched_tokens": 150, "max_num_seqs": 4},
    }
    source = save_source(tmp_path, "llama")
    whole = settings | {"vllm_model_kwargs": {"max_num_seqs": 1}}
    assert_same(*isolated(export_all, source, tmp_path, [settings, whole], True))


def export_with_output_to(log, *arguments):
    with log.open("w") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    export_all(*arguments)


def test_a_run_logs_no_traceback(tmp_path):
    isolated(export_with_output_to, log := tmp_path / "log", save_source(tmp_path, "llama"), tmp_path, [NEAREST], True)
    assert "Loading weights took" in log.read_text()
    assert "Traceback" not in log.read_text()


def test_the_models_own_dtype_is_taken(tmp_path):
    settings = [NEAREST | {"vllm_model_kwargs": {"dtype": dtype}} for dtype in ("bfloat16", "auto")]
    assert_same(*isolated(export_all, save_source(tmp_path, "llama"), tmp_path, settings, True))


@pytest.mark.parametrize(
    ("family", "keywords", "message"),
    [
        ("llama", {"max_num_seq": 4}, "max_num_seqs"),
        ("llama", {"enforce_eager": False}, "sets enforce_eager"),
        ("llama", {"dtype": "float16"}, "sets dtype, but quantizing needs it to be torch.bfloat16"),
        ("llama", {"load_format": "dummy"}, "'dummy', which does not read the model's own weights"),
        ("llama", {"hf_overrides": {"rms_norm_eps": 1e-3}}, "sets hf_overrides"),
        ("gpt_oss", {}, "has biases, or a clamped"),
    ],
)
def test_refusals(tmp_path, family, keywords, message):
    with pytest.raises(ValueError, match=message):
        isolated(export_all, save_source(tmp_path, family), tmp_path, [{"vllm_model_kwargs": keywords}], True)
    assert [each.name for each in tmp_path.iterdir()] == ["source"]
