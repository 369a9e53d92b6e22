"""Quantized weights on a GPU, emulated or with --gpu real."""

import logging
import re
from dataclasses import replace

import pytest
import torch

from tensorrt_llm._torch.kernels.cuda import runtime
from tensorrt_llm._torch.kernels.cuda.linear import WEIGHT_ONLY, ScaledGemm, UnpackingGemm, has_scaled_gemm
from tensorrt_llm.errors import GpuError
from tensorrt_llm.llmapi import CudaGraphConfig
from tensorrt_llm.quantization.weights.formats import WEIGHT_FORMATS
from tensorrt_llm.quantization.weights.rounding import quantize_weight, tensor_scale
from tensorrt_llm.quantize import quantize
from tests.support import targets
from tests.support.checkpoints import PROMPT, exact_logits
from tests.support.models import kl, load_tiny, our_logits
from tests.support.reference import relative_rms
from tests.support.weights import reference_matrix

FP8 = {"FP8", "FP8_PER_CHANNEL_PER_TOKEN"}
SCALED = {
    (8, 0): set(),
    (8, 6): set(),
    (8, 9): FP8,
    (9, 0): FP8 | {"FP8_BLOCK_SCALES"},
    (10, 0): FP8 | {"MXFP8", "MXFP4", "NVFP4"},
    (12, 0): FP8 | {"MXFP8", "NVFP4"},
}


def packed(algo, rows=144, columns=384):
    return quantize_weight(torch.randn(rows, columns) * torch.logspace(-2, 0, rows)[:, None], WEIGHT_FORMATS[algo])


@pytest.mark.parametrize("capability", SCALED, ids=str)
def test_which_formats_each_gpu_multiplies_scaled(monkeypatch, capability):
    monkeypatch.setattr(runtime, "capability", lambda index: capability)
    assert {algo for algo in WEIGHT_FORMATS if has_scaled_gemm(packed(algo), 0)} == SCALED[capability]
    weight = packed("FP8")
    assert not has_scaled_gemm(replace(weight, format=replace(weight.format, quantizes_inputs=False)), 0)
    assert not has_scaled_gemm(packed("FP8", rows=40), 0)
    monkeypatch.setenv("TLLM_WEIGHT_ONLY", "1")
    assert not has_scaled_gemm(weight, 0)


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("algo", WEIGHT_FORMATS)
def test_products_against_float64(gpu, algo, static):
    device, weight = torch.device(targets.active.device), packed(algo)
    x, bias = (torch.randn(2, 67, 384) * torch.logspace(-1, 1, 67)[:, None]).bfloat16(), torch.randn(144).bfloat16()
    expected = x.double() @ reference_matrix(weight).T + bias
    weight = replace(weight, input_scale=tensor_scale(weight.format, float(x.abs().max())) if static else None)
    weight, x, bias = weight.by_row(lambda each: each.to(device)), x.to(device), bias.to(device)
    assert relative_rms(UnpackingGemm(weight, bias)(x).cpu(), expected) < 0.005
    # The emulator has every kind of product.
    if has_scaled_gemm(weight, 0) if device.type == "cuda" else weight.format.quantizes_inputs:
        product = ScaledGemm(weight, bias)
        product.check()
        assert torch.equal(product.matrix(), weight.unpack())
        assert 0.01 < relative_rms(product(x).cpu(), expected) < (0.03 if weight.format.element.bits == 8 else 0.13)
        assert relative_rms(product(x[:1, :3]).cpu(), product(x)[:1, :3].double().cpu()) < 0.005
        assert product(x[:0]).shape == (0, 67, 144)


@pytest.mark.parametrize(("version", "scaling"), [("2.11.0+cu130", "TensorWise"), ("2.12.0", "RowWise")])
def test_fp8_on_sm_89_avoids_the_gemm_that_ignores_the_stream(gpu, monkeypatch, version, scaling):
    weight, x, device = packed("FP8_PER_CHANNEL_PER_TOKEN"), torch.randn(7, 384).bfloat16(), targets.active.device
    if not has_scaled_gemm(weight, 0):
        pytest.skip("this GPU has no scaled matmul")
    if scaling == "RowWise" and runtime.capability(0) == (8, 9) and torch.__version__ < "2.12":
        pytest.skip("this is the GPU and the torch that cannot")
    used, real = [], runtime.scaled_mm
    monkeypatch.setattr(runtime, "capability", lambda index: (8, 9))
    monkeypatch.setattr(
        runtime, "scaled_mm", lambda *args, **options: used.append(args[3].name) or real(*args, **options)
    )
    with monkeypatch.context() as patch:
        patch.setattr(torch, "__version__", torch.torch_version.TorchVersion(version))
        product = ScaledGemm(weight.by_row(lambda each: each.to(device)), None)
    assert relative_rms(product(x.to(device)).cpu(), x.double() @ reference_matrix(weight).T) < 0.03
    assert used == [scaling]


@pytest.mark.parametrize("weight_only", ["0", "1"])
@pytest.mark.parametrize("name", ["llama-FP8", "llama-NVFP4", "llama-W4A16", "mixtral-FP8", "mixtral-MXFP4"])
def test_generating_agrees_with_the_cpu(gpu, sources, tmp_path, name, weight_only, monkeypatch, caplog):
    family, scheme = name.split("-")
    with monkeypatch.context() as patch:
        patch.setattr(runtime, "gpu_index", lambda device: None)
        folder = quantize(sources / family, tmp_path / "out", scheme=scheme, nsamples=8, seqlen=32, device="cpu")
    monkeypatch.setenv(WEIGHT_ONLY, weight_only)
    with caplog.at_level(logging.INFO, "tensorrt_llm"):
        options = {"max_num_tokens": 32, "max_batch_size": 2, "cuda_graph_config": CudaGraphConfig(batch_sizes=[1])}
        ((token_ids, logits),) = our_logits(load_tiny(folder, "float32", {"dtype": "float16"}, **options), [PROMPT], 4)
    scaled = weight_only == "0" and scheme in SCALED.get(runtime.capability(0), SCALED[10, 0])
    assert ("with activations quantized too" in caplog.text) == scaled
    assert scaled or re.search("activations (are )?not quantized", caplog.text)
    monkeypatch.setattr(runtime, "gpu_index", lambda device: None)
    exact = exact_logits(folder, token_ids, device="cpu")
    assert kl(exact, logits) < (0.2 * kl(exact, exact.roll(1, 0)) if scaled else 0.002)


@pytest.mark.parametrize(
    ("fault", "message"),
    [(lambda out: out.roll(1, 1), "gives wrong results"), (lambda out: out.view(-1, 7), "fails on FP8 weights")],
)
def test_a_scaled_product_that_fails_its_check_stops_the_load(gpu, monkeypatch, fault, message):
    weight, real = packed("FP8").by_row(lambda each: each.to(targets.active.device)), runtime.scaled_mm
    if not has_scaled_gemm(weight, 0):
        pytest.skip("this GPU has no scaled matmul")
    monkeypatch.setattr(runtime, "scaled_mm", lambda *args, **options: fault(real(*args, **options)))
    with pytest.raises(GpuError, match=f"{message}.*{WEIGHT_ONLY}=1"):
        ScaledGemm(weight, None).check()
