"""Compiles the Triton kernels as their launchers call them for real models' shapes, with no GPU.

python -m tests.support.triton_builds CAPABILITY PART prints what each build uses, as JSON. PART is mixers, rows, or
the GEMMs' dtype and layouts, as in bfloat16,W4A16,NVFP4.
"""

import itertools
import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from tensorrt_llm._torch.kernels import ops
from tensorrt_llm._torch.kernels.cuda import attention, first_use, runtime, tiles
from tensorrt_llm._torch.kernels.cuda.gemm import TritonGemm
from tensorrt_llm._torch.kernels.reference.recurrent import conv_bytes, scan_bytes
from tensorrt_llm.quantization.spec import IndexSpec
from tests.support.cache import Cache, make_spec
from tests.support.weights import every_layout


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


def _row_ops(dtype):
    x, wide, residual, weight = (
        torch.zeros(2, 4096, dtype=dtype),
        torch.zeros(2, 28672, dtype=dtype),
        *torch.zeros(2, 2, 4096),
    )
    numbers, norming = torch.zeros(2, dtype=torch.long), (residual, x, weight[0], 1.0, 1.0, weight[0], 1e-6, dtype)
    ops.embed(x, numbers, 1.0)
    ops.gather_rows(wide, None, 1.0, 30.0, torch.float32)
    ops.rescale(x, weight[0, :2], weight[0], x[0], dtype)
    ops.add_norm(*norming)
    ops.rope(x, 16, 8, ops.cos_sin(numbers, weight[0, :64], 1.0), weight[0, :128], weight[0, :1024], None, 1e-6)
    ops.gated_norm(x, x, 0, weight[0], 128, 1e-6, False)
    for activation in range(3):
        ops.gated_activation(wide, activation, 1.7, 7.0)
    for input_format in [
        ("FP8", 0.5),
        *((algo, 0.0) for algo in ("FP8", "FP8_BLOCK_SCALES", "MXFP8", "MXFP4", "NVFP4")),
    ]:
        ops.quantize(x, *input_format)
        ops.add_norm_quantized(*norming, *input_format)
        ops.gated_activation_quantized(wide, 0, 0.0, 0.0, *input_format)
    ops.route(x[:, :128], 8, False, None, 1, 1, True, 1.0, weight[0, :128])
    experts, weights = ops.route(x[:, :256], 8, True, weight[0, :256], 8, 4, True, 2.5, None)
    ops.combine(x, ops.sort_by_expert(experts, 256)[1], weights, x)


def _gemms(dtypes, layouts, label):
    """Every tile size, dense and among experts. Where there are few tokens, the columns are split."""
    weights = {name: weight for name, weight in every_layout(128, 2048).items() if name in layouts}
    for (name, weight), dtype in itertools.product([("floats", None), *weights.items()], dtypes):
        label[:] = name, str(dtype)
        bias, ends = torch.zeros(2, 128, dtype=dtype), torch.zeros(2, dtype=torch.long)
        grouped = TritonGemm(torch.zeros(2, 128, 2048, dtype=dtype) if weight is None else [weight] * 2, bias, 0)
        for tile in tiles.GEMM_TILES[: 1 if dtype == torch.float32 else None]:
            grouped(torch.zeros(2 * tile.tokens, 2048, dtype=dtype), ends)
            if weight is not None:
                TritonGemm([weight], None, 0)(torch.zeros(tile.tokens, 2048, dtype=dtype))
        if weight is not None:
            TritonGemm([weight], None, 0)(torch.zeros(tiles.UNPACKING_TOKENS, 2048, dtype=dtype))
            TritonGemm([weight], None, 0).rows(ends, 1.0)


def _mixers():
    _recurrent("delta", 16, 32, 128, 0, torch.float32)
    _recurrent("kimi", 32, 32, 128, 3, torch.bfloat16)
    _recurrent("mamba", 8, 64, 64, 0, torch.float16)
    _attention("nvfp4/calibrated", 1, 128, (64, 512), latent=True)
    _attention("bfloat16", 1, 16, (64, 512), latent=True, index=IndexSpec(64, 128, 1, 2048))
    _attention("fp8_dynamic/rotated", 2, 8, (256, 256), index=IndexSpec(4, 128, 4, 512))


def _code_load_bytes(ir):
    """What a thread copies at once of the packed codes, which alone are int32. It is 0 if the load is not pipelined."""
    copies = re.findall(r"async_copy_global_to_local.*contiguity = (\d+).*x16x!tt\.ptr<i32>", ir)
    return 4 * min(map(int, copies), default=0)


def _usage(compiled):
    with tempfile.NamedTemporaryFile() as cubin:
        Path(cubin.name).write_bytes(compiled.asm["cubin"])
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    ptx = compiled.asm["ptx"]
    return {
        "shared": compiled.metadata.shared,
        "spilled": int(re.search(r"STACK:(\d+)", report)[1]),
        "tensor_cores": bool(re.search(r"mma\.sync|wgmma\.mma_async|tcgen05\.mma", ptx)),
        "code_loads": _code_load_bytes(compiled.asm["ttgir"]),
        "loads_16_bytes": bool(re.search(r"cp\.async\.cg\S* .*0x10|ld\.global\S*\.v4\.b32", ptx)),
    }


def builds(capability, part):
    found, label = [], []

    def compile_only(kernel, grid):
        def build(*args, **kwargs):
            compiled = kernel.warmup(*args, grid=grid, **kwargs)
            variant = [*label, kwargs.get("tile_tokens"), kwargs.get("experts"), kwargs.get("scale_type")]
            found.append({"kernel": kernel.fn.__name__, "variant": variant, **_usage(compiled)})

        return build

    def append(index, fields, decode_only):
        return None if fields["ring_table"] is None else torch.zeros(1, dtype=torch.float16)

    triton.runtime.driver.set_active(_Driver(capability))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(triton.JITFunction, "__getitem__", compile_only)
        patch.setattr(runtime, "gpu_index", lambda device: 0)
        patch.setattr(runtime, "capability", lambda index: divmod(capability, 10))
        patch.setattr(runtime, "multiprocessors", lambda index: 100)
        patch.setattr(first_use, "check", lambda *_: None)
        patch.setattr(attention, "launch", append)
        if part == "mixers":
            _mixers()
        elif part == "rows":
            for dtype in (torch.bfloat16, torch.float16):
                _row_ops(dtype)
        else:
            dtype, *layouts = part.split(",")
            _gemms([getattr(torch, dtype)], layouts, label)
    return found


if __name__ == "__main__":
    print(json.dumps(builds(int(sys.argv[1]), sys.argv[2])))
