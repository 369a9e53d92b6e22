"""The CPU's integer GEMM, against float64 on the same bytes."""

from dataclasses import replace

import pytest
import torch

from tensorrt_llm._torch.kernels.cpu.packed_linear import TiledWeights
from tensorrt_llm.quantization.checkpoint import ggml
from tensorrt_llm.quantization.checkpoint.shards import Shards
from tensorrt_llm.quantization.weights.formats import WEIGHT_FORMATS
from tests.support.gguf_files import dequantized, random_blocks
from tests.support.reference import relative_rms
from tests.support.weights import random_packed, reference_matrix

W4A16, HEAD = WEIGHT_FORMATS["W4A16"], replace(WEIGHT_FORMATS["W8A16"], quantizes_inputs=True)
FORMATS = {
    "W4A16": W4A16,
    "W4A16-zero-points": replace(W4A16, group_size=48, has_zero_point=True),
    "W4A16-groups-of-32": replace(W4A16, group_size=32, has_zero_point=True),
    "MXFP4": WEIGHT_FORMATS["MXFP4"],
    "NVFP4": WEIGHT_FORMATS["NVFP4"],
    "INT8-head": HEAD,
    "INT8-head-zero-points": replace(HEAD, group_size=32, has_zero_point=True),
}
FLOAT16_ROUNDING = 3e-4


def on_the_grid(tokens, columns):
    """Inputs that int8 holds exactly, whether 16, 32 or 64 of them share a scale."""
    x = torch.randint(-127, 128, (tokens, columns)).float()
    x[:, 5::16] = x[:, 5::16].sign().add(0.5).sign() * 127
    return x * 2.0 ** torch.randint(-12, -6, (tokens, 1))


def check_exact(product, x, matrix):
    assert relative_rms(product(x.half()), x.double() @ matrix.double().T) < FLOAT16_ROUNDING, x.shape


@pytest.mark.parametrize("name", FORMATS)
def test_only_the_rounding_of_the_inputs_is_lost(cpu_kernels, name):
    for tokens, columns, rows in [(1, 576, 70), (2, 96, 32), (3, 16, 33), (7, 1152, 40), (203, 192, 9), (11, 64, 65)]:
        weight = random_packed(FORMATS[name], rows, columns)
        check_exact(TiledWeights([weight], None), on_the_grid(tokens, columns), reference_matrix(weight))


@pytest.mark.parametrize("kind", ggml.TYPES)
def test_ggufs_types(cpu_kernels, kind):
    raw = random_blocks(kind, 41, 768)
    weight = ggml.read_weight(Shards.holding({"it.weight": raw}, {}), "it", ggml.TYPES[kind].format, 41, 768)
    for tokens in (1, 2, 13):
        check_exact(TiledWeights([weight], None), on_the_grid(tokens, 768), dequantized(raw, kind))


@pytest.mark.parametrize("name", [*FORMATS, *ggml.TYPES])
def test_the_largest_products_do_not_overflow(cpu_kernels, name):
    if name in FORMATS:
        weight = random_packed(FORMATS[name], 256, 256)
    else:
        shards = Shards.holding({"it.weight": random_blocks(name, 256, 256)}, {})
        weight = ggml.read_weight(shards, "it", ggml.TYPES[name].format, 256, 256)
    weight.codes[:] = torch.arange(256)[:, None]
    signs = torch.stack([torch.ones(256), -torch.ones(256), 1 - 2.0 * (torch.arange(256) % 8 < 4)])
    for x in (signs, signs[:1], signs[1:2]):
        check_exact(TiledWeights([weight], None), x * 127 / 4096, weight.unpack())


@pytest.mark.parametrize("tokens", [1, 5])
def test_an_outlier_coarsens_only_its_own_block_and_token(cpu_kernels, tokens):
    weight = random_packed(W4A16, 64, 1024)
    weight.codes[:, :32] = 0
    x = torch.randn(tokens, 1024).bfloat16()
    x[0, 9] = 3000
    product = TiledWeights([weight], None)
    assert 3e-3 < relative_rms(product(x), x.double() @ reference_matrix(weight).T) < 1e-2
    for bad in (torch.nan, torch.inf):
        x[0, 700] = bad
        assert product(x).isfinite().sum(1).tolist() == [0, *[64] * (tokens - 1)]
    assert not product(torch.zeros_like(x)).any()


def test_experts(cpu_kernels):
    counts = torch.tensor([0, 1, 50, 0, 3, 1, 2, 0])
    weights, x = [random_packed(W4A16, 40, 256) for _ in counts], on_the_grid(int(counts.sum()), 256)
    parts = zip(x.double().split(counts.tolist()), weights, strict=True)
    expected = torch.cat([rows @ reference_matrix(weight).T for rows, weight in parts])
    assert relative_rms(TiledWeights(weights, None)(x.half(), counts.cumsum(0)), expected) < FLOAT16_ROUNDING


@pytest.mark.parametrize(
    ("weight_format", "dtype", "weight_only", "is_rounded"),
    [
        (W4A16, torch.float16, "0", True),
        (W4A16, torch.float16, "1", False),
        (W4A16, torch.float32, "0", False),
        (HEAD, torch.float16, "0", True),
        (WEIGHT_FORMATS["W8A16"], torch.float16, "0", False),
        (WEIGHT_FORMATS["FP8"], torch.float16, "0", False),
    ],
)
def test_when_inputs_are_rounded(monkeypatch, weight_format, dtype, weight_only, is_rounded):
    monkeypatch.setenv("TLLM_WEIGHT_ONLY", weight_only)
    weight, x = random_packed(weight_format, 64, 256), torch.randn(4, 256).to(dtype)
    error = relative_rms(TiledWeights([weight], None)(x), x.double() @ reference_matrix(weight).T)
    assert (error > 2e-3) == is_rounded
