"""The GPU's own GEMM, against float64 products, and the check of each Triton op at its first use."""

import importlib.util
import sys
from pathlib import Path

import pytest
import torch

from tensorrt_llm._torch.kernels import ops
from tensorrt_llm._torch.kernels.cuda import first_use, runtime, tiles
from tensorrt_llm.errors import GpuError
from tests.support.reference import relative_rms
from tests.support.weights import VALUES, every_layout, reference_matrix

pytest.importorskip("triton")
LAYOUTS = list(every_layout(1, 1))
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def exact(weight):
    """tests/weights/test_gguf.py holds `unpack` against the gguf package."""
    is_plain = weight.format.element.name in VALUES and weight.offsets is None
    return reference_matrix(weight) if is_plain else weight.unpack().double()


def gemm_of(weights, bias, device):
    from tensorrt_llm._torch.kernels.cuda.gemm import TritonGemm

    moved = weights.to(device) if torch.is_tensor(weights) else [x.by_row(lambda x: x.to(device)) for x in weights]
    return TritonGemm(moved, None if bias is None else bias.to(device), 0)


def inputs(tokens, columns, dtype, device):
    """Rows with NaNs between them."""
    whole = torch.full((tokens, columns + 5), torch.nan, dtype=dtype, device=device)
    return whole[:, :columns].copy_(torch.randn(tokens, columns))


def assert_product(out, expected, dtype):
    assert (out.dtype, out.shape) == (dtype, expected.shape)
    assert relative_rms(out.cpu(), expected) < max(torch.finfo(dtype).eps, 1e-5)


@pytest.fixture
def unchecked(triton_ops, monkeypatch):
    """So that the tests do the judging."""
    monkeypatch.setattr(first_use, "check", lambda *_: None)
    return triton_ops


def multiplies(layout, device, dtypes=DTYPES):
    weight, bias = every_layout(70, 150)[layout], torch.randn(1, 70)
    gemm, matrix = gemm_of([weight], bias, device), exact(weight)
    for dtype, tokens in zip(dtypes, (17, 1, 35), strict=False):
        x = inputs(tokens, weight.columns, dtype, device)
        assert_product(gemm(x), x.cpu().double() @ matrix.T + bias, dtype)
    return gemm, matrix


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout(unchecked, layout, monkeypatch):
    gemm, matrix = multiplies(layout, unchecked)
    assert_product(gemm.matrix(), matrix, torch.float32)
    assert_product(gemm.rows(torch.tensor([69, 0, 69], device=unchecked), 2.0), 2 * matrix[[69, 0, 69]], torch.float32)
    monkeypatch.setattr(runtime, "capability", lambda index: (8, 0))  # Its columns lie in another order.
    multiplies(layout, unchecked, [torch.bfloat16])


def test_split_columns_and_long_prompts(unchecked, monkeypatch):
    from tensorrt_llm._torch.kernels.cuda.gemm import TritonGemm

    weight, bias, splits, multiply = every_layout(40, 1500)["NVFP4"], torch.randn(1, 40), [], TritonGemm._multiply
    monkeypatch.setattr(TritonGemm, "_multiply", lambda *args: splits.append(args[-1]) or multiply(*args))
    gemm = gemm_of([weight], bias, unchecked)
    for tokens in (3, 3, tiles.UNPACKING_TOKENS):  # The second finds the counters as the first has left them.
        x = inputs(tokens, 1500, torch.float16, unchecked)
        assert_product(gemm(x[None])[0], x.cpu().double() @ exact(weight).T + bias, torch.float16)
    assert splits == [3, 3]
    assert gemm(x[:0]).shape == (0, 40)
    with pytest.raises(ValueError, match="must be"):
        gemm(x[:, 1:])


@pytest.mark.parametrize("layout", ["floats", "transposed floats", "W4A16", "FP8", "MXFP4", "Q5_K"])
def test_experts(unchecked, layout):
    for counts, columns, dtype in [([0, 19, 0, 1, 0], 150, torch.bfloat16), ([1, 0, 0, 0, 1], 1000, torch.float16)]:
        if "floats" in layout:
            weights = torch.randn(5, 70, columns) if layout == "floats" else torch.randn(5, columns, 70).mT
            matrices = (weights := weights.to(dtype)).double()
        else:
            weights = [every_layout(70 if columns < 1000 else 20, columns)[layout] for _ in counts]
            matrices = torch.stack(list(map(exact, weights)))
        bias, experts = torch.randn(matrices.shape[:2]), torch.arange(5).repeat_interleave(torch.tensor(counts))
        x = inputs(len(experts), matrices.shape[2], dtype, unchecked)
        out = gemm_of(weights, bias, unchecked)(x, torch.tensor(counts).cumsum(0).to(unchecked))
        assert_product(out, (matrices[experts] @ x.cpu().double()[..., None])[..., 0] + bias[experts], dtype)


FAULTS = {
    "a swapped nibble": ("weight_tiles", "(words, words >> (8 >> level))", "(words >> (8 >> level), words)"),
    "a wrong scale group": ("weight_tiles", "(step * 128 + tl.arange(0, 128 // piece)", "(tl.arange(0, 128 // piece)"),
    "an unmasked tail": ("gemm", "(column < columns) | (columns % 128 == 0)", "column >= 0"),
    "a wrong sign in RoPE": ("rows", "-sines, sines", "sines, -sines"),
}


def plant(fault, folder, monkeypatch):
    """Triton reads a kernel's source from its file, so the modules are loaded anew from copies."""
    faulty, right, wrong = FAULTS[fault]
    for name in dict.fromkeys([faulty, "gemm"]):
        source = (Path(tiles.__file__).parent / f"{name}.py").read_text()
        assert name != faulty or source.count(right) == 1
        (folder / f"{name}.py").write_text(source.replace(right, wrong))
        spec = importlib.util.spec_from_file_location(f"{tiles.__package__}.{name}", folder / f"{name}.py")
        importlib.import_module(spec.name)
        monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)


@pytest.mark.parametrize("fault", list(FAULTS)[:3])
def test_a_planted_fault_is_caught(triton_ops, fault, tmp_path, monkeypatch):
    from triton.errors import TritonError

    if fault == "an unmasked tail" and triton_ops.type == "cuda":
        pytest.skip("a real GPU may not survive it")
    multiplies("NVFP4", triton_ops, [torch.float16])
    plant(fault, tmp_path, monkeypatch)
    monkeypatch.setattr(first_use, "_passed", set())
    with pytest.raises(GpuError, match=r"the Triton op gemm .*TLLM_GPU_OPS=torch"):
        multiplies("NVFP4", triton_ops, [torch.float16])
    monkeypatch.setattr(first_use, "check", lambda *_: None)
    with pytest.raises((AssertionError, TritonError)):
        multiplies("NVFP4", triton_ops, [torch.float16])


def test_a_wrong_row_op_is_named_and_the_way_round_works(triton_ops, tmp_path, monkeypatch):
    plant("a wrong sign in RoPE", tmp_path, monkeypatch)
    args = torch.zeros(2, 48, device=triton_ops), 1, 1, torch.ones(2, 2, 8, device=triton_ops), None, None, None, 0.0
    with pytest.raises(GpuError, match=r"the Triton op rope gives wrong results.*TLLM_GPU_OPS=torch"):
        ops.rope(*args)
    monkeypatch.setenv("TLLM_GPU_OPS", "torch")
    assert not torch.cat(ops.rope(*args)).any()
    monkeypatch.setenv("TLLM_GPU_OPS", "fast")
    with pytest.raises(ValueError, match="must be triton or torch"):
        ops.rope(*args)
