"""The op table: what a lowered block is made of, apart from attention and GEMMs on packed weights.

An op's reference documents it. Most return new tensors and change none, but the recurrent ops update their `states`.
A GPU runs a Triton kernel, or the reference where that is a launch or two.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from tensorrt_llm._torch.kernels.cpu import linear as cpu_linear
from tensorrt_llm._torch.kernels.cpu import lora as cpu_lora
from tensorrt_llm._torch.kernels.cpu import moe as cpu_moe
from tensorrt_llm._torch.kernels.cpu import recurrent as cpu_recurrent
from tensorrt_llm._torch.kernels.cpu import rows as cpu_rows
from tensorrt_llm._torch.kernels.cuda import runtime
from tensorrt_llm._torch.kernels.cuda.triton_ops import triton_op
from tensorrt_llm._torch.kernels.reference import activations, lora, moe, rows

Op = TypeVar("Op", bound=Callable[..., Any])


def _opaque(name: str, reference: Callable[..., Any], kernel: Callable[..., Any]) -> tuple[Any, Any]:
    """A compiler cannot trace a kernel's addresses, so it gets the kernel as an op. Returns that, and itself."""

    def fake(*args: Any) -> Any:
        return tree_map(lambda x: x.new_empty(x.shape), reference(*args))

    torch.library.define(f"trtllm::{name}", torch.library.infer_schema(reference, mutates_args=()))
    untraced = torch.compiler.disable(kernel)  # After a graph break, it would try to trace the kernel's launch.
    torch.library.impl(f"trtllm::{name}", ("cpu", "cuda"), untraced)
    torch.library.register_fake(f"trtllm::{name}", fake)
    return getattr(torch.ops.trtllm, name).default, untraced


def _gpu_op(reference: Op, module: str) -> Op:
    opaque, _ = _opaque(f"gpu_{reference.__name__}", reference, triton_op(module, reference))
    return cast(Op, lambda *args: (opaque if _uses_triton() else reference)(*args))


_uses_triton = torch.compiler.assume_constant_result(runtime.uses_triton)


def _op(reference: Op, cpu: Op, triton_module: str | None = None) -> Op:
    opaque, untraced = _opaque(cpu.__name__, reference, cpu)
    gpu = reference if triton_module is None else _gpu_op(reference, triton_module)

    def call(x: Tensor, *args: Any) -> Any:
        if runtime.gpu_index(x.device) is not None:
            return gpu(x, *args)
        return opaque(x, *args) if torch.compiler.is_compiling() else untraced(x, *args)

    return cast(Op, call)


def _recurrent_op(cpu: Op) -> Op:
    """No compiler meets it, since it runs within `recur`."""

    def on_gpu(*args: Any) -> Any:
        runtime.require_triton()
        return getattr(import_module("tensorrt_llm._torch.kernels.cuda.recurrent"), cpu.__name__)(*args)

    name = f"trtllm::{cpu.__name__}"
    torch.library.define(name, torch.library.infer_schema(cpu, mutates_args=("states",)))
    torch.library.impl(name, ("cpu", "cuda"), on_gpu)
    gpu = getattr(torch.ops.trtllm, cpu.__name__).default
    return cast(Op, lambda x, *args: (cpu if runtime.gpu_index(x.device) is None else gpu)(x, *args))


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.nn.functional.linear(x, weight, bias)


def add_lora(out: Tensor, *args: Any) -> None:
    """No compiler meets it, since it runs within `adapt`."""
    (cpu_lora if runtime.gpu_index(out.device) is None else lora).add_lora(out, *args)


linear = _op(_linear, cpu_linear.linear)
embed = _op(rows.embed, cpu_rows.embed, "rows")
gather_rows = _op(rows.gather_rows, cpu_rows.gather_rows, "rows")
add_norm = _op(rows.add_norm, cpu_rows.add_norm, "rows")
cos_sin = _op(rows.cos_sin, cpu_rows.cos_sin, "rows")
rope = _op(rows.rope, cpu_rows.rope, "rows")
gated_activation = _op(rows.gated_activation, cpu_rows.gated_activation, "rows")
gated_norm = _op(rows.gated_norm, cpu_rows.gated_norm, "rows")
gather_columns = _op(rows.gather_columns, cpu_rows.gather_columns)
head_linear = _op(rows.head_linear, cpu_linear.head_linear)
route = _op(moe.route, cpu_moe.route, "moe")
sort_by_expert = _op(moe.sort_by_expert, cpu_moe.sort_by_expert, "moe")
combine = _op(moe.combine, cpu_moe.combine, "moe")
causal_conv = _recurrent_op(cpu_recurrent.causal_conv)
scan = _recurrent_op(cpu_recurrent.scan)
# Only a GPU quantizes a GEMM's inputs.
quantize = _gpu_op(activations.quantize, "rows")
add_norm_quantized = _gpu_op(activations.add_norm_quantized, "rows")
gated_activation_quantized = _gpu_op(activations.gated_activation_quantized, "rows")
rescale = _gpu_op(activations.rescale, "rows")
