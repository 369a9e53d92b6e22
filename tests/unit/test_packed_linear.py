"""The CPU's product on packed weights, against float64 on the same bytes."""

from dataclasses import replace

import pytest
import torch

from tensorrt_llm._torch.kernels.cpu.packed_linear import TiledWeights
from tensorrt_llm.quantization.checkpoint import ggml
from tensorrt_llm.quantization.checkpoint.shards import Shards
from tensorrt_llm.quantization.weights.formats import WEIGHT_FORMATS
from tensorrt_llm.quantization.weights.reordering import some_inputs, sorted_by_group
from tests.support.gguf_files import dequantized, random_blocks
from tests.support.reference import relative_rms
from tests.support.weights import code_values, random_packed, reference_matrix

FORMATS = {str(algo): each for algo, each in WEIGHT_FORMATS.items()} | {
    "W4A16-zero-points": replace(WEIGHT_FORMATS["W4A16"], group_size=48, has_zero_point=True),
    "W4A16-groups-of-24": replace(WEIGHT_FORMATS["W4A16"], group_size=24),
    "W8A16-zero-points": replace(WEIGHT_FORMATS["W8A16"], group_size=64, has_zero_point=True),
}
DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def tolerance(weight, tokens):
    """One token's inputs to 4-bit weights are rounded to 16 bits."""
    return 3e-5 if tokens == 1 and weight.format.element.bits == 4 else 2e-6


@pytest.mark.parametrize("name", FORMATS)
def test_against_float64(cpu_kernels, name, monkeypatch):
    monkeypatch.setenv("TLLM_WEIGHT_ONLY", "1")
    shapes = [
        (1, 8, 1),
        (1, 417, 70),
        (2, 256, 32),
        (7, 130, 33),
        (49, 300, 5),
        (800, 16, 65),
        (1, 96, 700),
        (3, 40, 40),
    ]
    shapes += [(1, 64, 9), (1, 272, 33)]
    for index, (tokens, columns, rows) in enumerate(shapes):
        dtype = DTYPES[index % 3]
        weight = random_packed(FORMATS[name], rows, columns, DTYPES[index // 2 % 3])
        x, bias = torch.randn(1, tokens, columns).to(dtype), torch.randn(1, rows) if index % 2 else None
        expected = x.double() @ reference_matrix(weight).T + (0 if bias is None else bias.double())
        out = TiledWeights([weight], bias)(x)
        assert out.dtype == dtype
        assert relative_rms(out, expected) < max(torch.finfo(dtype).eps / 2, tolerance(weight, tokens)), (
            tokens,
            columns,
            rows,
        )


@pytest.mark.parametrize("name", ["W4A16-zero-points", "NVFP4", "FP8"])
def test_each_expert_multiplies_its_own_tokens(cpu_kernels, name):
    counts = torch.tensor([0, 1, 50, 0, 3, *[1] * 20, 0])
    weights = [random_packed(FORMATS[name], 40, 48) for _ in counts]
    x, bias = torch.randn(int(counts.sum()), 48), torch.randn(len(counts), 40)
    parts = zip(x.double().split(counts.tolist()), weights, bias, strict=True)
    expected = torch.cat([rows @ reference_matrix(weight).T + offset for rows, weight, offset in parts])
    assert relative_rms(TiledWeights(weights, bias)(x, counts.cumsum(0)), expected) < tolerance(weights[0], 1)


@pytest.mark.parametrize("name", FORMATS)
def test_unpacking_gives_the_same_matrix_before_and_after_tiling(name):
    weight = random_packed(FORMATS[name], 37, 203)
    torch.testing.assert_close(weight.unpack(), reference_matrix(weight).float())
    assert torch.equal(TiledWeights([weight], None).matrix(), weight.unpack())


@pytest.mark.parametrize("name", ["W4A16", "MXFP4"])
def test_one_tokens_extreme_inputs(cpu_kernels, name):
    weight = random_packed(FORMATS[name], 16, 64)
    weight.codes[:] = (torch.arange(16) * 0x11)[:, None]  # Every row's products add up with one sign.
    product = TiledWeights([weight], None)
    for x in (torch.ones(64), -torch.ones(64) * 1e20, torch.logspace(-20, -10, 64), torch.arange(64) % 2 - 0.5):
        expected, size = x.double() @ reference_matrix(weight).T, x.abs().double() @ reference_matrix(weight).abs().T
        assert ((product(x) - expected).abs() <= 1e-4 * size.max()).all()
    assert not product(torch.zeros(64)).any()
    for bad in (torch.nan, torch.inf):
        assert not product(torch.ones(64).index_fill(0, torch.tensor(37), bad)).isfinite().any()


def test_strided_and_empty_inputs():
    weight = random_packed(FORMATS["NVFP4"], 8, 32)
    product, x = TiledWeights([weight], None), torch.randn(5, 64)[:, ::2]
    assert torch.equal(product(x), product(x.contiguous()))
    assert product(x[:0]).shape == (0, 8)


def test_what_the_kernel_would_misread_is_refused():
    weight = random_packed(FORMATS["NVFP4"], 8, 32)
    product = TiledWeights([weight, weight], None)
    for ends in ([3, 2], [1, 4], [1, 2], [-1, 3]):
        with pytest.raises(ValueError, match="ends must rise"):
            product(torch.randn(3, 32), torch.tensor(ends))
    with pytest.raises(ValueError, match=r"int64 \[2\]"):
        product(torch.randn(3, 32))
    with pytest.raises(ValueError, match=r"must be floats \[..., 32\]"):
        product(torch.randn(3, 16), torch.tensor([1, 3]))
    with pytest.raises(ValueError, match="same shape and format"):
        TiledWeights([weight, random_packed(FORMATS["MXFP4"], 8, 32)], None)
    with pytest.raises(ValueError, match="group size is 12"):
        TiledWeights([random_packed(replace(FORMATS["W4A16"], group_size=12), 8, 24)], None)


@pytest.mark.parametrize("kind", ggml.TYPES)
def test_ggufs_types_against_the_gguf_package(cpu_kernels, kind):
    raw = random_blocks(kind, 41, 512)
    matrix, shards = dequantized(raw, kind), Shards.holding({"it.weight": raw}, {})
    weight = ggml.read_weight(shards, "it", ggml.TYPES[kind].format, 41, 512)
    product = TiledWeights([weight], None)
    assert torch.equal(weight.unpack(), matrix)
    assert torch.equal(product.matrix(), matrix)
    for span in (range(256, 512), range(96, 320)):
        assert torch.equal(weight.some_columns(span).unpack(), matrix[:, span.start : span.stop])
    for tokens in (1, 2, 4, 13):
        x = torch.randn(tokens, 512)
        assert relative_rms(product(x), x.double() @ matrix.double().T) < (1e-4 if tokens == 1 else 2e-6)
    rows = torch.tensor([40, 0, 17, 17, 32])
    torch.testing.assert_close(product.rows(rows, 3), 3 * matrix[rows])
    with pytest.raises(ValueError, match="outside the tensor"):
        product.rows(torch.tensor([41]), 1)


@pytest.mark.parametrize("name", ["W4A16", "W4A16-zero-points", "W8A16-zero-points"])
@pytest.mark.parametrize("is_even", [True, False])
def test_scattered_groups_are_sorted_whole_and_for_a_rank(name, is_even):
    weight = random_packed(FORMATS[name], 9, 384)
    groups = torch.randperm(384) // weight.format.group_size if is_even else torch.randint(3, (384,))
    zero_points = 0 if weight.zero_points is None else weight.zero_points[:, groups]
    expected = (code_values(weight.format.element.name, weight.codes) - zero_points) * weight.scales[:, groups]
    whole = sorted_by_group(weight, groups)
    for (part, order), span in ((whole, range(384)), (some_inputs(*whole, range(100, 290)), range(100, 290))):
        x = torch.randn(3, len(span))
        product = x.double() @ (expected * weight.factors[:, None])[:, span.start : span.stop].T
        assert relative_rms(TiledWeights([part], None)(x[:, order]), product) < 2e-6
