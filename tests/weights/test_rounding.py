from dataclasses import replace

import pytest
import torch

from benchmarks.peers import run_peer
from tensorrt_llm.quantization.weights.formats import E2M1, WEIGHT_FORMATS
from tensorrt_llm.quantization.weights.rounding import quantize_weight
from tests.support.reference import relative_rms
from tests.support.weights import reference_matrix


def test_fp4_codes_and_scales_equal_torchaos(tmp_path):
    weights = [
        torch.randn(512, 1024).bfloat16() * 0.02,
        torch.randn(64, 256) * torch.logspace(-6, 2, 64)[:, None],
        torch.randint(-24, 25, (64, 256)) / 4 * (torch.arange(256) >= 32) + 0.0,  # Ties, and groups of zeros.
    ]
    jobs = [{"source": tmp_path / f"{i}.in", "output": tmp_path / f"{i}.out"} for i in range(len(weights))]
    for weight, job in zip(weights, jobs, strict=True):
        torch.save(weight, job["source"])
    run_peer("with_torchao", jobs)
    for weight, job in zip(weights, jobs, strict=True):
        for algo, (scales, codes) in torch.load(job["output"]).items():
            ours = quantize_weight(weight, WEIGHT_FORMATS[algo])
            assert torch.equal(ours.codes, codes), algo
            assert torch.equal(ours.scales.view(torch.uint8), scales), algo


def test_the_searchs_quick_rounding_gives_the_codes_values():
    x = torch.cat([torch.arange(-64, 65) / 8, torch.randn(10_000) * 3])
    assert torch.equal(E2M1.round(x), E2M1.decode(E2M1.encode(x)))


@pytest.mark.parametrize("algo", WEIGHT_FORMATS)
def test_the_search_never_does_worse_than_rounding_to_nearest(algo):
    weight, importance = torch.randn(150, 200), torch.rand(200) ** 4
    weight_format = WEIGHT_FORMATS[algo]
    nearest, searched = (reference_matrix(quantize_weight(weight, weight_format, each)) for each in (None, importance))
    assert relative_rms(nearest, weight.double()) < {"INT8": 0.01, "E4M3": 0.03}.get(weight_format.element.name, 0.13)
    errors = [float(((each - weight).square() * importance).sum()) for each in (nearest, searched)]
    assert errors[1] <= errors[0] * (0.95 if weight_format.element.bits == 4 else 1 + 1e-6)


@pytest.mark.parametrize("float_scales", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("algo", WEIGHT_FORMATS)
def test_zero_tiny_and_large_weights_stay_finite(algo, float_scales):
    weight_format = replace(WEIGHT_FORMATS[algo], group_size=WEIGHT_FORMATS[algo].group_size and 32)
    for size in (0.0, 1e-38, 1e-30, 1e4):
        weight = torch.randn(4, 64) * size * (torch.arange(64) < 33)
        for importance in (None, torch.ones(64), torch.zeros(64)):
            unpacked = quantize_weight(weight, weight_format, importance, float_scales=float_scales).unpack()
            assert (unpacked - weight).abs().max() <= weight.abs().max()
            assert not unpacked[:, 33:].any()
