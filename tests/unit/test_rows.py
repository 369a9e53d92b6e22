"""The kernels between a layer's products, against float64."""

import pytest
import torch

from tensorrt_llm._torch.kernels.cpu.rows import HeadNorms, add_and_norm, gate, rotate
from tests.support.reference import relative_rms

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
SHAPES = [(1, 1), (3, 7), (2, 64), (90, 100)]


def assert_rounded(out, expected, dtype):
    assert out.dtype == dtype
    assert relative_rms(out, expected) < max(torch.finfo(dtype).eps / 2, 1e-6)


def normed(x, weight, epsilon):
    return x.double() * (x.double().square().mean(-1, keepdim=True) + epsilon).rsqrt() * weight.double()


@DTYPES
def test_norm(cpu_kernels, dtype):
    for shape in SHAPES:
        for x in (None, torch.randn(shape).to(dtype)):
            stream, weight = torch.randn(shape), torch.randn(shape[1]).to(dtype)
            total = stream.double() + (0 if x is None else x.double())
            assert_rounded(add_and_norm(stream, x, weight, 0.01), normed(total, weight, 0.01), dtype)
            assert_rounded(stream, total, torch.float32)


@DTYPES
def test_gate(cpu_kernels, dtype):
    for tokens, width in SHAPES:
        x = (3 * torch.randn(tokens, 2 * width)).to(dtype)
        first, second = x.double().chunk(2, -1)
        assert_rounded(gate(x), first * first.sigmoid() * second, dtype)
    extremes = gate(torch.tensor([[-1e4, 1e4, torch.nan, 1, 1, 1]], dtype=dtype))[0]
    torch.testing.assert_close(extremes, torch.tensor([0, 1e4, torch.nan], dtype=dtype), equal_nan=True)


@DTYPES
def test_rope(cpu_kernels, dtype):
    for tokens, dim, rotary, with_norms in [(1, 64, 64, False), (5, 20, 10, True), (40, 72, 72, True)]:
        qkv, angles = torch.randn(tokens, 10 * dim).to(dtype), 9 * torch.rand(tokens, rotary // 2)
        norms = HeadNorms(*torch.randn(2, dim).to(dtype), 0.01) if with_norms else None
        heads = qkv.double().view(tokens, 10, dim)
        if norms:
            heads[:, :6], heads[:, 6:8] = (
                normed(heads[:, :6], norms.query, 0.01),
                normed(heads[:, 6:8], norms.key, 0.01),
            )
        turned = torch.complex(*heads[:, :8, :rotary].chunk(2, -1)) * (1j * angles.double()[:, None]).exp()
        heads[:, :8, :rotary] = torch.cat([turned.real, turned.imag], -1)
        rotate(qkv, 6, 2, angles.cos().repeat(1, 2), angles.sin().repeat(1, 2), norms)
        assert_rounded(qkv, heads.flatten(1), dtype)


def test_tensors_that_do_not_fit_are_refused():
    x = torch.zeros(2, 64)
    for call in (
        lambda: add_and_norm(x, x[:1], x[0], 1),
        lambda: add_and_norm(x.half(), None, x[0], 1),
        lambda: gate(x[:, :32]),
        lambda: rotate(x, 2, 1, x[:, :32].clone(), x[:, :32].clone()),
    ):
        with pytest.raises(ValueError, match="must be contiguous"):
            call()
