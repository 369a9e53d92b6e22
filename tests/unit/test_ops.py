"""The op table's CPU kernels and torch references, against float64 formulas."""

import itertools
import math

import pytest
import torch

from tensorrt_llm._torch.kernels.cpu import linear as cpu_linear
from tensorrt_llm._torch.kernels.cpu import moe as cpu_moe
from tensorrt_llm._torch.kernels.cpu import rows as cpu_rows
from tensorrt_llm._torch.kernels.reference import moe, rows
from tensorrt_llm._torch.kernels.reference.rows import Activation
from tests.support.reference import relative_rms

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
SHAPES = [(1, 1), (3, 7), (2, 64), (90, 100), (1, 2051)]
ROWS, MOE = (cpu_rows, rows), (cpu_moe, moe)


def assert_rounded(out, expected, dtype):
    assert (out.dtype, out.shape) == (dtype, expected.shape)
    assert relative_rms(out, expected) < max(torch.finfo(dtype).eps / 2, 1e-6)


def normed(x, weight):
    if weight is None:
        return x.double()
    x = x.double().unflatten(-1, (-1, len(weight)))
    return (x * (x.square().mean(-1, keepdim=True) + 0.01).rsqrt() * weight.double()).flatten(-2)


@DTYPES
def test_embed_and_gather_rows(cpu_kernels, dtype):
    for ops in ROWS:
        for shape in SHAPES:
            x, chosen = (4 * torch.randn(shape)).to(dtype), torch.randint(shape[0], (5,))
            assert_rounded(ops.embed(x, chosen, 1.5), 1.5 * x.double()[chosen], torch.float32)
            assert_rounded(ops.gather_rows(x, None, 0.5, 3.0, dtype), 3 * torch.tanh(x.double() / 6), dtype)
        not_finite = torch.tensor([[torch.nan, torch.inf, -torch.inf]], dtype=dtype)
        torch.testing.assert_close(ops.gather_rows(not_finite, None, 1.0, 3.0, dtype), not_finite, equal_nan=True)


@DTYPES
def test_add_norm(cpu_kernels, dtype):
    for shape in SHAPES:
        residual, x, (first, second) = torch.randn(shape), torch.randn(shape).to(dtype), torch.randn(2, shape[1])
        for update, x_weight, weight in [(None, None, second), (x, None, second), (x, first, second), (x, first, None)]:
            expected = 0.7 * (residual.double() + (0 if update is None else 0.3 * normed(update, x_weight)))
            for ops in ROWS:
                total, out = ops.add_norm(residual, update, x_weight, 0.3, 0.7, weight, 0.01, dtype)
                assert_rounded(total, expected, torch.float32)
                assert_rounded(out, normed(expected, weight), dtype)


@DTYPES
def test_gated_activation(cpu_kernels, dtype):
    for tokens, width in SHAPES:
        x = (3 * torch.randn(tokens, 2 * width)).abs().mul(torch.arange(2 * width) % 3 * -1.0 + 1.2).to(dtype)
        gate, up = x.double().chunk(2, -1)
        clamped_gate, clamped_up = x.double()[:, ::2].clamp(max=2), x.double()[:, 1::2].clamp(-2, 2)
        expected = {
            Activation.SILU: gate * gate.sigmoid() * up,
            Activation.GELU_TANH: gate
            / 2
            * (1 + torch.tanh(math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3)))
            * up,
            Activation.CLAMPED_SWIGLU: clamped_gate * (1.7 * clamped_gate).sigmoid() * (clamped_up + 1),
        }
        for ops in ROWS:
            for kind, values in expected.items():
                assert_rounded(ops.gated_activation(x, kind, 1.7, 2.0), values, dtype)
    for kind in (Activation.SILU, Activation.GELU_TANH):
        extremes = cpu_rows.gated_activation(torch.tensor([[-1e4, 1e4, torch.nan, 1, 1, 1]], dtype=dtype), kind, 0, 0)
        torch.testing.assert_close(extremes[0], torch.tensor([0, 1e4, torch.nan], dtype=dtype), equal_nan=True)
    assert cpu_rows.gated_activation(torch.tensor([[torch.nan, 1, 1, torch.nan]]), 2, 1.7, 2.0).isnan().all()


@DTYPES
def test_gated_norm(cpu_kernels, dtype):
    factors = {
        Activation.SILU: lambda gate: gate * gate.sigmoid(),
        Activation.SIGMOID: torch.sigmoid,
        Activation.IDENTITY: lambda gate: gate,
        Activation.RELU: lambda gate: gate.clamp(min=0),
    }
    for tokens, group, groups in [(1, 7, 3), (70, 64, 2)]:
        x, gate = torch.randn(tokens, 2 * group * groups).to(dtype).chunk(2, 1)
        weight, unit = torch.randn(group * groups), torch.ones(group)
        for ops, (kind, factor) in itertools.product(ROWS, factors.items()):
            after, first = normed(x, unit) * factor(gate.double()), normed(x * factor(gate.double()), unit)
            assert_rounded(ops.gated_norm(x, gate, kind, weight, group, 0.01, False), after * weight, dtype)
            assert_rounded(ops.gated_norm(x, gate, kind, weight, group, 0.01, True), first * weight, dtype)
            one = gate[:, :1].abs()
            assert_rounded(ops.gated_norm(x, one, kind, None, 0, 0, False), x * factor(one.double()), dtype)


@DTYPES
def test_gather_columns_and_head_linear(cpu_kernels, dtype):
    for tokens, kept in [(1, 0), (5, 6), (60, 16)]:
        x, weight, columns = (
            torch.randn(tokens, 3, kept + 32).to(dtype),
            torch.randn(3, 20, 32).to(dtype),
            torch.randint(96, (9,)),
        )
        products = torch.einsum("thi,hoi->tho", x[..., kept:].double(), weight.double())
        for gather, multiply in (
            (cpu_rows.gather_columns, cpu_linear.head_linear),
            (rows.gather_columns, rows.head_linear),
        ):
            assert torch.equal(gather(x.flatten(1), columns), x.flatten(1)[:, columns])
            assert_rounded(multiply(x.flatten(1), weight), torch.cat([x[..., :kept], products], 2).flatten(1), dtype)


@DTYPES
def test_rope(cpu_kernels, dtype):
    for tokens, dim, pairs, norm_sizes in [
        (1, 64, 32, None),
        (5, 20, 5, (20, 20)),
        (40, 72, 36, (432, 144)),
        (2, 8, 0, None),
    ]:
        x, positions, frequencies = (
            torch.randn(tokens, 10 * dim).to(dtype),
            torch.randint(10**5, (tokens,)),
            torch.rand(pairs),
        )
        q_norm, k_norm, v_norm = map(torch.randn, (*norm_sizes, dim)) if norm_sizes else (None, None, None)
        q, k, v = x.split([6 * dim, 2 * dim, 2 * dim], 1)
        heads = torch.cat([normed(q, q_norm), normed(k, k_norm)], 1).view(tokens, 8, dim)
        angles = (positions[:, None].float() * frequencies).double()  # Rounded to float32, as in transformers.
        turned = torch.complex(heads[..., :pairs], heads[..., pairs : 2 * pairs]) * 1.1 * (1j * angles[:, None]).exp()
        heads[..., : 2 * pairs] = torch.cat([turned.real, turned.imag], -1)
        for ops in ROWS:
            cos_sin = ops.cos_sin(positions, frequencies, 1.1) if pairs else None
            out = ops.rope(x, 6, 2, cos_sin, q_norm, k_norm, v_norm, 0.01)
            assert_rounded(torch.cat(out, 1), torch.cat([heads.flatten(1), normed(v, v_norm)], 1), dtype)


@pytest.mark.parametrize(("sigmoid", "groups", "normalize"), [(False, 1, False), (False, 1, True), (True, 4, True)])
def test_route(cpu_kernels, sigmoid, groups, normalize):
    logits, bias, top_groups = torch.randn(50, 12), torch.randn(12) / 4 if sigmoid else None, min(groups, 2)
    factors = None if sigmoid else torch.rand(12)
    expected = torch.zeros(50, 12, dtype=torch.float64)
    for row, scores in zip(expected, logits.double().sigmoid() if sigmoid else logits.double().softmax(1), strict=True):
        ranking = (scores + (0 if bias is None else bias)).tolist()
        members = torch.arange(12).view(groups, -1).tolist()
        members.sort(key=lambda group: -sum(sorted(ranking[each] for each in group)[-2:]))
        best = sorted((each for group in members[:top_groups] for each in group), key=lambda each: -ranking[each])[:3]
        row[best] = 2.5 * scores[best] / (scores[best].sum() if normalize else 1)
    for ops in MOE:
        experts, weights = ops.route(logits, 3, sigmoid, bias, groups, top_groups, normalize, 2.5, factors)
        assert_rounded(
            torch.zeros(50, 12).scatter(1, experts, weights), expected * (1 if sigmoid else factors), torch.float32
        )
        poisoned = logits.index_fill(1, torch.tensor(7), torch.nan)
        experts, weights = ops.route(poisoned, 3, sigmoid, bias, groups, top_groups, normalize, 2.5, factors)
        assert weights.isnan().any(1).all()
        assert set(experts.flatten().tolist()) <= set(range(12))


@DTYPES
def test_sorting_the_grouped_gemm_and_combining(cpu_kernels, dtype):
    """Expert 2 gets no token, and with 70 tokens expert 0 gets more than one task's worth."""
    for tokens, width, features in [(1, 32, 1028), (2, 16, 7), (9, 48, 130), (70, 16, 64), (5, 20, 8)]:
        x, shared = torch.randn(tokens, width).to(dtype), torch.randn(tokens, features).to(dtype)
        weight, bias = torch.randn(6, features, width).to(dtype), torch.randn(6, features).to(dtype)
        experts, weights = (
            torch.stack([torch.zeros(tokens).long(), torch.randint(3, 6, (tokens,))], 1),
            torch.rand(tokens, 2),
        )
        products = (weight.double()[experts] @ x.double()[:, None, :, None])[..., 0]
        for ops in MOE:
            token_of_row, places, ends = ops.sort_by_expert(experts, 6)
            if ops is cpu_moe:
                out, expected = cpu_linear.grouped_linear(x[token_of_row], weight, bias, ends), products + bias[experts]
            else:
                out, expected = moe.grouped_gemm(x[token_of_row], ends, weight.__getitem__, 2), products
            assert_rounded(out[places], expected, dtype)
            total = (out.double()[places] * weights[..., None]).sum(1)
            assert_rounded(ops.combine(out, places, weights, None), total, dtype)
            assert_rounded(ops.combine(out, places, weights, shared), total + shared, dtype)


def test_tensors_that_do_not_fit_are_refused():
    x, index = torch.zeros(2, 64), torch.tensor([[0], [2]])
    for call, message in (
        (lambda: cpu_rows.add_norm(x, x[:1], None, 1, 1, x[0], 1, torch.float32), "must be contiguous"),
        (lambda: cpu_rows.add_norm(x.half(), None, None, 1, 1, x[0], 1, torch.float32), "must be contiguous"),
        (lambda: cpu_rows.gated_activation(x[:, :32], 0, 0, 0), "must be contiguous"),
        (lambda: cpu_rows.rope(x, 2, 1, torch.zeros(2, 2, 16), None, None, None, 0), "must be contiguous"),
        (lambda: cpu_rows.embed(x, index[:, 0], 1), "outside the tensor"),
        (lambda: cpu_moe.route(x, 9, True, None, 8, 1, True, 1, None), "cannot be chosen"),
        (lambda: cpu_rows.gather_columns(x, 64 * index[:, 0]), "outside the tensor"),
        (lambda: cpu_rows.gated_norm(x, x[:, ::2], 0, None, 0, 0, False), "in rows"),
        (lambda: cpu_moe.sort_by_expert(index, 2), "does not exist"),
        (lambda: cpu_moe.combine(x, index, torch.ones(2, 1), None), "outside the tensor"),
        (lambda: cpu_linear.grouped_linear(x, torch.zeros(2, 4, 64), None, torch.tensor([1, 3])), "must rise"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
