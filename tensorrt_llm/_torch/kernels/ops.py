"""The op table: what a lowered block is made of, apart from attention and GEMMs on packed weights.

An op's reference documents it. Most return new tensors and change none. For those a GPU runs the reference, which
`torch.compile` can fuse there. The recurrent ops update their `states`, and have Triton kernels.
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
from tensorrt_llm._torch.kernels.reference import lora, moe, rows

Op = TypeVar("Op", bound=Callable[..., Any])


def _op(reference: Op, cpu: Op) -> Op:
    def fake(*args: Any) -> Any:
        return tree_map(lambda x: x.new_empty(x.shape), reference(*args))

    # A compiler cannot trace a kernel's addresses, so it gets the kernel as an opaque op.
    name = f"trtllm::{cpu.__name__}"
    torch.library.define(name, torch.library.infer_schema(cpu, mutates_args=()))
    untraced = torch.compiler.disable(cpu)  # After a graph break, it would try to trace the kernel's launch.
    torch.library.impl(name, "cpu", untraced)
    torch.library.register_fake(name, fake)
    opaque = getattr(torch.ops.trtllm, cpu.__name__).default

    def call(x: Tensor, *args: Any) -> Any:
        if runtime.gpu_index(x.device) is not None:
            return reference(x, *args)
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


def add_lora(out: Tensor, *args: Tensor) -> None:
    """No compiler meets it, since it runs within `adapt`."""
    (cpu_lora if runtime.gpu_index(out.device) is None else lora).add_lora(out, *args)


linear = _op(_linear, cpu_linear.linear)
embed = _op(rows.embed, cpu_rows.embed)
gather_rows = _op(rows.gather_rows, cpu_rows.gather_rows)
add_norm = _op(rows.add_norm, cpu_rows.add_norm)
cos_sin = _op(rows.cos_sin, cpu_rows.cos_sin)
rope = _op(rows.rope, cpu_rows.rope)
gated_activation = _op(rows.gated_activation, cpu_rows.gated_activation)
gated_norm = _op(rows.gated_norm, cpu_rows.gated_norm)
gather_columns = _op(rows.gather_columns, cpu_rows.gather_columns)
head_linear = _op(rows.head_linear, cpu_linear.head_linear)
route = _op(moe.route, cpu_moe.route)
sort_by_expert = _op(moe.sort_by_expert, cpu_moe.sort_by_expert)
combine = _op(moe.combine, cpu_moe.combine)
causal_conv = _recurrent_op(cpu_recurrent.causal_conv)
scan = _recurrent_op(cpu_recurrent.scan)
