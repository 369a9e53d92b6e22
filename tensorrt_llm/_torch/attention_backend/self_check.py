"""Compares the CUDA kernels with the VANILLA backend on a small problem, before they serve anything on a GPU."""

from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from tensorrt_llm._torch.attention_backend.vanilla import VanillaAttention
from tensorrt_llm._torch.kernels.attention import AttentionOptions, paged_attention
from tensorrt_llm._torch.kernels.cuda import driver
from tensorrt_llm._torch.kv_cache.pool import PagePool
from tensorrt_llm.errors import GpuError
from tensorrt_llm.quantization.formats import CacheFormat
from tensorrt_llm.quantization.recipes import RECIPES, Transform, fixed_rotation
from tensorrt_llm.quantization.spec import IndexSpec, LayerSpec, SideSpec

_HEADS = 4
# New tokens of two sequences, and the soft cap. Together the steps run every kernel, on packed and on exact keys.
_STEPS = (((110, 3), None), ((1, 9), None), ((1, 1), 30.0))
# Relative RMS. Rounding stays under a tenth of it, and a wrong lane or scale gives ten times as much.
_TOLERANCE = 0.03


def _with_recipe(spec: LayerSpec, device: torch.device) -> LayerSpec:
    if spec.format.quant_algo is None:
        return spec

    def transform(dim: int) -> Transform:
        basis = fixed_rotation(1, dim).basis
        return Transform(basis, basis[:, 0].clone(), basis / 4).to(device)

    calibrated = replace(spec, recipe=RECIPES["calibrated"])
    keys = transform(spec.key.padded_dim)
    query_map = torch.cat([keys.basis, keys.basis[:, :1]], 1) / 4
    keys = replace(keys, turning=4 * keys.basis[:, 1:4], query_map=query_map)
    return calibrated.with_transforms(keys, transform(spec.value.padded_dim))


def _outputs(spec: LayerSpec, device: torch.device, by_kernels: bool) -> list[Tensor]:
    pool, generator = PagePool([spec], 2 * spec.ring_pages + 5, device), torch.Generator().manual_seed(0)
    attend = paged_attention if by_kernels else VanillaAttention(0, _HEADS, spec.key.dim, 1)._attend
    past, outputs = [0, 0], []
    for new, cap in _STEPS:
        for sequence in range(2):
            pool.allocate(sequence, past[sequence] + new[sequence])
        q, k, v = (
            torch.randn(sum(new), width, generator=generator, dtype=torch.float32, device="cpu").to(device)
            for width in (_HEADS * spec.query_dim, spec.key.dim, spec.value.dim)
        )
        options = AttentionOptions(spec.query_dim**-0.5, soft_cap=None if spec.latent or spec.index else cap)
        if spec.index:
            options = options._replace(indexer_inputs=_clear_choices(spec.index, past, new).to(device))
        outputs += attend(q, k, v, pool.layers[0], pool.tables([0, 1], past, new), options).cpu().split(new)
        past = [a + b for a, b in zip(past, new, strict=True)]
    return outputs


def _clear_choices(index: IndexSpec, past: list[int], new: tuple[int, ...]) -> Tensor:
    """An indexer's inputs under which all scores lie far apart, so that rounding changes no choice."""
    positions = torch.cat(
        [torch.arange(first, first + count, device="cpu") for first, count in zip(past, new, strict=True)]
    )
    x = torch.ones(len(positions), index.input_width, dtype=torch.float32, device="cpu")
    x[:, index.heads * index.dim : -index.heads] = 1.1 ** (positions[:, None] * 37 % 127)
    return x


@cache
def check_kernels(
    index: int,
    device: torch.device,
    cache_format: CacheFormat,
    key_dim: int,
    value_dim: int,
    latent: bool = False,
    indexer: IndexSpec | None = None,
) -> None:
    """The reference runs on the CPU, where it starts faster and shares nothing with the GPU."""
    host = torch.device("cpu")
    spec = LayerSpec(cache_format, RECIPES["plain"], 1, SideSpec(key_dim), SideSpec(value_dim), latent=latent)
    spec = replace(spec, index=indexer and replace(indexer, budget=48 // indexer.ratio))
    expected = _outputs(_with_recipe(spec, host), host, by_kernels=False)
    actual = _outputs(_with_recipe(spec, device), device, by_kernels=True)
    error = float(torch.stack([(a - b).norm() / b.norm() for a, b in zip(actual, expected, strict=True)]).max())
    if not error < _TOLERANCE:
        gpu = driver.gpu(index)
        raise GpuError(
            f"the CUDA kernels give wrong results on this {gpu.name} ({gpu.architecture}): with a {cache_format.name} "
            f"cache and heads of {key_dim} they are {error:.1%} from the reference, and the limit is {_TOLERANCE:.0%}. "
            "Pass attn_backend='VANILLA', and please report this with the output of `make gpu-check`"
        )
