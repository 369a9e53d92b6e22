"""The recurrent ops on every kernel path, and their torch references, against float64 formulas on whole sequences."""

from functools import partial

import pytest
import torch
from torch.nn import functional

from tensorrt_llm._torch.kernels import ops
from tensorrt_llm._torch.kernels.reference import recurrent
from tests.support import targets
from tests.support.cache import on_device
from tests.support.reference import relative_rms

# For each step and sequence: new tokens, how many of them are drafts, and how many of those are then accepted.
STEPS = [[(19, 0, 0), (1, 0, 0), (0, 0, 0)], [(1, 0, 0), (2, 0, 0), (5, 0, 0)], [(3, 0, 0), (0, 0, 0), (1, 0, 0)]]
DRAFTS = [[(7, 2, 1), (3, 3, 3)], [(4, 3, 0), (1, 0, 0)], [(2, 1, 1), (3, 2, 1)], [(1, 0, 0), (1, 0, 0)]]
SLOTS = (3, 0, 2)


def error_over_steps(op, whole, width, state_bytes, steps, dtype=torch.float32):
    """op(x, states, table) runs a step, on slots of garbage, with a token of padding before each sequence."""
    states = on_device(torch.full((4, -(-state_bytes // 16) * 16 + 16), 0xFF, dtype=torch.uint8))
    kept, accepted, errors = [torch.empty(0, width) for _ in steps[0]], [0] * len(steps[0]), []
    for step in steps:
        x, rows, start = torch.randn(sum(new + 1 for new, _, _ in step), width).to(dtype), [], 1
        for index, (new, drafts, _) in enumerate(step):
            rows.append([start, new, len(kept[index]), SLOTS[index], accepted[index], drafts])
            start += new + 1
        out = op(on_device(x), states[:, :state_bytes], on_device(torch.tensor(rows, dtype=torch.int32))).cpu()
        assert out.dtype == dtype
        for index, ((start, *_), (new, drafts, taken)) in enumerate(zip(rows, step, strict=True)):
            assert not out[start - 1].any()
            if new:
                tokens = torch.cat([kept[index], x[start : start + new].float()])
                errors.append(relative_rms(out[start : start + new], whole(tokens.double())[-new:]))
                kept[index], accepted[index] = tokens[: len(tokens) - drafts + taken], taken
    assert (states[1] == 0xFF).all() and (states[:, state_bytes:] == 0xFF).all()  # noqa: PT018
    return float(torch.tensor(errors).max())


def conv_error(backend, steps, width, size, biased, dtype=torch.float32):
    weight, bias, max_drafts = torch.randn(size, width), torch.randn(width) if biased else None, 3 * (steps is DRAFTS)

    def whole(x):
        padded = functional.pad(x[:, 2:].T[None], (size - 1, 0))
        out = functional.conv1d(padded, weight.double().T[:, None], groups=width)[0].T
        return functional.silu(out + bias) if biased else out

    def op(x, states, table):
        conv = (recurrent if backend == "VANILLA" else ops).causal_conv
        return conv(x[:, 2:], on_device(weight), on_device(bias), biased, states, table, max_drafts)

    return error_over_steps(op, whole, width + 2, recurrent.conv_bytes(size, width, max_drafts), steps, dtype)


def whole_scan(rule, widths, rates, a_bias, skip, x):
    q, k, v, a, b = x.split(widths, 1)
    q, k, v, a = (
        q.unflatten(1, (2, -1)),
        k.unflatten(1, (2, -1)),
        v.unflatten(1, (4, -1)),
        (a + a_bias).unflatten(1, (4, -1)),
    )
    out = torch.empty_like(v)
    for head in range(4):
        state = torch.zeros(v.shape[2], k.shape[2], dtype=torch.float64)
        for t, (query, key, value) in enumerate(zip(q[:, head // 2], k[:, head // 2], v[:, head], strict=True)):
            step = a[t, head].exp().log1p().clamp(0.1, 1.5)
            state = state * (rates[head] * step).exp()
            if rule == "mamba":
                state = state + step * torch.outer(value, key)
                out[t, head] = state @ query + skip[head] * value
            else:
                key = key / key.norm()
                state = state + b[t, head].sigmoid() * torch.outer(value - state @ key, key)
                out[t, head] = state @ query / query.norm() / len(key) ** 0.5
    return out.flatten(1)


def scan_error(backend, steps, rule, key_dim, value_dim, dtype=torch.float32, state_dtype=torch.float32):
    widths = [2 * key_dim, 2 * key_dim, 4 * value_dim, 4 * (key_dim if rule == "kimi" else 1), 4]
    constants = -torch.rand(4) / 2, torch.randn(widths[3]), torch.randn(4) if rule == "mamba" else None
    max_drafts = 3 * (steps is DRAFTS)

    def op(x, states, table):
        *inputs, b = x.split(widths, 1)
        settings = 2, 0.1, 1.5, state_dtype, states, table, max_drafts
        scan = (recurrent if backend == "VANILLA" else ops).scan
        return scan(*inputs, None if rule == "mamba" else b, *map(on_device, constants), *settings)

    size = recurrent.scan_bytes(4, key_dim, value_dim, state_dtype, max_drafts)
    return error_over_steps(op, partial(whole_scan, rule, widths, *constants), sum(widths), size, steps, dtype)


@pytest.mark.parametrize(("width", "size", "biased"), [(600, 4, True), (21, 3, False), (16, 1, True)])
def test_causal_conv(backend, width, size, biased):
    assert conv_error(backend, STEPS, width, size, biased) < 1e-5
    assert conv_error(backend, DRAFTS, width, size, biased) < 1e-5


@pytest.mark.parametrize("rule", ["delta", "kimi", "mamba"])
def test_scan_with_drafts(backend, rule):
    assert scan_error(backend, DRAFTS, rule, 12, 7) < 1e-5


@pytest.mark.post_merge_if_emulated
@pytest.mark.parametrize("rule", ["delta", "kimi", "mamba"])
def test_scan_on_large_heads(backend, rule):
    assert scan_error(backend, STEPS, rule, 128, 80) < 1e-5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.post_merge_if_emulated
def test_16_bit_inputs_and_states(backend, dtype):
    limit = torch.finfo(dtype).eps / (
        1 if targets.active.emulated_gpu else 2
    )  # Triton's interpreter cuts bfloat16 off.
    assert conv_error(backend, DRAFTS, 24, 4, True, dtype) < limit
    assert scan_error(backend, DRAFTS, "delta", 16, 32, dtype) < limit
    assert 1e-5 < scan_error(backend, DRAFTS, "delta", 16, 32, state_dtype=dtype) < 2 * limit


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([0, 3, 0, 0, 0, 0], "outside the inputs"),
        ([0, 2, 0, 1, 0, 0], "outside the pool"),
        ([0, 2, 5, 0, 1, 0], "drafts"),
    ],
)
def test_a_table_that_leads_outside_is_refused(cpu_kernels, row, message):
    states, table = torch.zeros(1, 64, dtype=torch.uint8), torch.tensor([row], dtype=torch.int32)
    with pytest.raises(ValueError, match=message):
        ops.causal_conv(torch.zeros(2, 16), torch.zeros(2, 16), None, False, states, table, 0)
