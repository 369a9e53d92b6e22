"""`LLM` on the Triton ops: its answers, and what a decode step launches and moves."""

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from tensorrt_llm._torch.kernels.cuda import runtime
from tensorrt_llm._torch.loading.assembly import assemble
from tensorrt_llm._torch.pyexecutor.plan import StepPlan
from tensorrt_llm.llmapi import CudaGraphConfig
from tensorrt_llm.quantize import quantize
from tests.support import interpreter
from tests.support.checkpoints import WIDE
from tests.support.models import joined, kl, load_tiny, our_logits, random_prompts, save_tiny
from tests.support.placement import tensors_in

SMALL = {"max_num_tokens": 32, "max_batch_size": 3}
LATER = pytest.mark.post_merge_if_emulated


def on_the_cpu(job, *args, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runtime, "gpu_index", lambda device: None)
        return job(*args, **options, device="cpu")


def checkpoint(folder, family, scheme, **sizes):
    source = save_tiny(folder / "source", family, **WIDE | sizes)
    return on_the_cpu(quantize, source, folder / "out", scheme=scheme, nsamples=2, seqlen=16) if scheme else source


@pytest.mark.parametrize(
    ("family", "scheme", "dtype"),
    [
        ("llama", "W4A16", "bfloat16"),
        ("qwen3_moe", "MXFP4", "float16"),
        pytest.param("llama", "FP8", "bfloat16", marks=LATER),
        pytest.param("gemma3_text", None, "float32", marks=LATER),
        pytest.param("gpt_oss", None, "float32", marks=LATER),
        pytest.param("mixtral", None, "bfloat16", marks=LATER),
    ],
)
def test_generating_agrees_with_the_cpu(triton_ops, tmp_path, family, scheme, dtype, caplog):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64} if family == "qwen3_moe" else {}
    folder, cache = checkpoint(tmp_path, family, scheme, **experts), {"dtype": "float16"}
    with caplog.at_level("INFO", "tensorrt_llm"):
        llm = load_tiny(
            folder, dtype, cache, cuda_graph_config=CudaGraphConfig(batch_sizes=[3], enable_padding=True), **SMALL
        )
    assert "runs as lowered" in caplog.text
    results = our_logits(llm, random_prompts(9, 2), 3)
    if triton_ops.type == "cpu":
        assert {"add_norm_kernel", "rope_kernel", "gated_kernel"} <= {name for name, _ in interpreter.launches}

    def on_cpu(device):
        return joined(our_logits(load_tiny(folder, "float32", cache, device=device, **SMALL), [x for x, _ in results]))

    expected = on_the_cpu(on_cpu)
    share = 0.05 if scheme == "FP8" else 0.005 if dtype == "bfloat16" else 0.0002
    assert kl(expected, joined(results)) < share * kl(expected, expected.roll(1, 0))


class TorchLaunches(TorchDispatchMode):
    """Adds torch's own kernels to the interpreter's launches, each with the bytes of all its tensors."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "trtllm":
            with self:
                return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args)
        result, inputs = op(*args, **kwargs or {}), tensors_in((args, kwargs))
        storages = {x.untyped_storage().data_ptr() for x in inputs}
        is_new = any(x.untyped_storage().data_ptr() not in storages for x in tensors_in(result))
        if op._schema.is_mutable or (is_new and "empty" not in op.name()):
            interpreter.launches.append((op.name(), sum(x.nbytes for x in inputs + tensors_in(result))))
        return result


@torch.inference_mode()
def decode_launches(folder, monkeypatch):
    """Of one token. The attention kernels count no bytes, since theirs are the cache's."""
    from tensorrt_llm._torch.kernels.cuda import driver

    llm = load_tiny(folder, "bfloat16", {"dtype": "nvfp4", "recipe": "rotated"}, cuda_graph_config=None, **SMALL)
    _, pool, runner = assemble(llm.args, llm.engine.model)
    allocation, plan, launch, multiply = pool.start(0, 1, None, 0), StepPlan(), driver.Kernel.launch, runtime.scaled_mm

    def counted_launch(kernel, *args):
        interpreter.launches.append((kernel.name, 0))
        launch(kernel, *args)

    def counted_multiply(*args, **options):
        interpreter.launches.append(("scaled_mm", sum(x.nbytes for x in tensors_in(args))))
        with _disable_current_modes():
            return multiply(*args, **options)

    with monkeypatch.context() as patch:
        patch.setattr(driver.Kernel, "launch", counted_launch)
        patch.setattr(runtime, "scaled_mm", counted_multiply)
        for _ in range(2):  # The first has the ops' checks in it.
            assert pool.reserve(0, 1, 0)
            plan.clear()
            plan.add(allocation, 0, [5], 1)
            interpreter.launches.clear()
            with TorchLaunches():
                runner.run(plan)
            pool.commit(0, 1)
    return list(interpreter.launches)


@pytest.fixture
def interpreted(triton_ops):
    if triton_ops.type == "cuda":
        pytest.skip("the emulator does the counting")


@pytest.mark.parametrize(
    ("scheme", "most"), [(None, 12), ("W4A16", 12), ("FP8", 14), pytest.param("NVFP4", 12, marks=LATER)]
)
def test_a_llama_layers_launches(interpreted, tmp_path, scheme, most, monkeypatch):
    one, two = (
        decode_launches(checkpoint(tmp_path / str(layers), "llama", scheme, num_hidden_layers=layers), monkeypatch)
        for layers in (1, 2)
    )
    print(f"{scheme}: {len(two) - len(one)} a layer, {2 * len(one) - len(two)} besides: {[name for name, _ in one]}")
    assert 7 < len(two) - len(one) <= most


@LATER
@pytest.mark.parametrize("reads_packed", [True, False])
def test_a_decode_step_moves_little_more_than_its_packed_weights(interpreted, tmp_path, monkeypatch, reads_packed):
    sizes = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 1, "vocab_size": 32}
    folder = checkpoint(tmp_path, "llama", "W4A16", **sizes)
    if not reads_packed:
        monkeypatch.setenv("TLLM_GPU_OPS", "torch")
    stored = load_file(folder / "model.safetensors")
    weights = sum(x.nbytes for name, x in stored.items() if "embed_tokens" not in name)
    moved = sum(size for _, size in decode_launches(folder, monkeypatch))
    print(f"{moved / weights:.3f} times the weights' {weights:,} bytes")
    assert 1 < moved / weights <= 1.1 if reads_packed else moved / weights > 10
