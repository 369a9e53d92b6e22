"""Compiles the Triton kernels as their launchers call them for real models' shapes, with no GPU.

python -m tests.support.triton_builds CAPABILITY prints each build's kernel and shared memory as JSON.
"""

import json
import sys
from dataclasses import replace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from tensorrt_llm._torch.kernels import ops
from tensorrt_llm._torch.kernels.cuda import attention, runtime
from tensorrt_llm._torch.kernels.reference.recurrent import conv_bytes, scan_bytes
from tensorrt_llm.quantization.spec import IndexSpec
from tests.support.cache import Cache, make_spec


class _Driver:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device, self.get_current_stream = lambda: 0, lambda device: 0


def _recurrent(rule, key_heads, heads, value_dim, max_drafts, state_dtype):
    widths = [key_heads * 128, key_heads * 128, heads * value_dim, heads * (128 if rule == "kimi" else 1), heads]
    x, table = torch.zeros(2, sum(widths), dtype=torch.bfloat16), torch.zeros(1, 6, dtype=torch.int32)
    sizes = conv_bytes(4, x.shape[1], max_drafts), scan_bytes(heads, 128, value_dim, state_dtype, max_drafts)
    for_conv, for_scan = (torch.zeros(1, size, dtype=torch.uint8) for size in sizes)
    (*inputs, b), is_mamba, zeros = x.split(widths, 1), rule == "mamba", torch.zeros(heads)
    ops.causal_conv(
        x, torch.zeros(4, x.shape[1]), x[0].float() if is_mamba else None, True, for_conv, table, max_drafts
    )
    constants = zeros, torch.zeros(widths[3]), zeros if is_mamba else None, key_heads, 0.0, torch.inf, state_dtype
    ops.scan(*inputs, None if is_mamba else b, *constants, for_scan, table, max_drafts)


def _attention(kind, kv_heads, group, dims, **more):
    cache = Cache(replace(make_spec(kind, kv_heads, *dims), **more), [40], group)
    cache.step(*cache.random([2], torch.bfloat16))


def builds(capability):
    found = []

    def compile_only(kernel, grid):
        def build(*args, **kwargs):
            compiled = kernel.warmup(*args, grid=grid, **kwargs)
            found.append([kernel.fn.__name__, compiled.metadata.shared, len(compiled.asm["cubin"])])

        return build

    def append(index, fields, decode_only):
        return None if fields["ring_table"] is None else torch.zeros(1, dtype=torch.float16)

    triton.runtime.driver.set_active(_Driver(capability))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(triton.JITFunction, "__getitem__", compile_only)
        patch.setattr(runtime, "gpu_index", lambda device: 0)
        patch.setattr(attention, "launch", append)
        _recurrent("delta", 16, 32, 128, 0, torch.float32)
        _recurrent("kimi", 32, 32, 128, 3, torch.bfloat16)
        _recurrent("mamba", 8, 64, 64, 0, torch.float16)
        _attention("nvfp4/calibrated", 1, 128, (64, 512), latent=True)
        _attention("bfloat16", 1, 16, (64, 512), latent=True, index=IndexSpec(64, 128, 1, 2048))
        _attention("fp8_dynamic/rotated", 2, 8, (256, 256), index=IndexSpec(4, 128, 4, 512))
    return found


if __name__ == "__main__":
    print(json.dumps(builds(int(sys.argv[1]))))
