"""Our exports, loaded in vLLM."""

from unittest.mock import patch

import pytest
import torch

from tensorrt_llm.quantize import quantize
from tests.support.checkpoints import PROMPT, algos_of, exact_logits
from tests.support.in_vllm import NEEDS_VLLM, TINY, isolated, prompt_logits, save_source, with_llm
from tests.support.models import kl, load_tiny, their_logits, transformers_model

pytestmark = [*NEEDS_VLLM, pytest.mark.post_merge]
SCHEMES = ["W4A16", "W8A16", "MXFP8", "MXFP4", "NVFP4"]
RECIPES = [
    "W4A16 --nsamples 128",
    "NVFP4 --disable_opt_rtn --nsamples 128",
    "W4A16 --disable_opt_rtn",
    "MXFP4 --disable_opt_rtn",
    "MXFP8 --disable_opt_rtn",
]
ON_GPU = torch.cuda.is_available()
NEED_A_GPU = {("qwen3_moe", "MXFP4"), ("qwen3_moe", "W8A16")}  # vLLM has no emulation for these.


def with_and_without_rounded_inputs(llm):
    from vllm.model_executor.layers.quantization.utils import nvfp4_emulation_utils

    as_served = prompt_logits(llm, PROMPT)
    with patch.object(nvfp4_emulation_utils, "ref_nvfp4_quant_dequant", side_effect=lambda x, *_, **__: x) as rounding:
        return as_served, prompt_logits(llm, PROMPT), rounding.called


def logits_in_vllm(folder):
    if not ON_GPU:
        from tests.support import vllm_emulation

        vllm_emulation.install()
    return with_llm(folder, TINY | {"enable_prefix_caching": False}, with_and_without_rounded_inputs)


def assert_gives_our_logits(folder, scheme, record_property):
    as_served, weights_only, rounds_inputs = isolated(logits_in_vllm, folder)
    ours = exact_logits(folder, PROMPT, device="cpu")
    record_property("kl", (kl(ours, as_served), kl(ours, weights_only)))
    assert kl(ours, as_served) < 0.4 * kl(ours, ours.roll(1, 0))
    if scheme.endswith("A16") or not ON_GPU:  # A GPU's kernels round the inputs of the other formats.
        assert rounds_inputs == (scheme == "NVFP4")
        assert kl(ours, weights_only) < 0.01


def assert_loads_in_vllm(tmp_path, family, scheme, record_property):
    if (family, scheme) in NEED_A_GPU and not ON_GPU:
        pytest.skip(f"vLLM runs {scheme} experts only on a GPU")
    folder = quantize(save_source(tmp_path, family), tmp_path / "out", scheme=scheme, nsamples=8, seqlen=64)
    assert_gives_our_logits(folder, scheme, record_property)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_vllm_loads_a_dense_export(tmp_path, scheme, record_property):
    assert_loads_in_vllm(tmp_path, "qwen3", scheme, record_property)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_vllm_loads_exported_experts(tmp_path, scheme, record_property):
    assert_loads_in_vllm(tmp_path, "qwen3_moe", scheme, record_property)


def run_command(*flags):
    from tensorrt_llm.commands.quantize import main

    main(list(map(str, flags)), standalone_mode=False)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_the_command_exports_qwen3_through_vllm(tmp_path, family, recipe, record_property):
    source, folder, scheme = save_source(tmp_path, family), tmp_path / "out", recipe.split()[0]
    flags = f"--format llm_compressor --enable_vllm_loading --iters 0 --scheme {recipe}".split()
    isolated(run_command, "--model", source, "--output_dir", folder, *flags)
    assert algos_of(load_tiny(folder)) == {scheme}
    exact = their_logits(transformers_model(source), PROMPT)
    assert kl(exact, exact_logits(folder, PROMPT)) < 0.4 * kl(exact, exact.roll(1, 0))
    if ON_GPU or (family, scheme) not in NEED_A_GPU:
        assert_gives_our_logits(folder, scheme, record_property)
