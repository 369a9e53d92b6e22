"""The Triton row ops and routing, against their references, which tests/unit/test_ops.py holds against formulas."""

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tensorrt_llm._torch.kernels import ops
from tensorrt_llm._torch.kernels.cuda import first_use
from tensorrt_llm._torch.kernels.reference import activations, moe, rows
from tensorrt_llm._torch.kernels.reference.rows import Activation
from tests.support.reference import relative_rms

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
SHAPES = [(1, 1), (3, 7), (37, 100), (2, 2051)]
INPUT_FORMATS = [
    *[(algo, 0.0) for algo in ("FP8", "FP8_BLOCK_SCALES", "MXFP8", "MXFP4", "NVFP4")],
    *[("FP8", 0.013), ("NVFP4", 0.002), ("NVFP4", 1.0)],
]


def apart(*shape, dtype=torch.float32):
    """Rows with NaNs between them."""
    whole = torch.full((shape[0], shape[1] + 3), torch.nan, dtype=dtype)
    return whole[:, 1:-2].copy_(3 * torch.randn(shape))


@pytest.fixture
def run(triton_ops, monkeypatch):
    monkeypatch.setattr(first_use, "check", lambda *_: None)  # So that these tests do the judging.

    def moved(x):
        whole = x.new_empty(0).set_(x.untyped_storage()).to(triton_ops)
        return whole.as_strided(x.shape, x.stride(), x.storage_offset())

    def run(name, *args):
        return tree_map_only(
            torch.Tensor, torch.Tensor.cpu, getattr(ops, name)(*tree_map_only(torch.Tensor, moved, args))
        )

    return run


@pytest.fixture
def agrees(run):
    def agrees(reference, *args):
        results = run(reference.__name__, *args), reference(*args)
        for ours, theirs in zip(*map(tree_leaves, results), strict=True):
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
            if ours.is_floating_point() and theirs.any():
                assert relative_rms(ours, theirs.double()) < max(torch.finfo(ours.dtype).eps / 2, 2e-6)
            else:
                assert torch.equal(ours, theirs)

    return agrees


@DTYPES
def test_gathering_and_rescaling(agrees, run, dtype):
    for tokens, width in SHAPES:
        x, chosen = apart(tokens, width, dtype=dtype), torch.randint(tokens, (5,))
        agrees(rows.embed, x, chosen, 1.5)
        agrees(rows.gather_rows, x, None, 0.5, 30.0, torch.float32)
        agrees(rows.gather_rows, x, chosen[:0], 1.0, 0.0, dtype)
        agrees(activations.rescale, x, torch.rand(tokens), torch.rand(width), torch.rand(width).to(dtype), dtype)
    not_finite = torch.tensor([[torch.nan, torch.inf, -torch.inf]], dtype=dtype)
    torch.testing.assert_close(run("gather_rows", not_finite, None, 1.0, 3.0, dtype), not_finite, equal_nan=True)


@DTYPES
def test_add_norm(agrees, dtype):
    for shape in SHAPES:
        residual, x, (first, second) = apart(*shape), apart(*shape, dtype=dtype), torch.randn(2, shape[1])
        for update, x_weight, weight in [(None, None, second), (x, None, second), (x, first, second), (x, first, None)]:
            agrees(rows.add_norm, residual, update, x_weight, 0.3, 0.7, weight, 0.01, dtype)


@DTYPES
def test_gates(agrees, run, dtype):
    for tokens, width in SHAPES:
        for kind in (Activation.SILU, Activation.GELU_TANH, Activation.CLAMPED_SWIGLU):
            agrees(rows.gated_activation, apart(tokens, 2 * width, dtype=dtype).abs_().sub_(1), kind.value, 1.7, 2.0)
    assert run("gated_activation", torch.tensor([[torch.nan, 1, 1, torch.nan]]), 2, 1.7, 2.0).isnan().all()
    for tokens, group, groups in [(1, 7, 3), (35, 64, 2)]:
        (x, gate), weight = apart(tokens, 2 * group * groups, dtype=dtype).chunk(2, 1), torch.randn(group * groups)
        for kind in (Activation.SILU, Activation.SIGMOID, Activation.IDENTITY, Activation.RELU):
            agrees(rows.gated_norm, x, gate, kind.value, weight, group, 0.01, kind % 2 == 0)
            agrees(rows.gated_norm, x, gate[:, :1], kind.value, None, 0, 0.0, False)
        agrees(rows.gated_norm, x, None, Activation.IDENTITY.value, weight, group, 0.01, False)


@DTYPES
def test_rope(agrees, dtype):
    for tokens, dim, pairs, kv_heads, spans in [
        (1, 64, 32, 2, None),
        (5, 20, 5, 2, (1, 1, 1)),
        (19, 72, 36, 2, (3, 2, 1)),
        (2, 8, 0, 1, None),
        (3, 24, 4, 0, (1, 1, 1)),
    ]:
        angles = torch.randint(10**5, (tokens,)), torch.rand(pairs), 1.1
        norms = [torch.randn(span * dim) for span in spans] if spans else [None] * 3
        x = apart(tokens, (3 + 2 * kv_heads) * dim, dtype=dtype)
        agrees(rows.rope, x, 3, kv_heads, rows.cos_sin(*angles) if pairs else None, *norms, 0.01)
        if pairs:
            agrees(rows.cos_sin, *angles)


@pytest.mark.parametrize(("algo", "static"), INPUT_FORMATS)
def test_quantizing_alone_and_after_an_op(run, algo, static):
    def assert_quantizes(x, results):
        ours, theirs = (activations.Quantized(*each) for each in (results, activations.quantize(x, algo, static)))
        assert [each.shape for each in ours] == [each.shape for each in theirs]
        torch.testing.assert_close(ours[1:], theirs[1:], rtol=1e-6, atol=0)
        # A GPU's division may be a last bit off, which tips a few ties.
        assert relative_rms(*(activations.dequantize(each, algo).double() for each in (ours, theirs))) < 0.01

    narrow = 128 if algo == "FP8_BLOCK_SCALES" else 32
    for tokens, width in [(1, narrow), (131, 3 * narrow), (2, 8192 + narrow)][: 3 if algo.startswith("FP8") else 2]:
        x = apart(tokens, 2 * width, dtype=torch.bfloat16).mul_(torch.logspace(-3, 0, 2 * width))
        x[1:2] = 0
        assert_quantizes(x[:, :width], run("quantize", x[:, :width], algo, static))
        out, *quantized = run("gated_activation_quantized", x, 0, 0.0, 0.0, algo, static)
        assert torch.equal(out, run("gated_activation", x, 0, 0.0, 0.0))
        assert_quantizes(out, quantized)
        args = apart(tokens, width), x[:, width:], None, 1.0, 1.0, torch.randn(width), 0.01, x.dtype
        total, out, *quantized = run("add_norm_quantized", *args, algo, static)
        torch.testing.assert_close((total, out), run("add_norm", *args), rtol=0, atol=0)
        assert_quantizes(out, quantized)


@pytest.mark.parametrize(("sigmoid", "groups", "normalize"), [(False, 1, False), (False, 1, True), (True, 3, True)])
def test_route(agrees, run, sigmoid, groups, normalize):
    bias, factors = (torch.randn(15) / 4, None) if sigmoid else (None, torch.rand(15))
    logits, settings = apart(10, 15), (3, sigmoid, bias, groups, min(groups, 2), normalize, 2.5, factors)
    agrees(moe.route, logits, *settings)
    for poisoned in (logits.index_fill(1, torch.tensor(7), torch.nan), logits * torch.nan):
        experts, weights = run("route", poisoned, *settings)
        assert weights.isnan().any(1).all()
        assert all(len(set(row) & set(range(15))) == 3 for row in experts.tolist())


@DTYPES
def test_sorting_and_combining(agrees, dtype):
    for tokens, width in [(1, 2051), (9, 7), (700, 16)]:
        experts = torch.stack([torch.zeros(tokens).long(), torch.randint(3, 6, (tokens,))], 1)  # Three stay empty.
        agrees(moe.sort_by_expert, experts, 7)
        x, places = apart(2 * tokens, width, dtype=dtype), torch.randperm(2 * tokens).view(-1, 2)
        for shared in (None, apart(tokens, width, dtype=dtype)):
            agrees(moe.combine, x, places, torch.rand(tokens, 2), shared)
