"""The op that adds each token's adapter, against float64."""

import pytest
import torch

from tensorrt_llm._torch.kernels.cuda import runtime
from tensorrt_llm._torch.modules.lora import LoraSite
from tests.support.reference import relative_rms

PARTS = {"q": 150, "k": 7, "v": 64}
RANKS = [{"q": 16, "k": 3, "v": 1}, {"v": 21}, {}]


def check(dtype, tokens, inputs):
    site = LoraSite(inputs, PARTS, 3, 21, torch.empty(0, dtype=dtype))
    for ranks in (RANKS[::-1], RANKS):  # The second must leave nothing of the first.
        adapters = [
            {
                x: (torch.randn(rank, inputs).to(dtype), torch.randn(PARTS[x], rank).to(dtype) / 8)
                for x, rank in each.items()
            }
            for each in ranks
        ]
        for slot, matrices in enumerate(adapters, 1):
            site.load(slot, matrices, {})
    x, out, slots = (
        torch.randn(tokens, inputs).to(dtype),
        torch.randn(tokens, 221).to(dtype),
        torch.randint(4, (tokens,)),
    )
    expected = out.to(torch.float64, copy=True)
    for token in slots.nonzero()[:, 0]:
        for name, (a, b) in adapters[slots[token] - 1].items():
            dict(zip(PARTS, expected[token].split(list(PARTS.values())), strict=True))[name] += b.double() @ (
                a.double() @ x[token].double()
            )
    site.add(out, x, slots)
    assert relative_rms(out, expected) < max(torch.finfo(dtype).eps, 1e-6)
    return site


def test_the_cpus_kernel(cpu_kernels):
    for dtype, tokens, inputs in [(torch.float32, 70, 37), (torch.bfloat16, 8, 64), (torch.float16, 3, 100)]:
        site = check(dtype, tokens, inputs)
    with pytest.raises(ValueError, match="slot does not exist"):
        site.add(torch.zeros(1, 221).half(), torch.zeros(1, 100).half(), torch.tensor([4]))


def test_the_reference_that_a_gpu_runs(monkeypatch):
    monkeypatch.setattr(runtime, "gpu_index", lambda device: 0)
    assert check(torch.float32, 70, 37)._is_read_whole
