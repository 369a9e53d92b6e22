import pytest
import torch

from tensorrt_llm._torch.kernels.cpu.linear import linear
from tests.support.reference import relative_rms


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_against_float64(cpu_kernels, dtype):
    shapes = [
        (1, 16, 4),
        (1, 48, 2052),
        (3, 32, 516),
        (2, 64, 65),
        (8, 96, 67),
        (17, 48, 130),
        (31, 80, 7),
        (800, 32, 129),
        (3, 20, 9),
        (2, 16, 3),
    ]
    for tokens, in_features, out_features in shapes:
        x, weight = (torch.randn(1, tokens, in_features).to(dtype), torch.randn(out_features, in_features).to(dtype))
        for bias in (None, torch.randn(out_features).to(dtype)):
            expected = x.double() @ weight.double().T + (0 if bias is None else bias.double())
            out = linear(x, weight, bias)
            assert out.dtype == dtype
            assert relative_rms(out, expected) < max(torch.finfo(dtype).eps / 2, 1e-6), (
                tokens,
                in_features,
                out_features,
            )


def test_strided_and_empty_inputs():
    x, weight = torch.randn(5, 64)[:, ::2], torch.randn(8, 32)
    torch.testing.assert_close(linear(x, weight, None), x @ weight.T)
    assert linear(x[:0], weight, None).shape == (0, 8)


def test_a_float16_overflow_is_not_hidden():
    x = torch.full((1, 16), 300.0, dtype=torch.float16)
    assert linear(x, x.repeat(4, 1), None).isinf().all()
