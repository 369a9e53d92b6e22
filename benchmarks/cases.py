"""The shape of one attention call, and a cache filled for it."""

from dataclasses import dataclass, replace

import torch

from tensorrt_llm._torch.kernels.attention import AttentionOptions, append, paged_attention
from tensorrt_llm._torch.kv_cache.geometry import PageGeometry
from tensorrt_llm._torch.kv_cache.pool import PagePool
from tensorrt_llm.quantization.calibration import fit_transform
from tensorrt_llm.quantization.formats import FORMATS
from tensorrt_llm.quantization.moments import Moments, second_moment
from tensorrt_llm.quantization.recipes import RECIPES
from tensorrt_llm.quantization.spec import LayerSpec, SideSpec


@dataclass(frozen=True)
class Case:
    batch: int = 8
    kv_heads: int = 8
    group: int = 4
    dim: int = 128
    tokens: int = 16384
    logit_std: float = 1.0
    chunk: int = 1
    scattered: bool = False  # Pages as decoding leaves them, interleaved; a prompt gets its pages in one run.
    device: str = "cpu"

    def activations(self, heads: int, tokens: int) -> torch.Tensor:
        return torch.randn(tokens, heads * self.dim, device=self.device).bfloat16()


class FilledCache:
    """A pool of NVFP4 in its default recipe, or of another format as other engines have it: plain."""

    def __init__(self, case: Case, dtype: str, layers: int) -> None:
        side, cache_format = SideSpec(case.dim), FORMATS[dtype]
        spec = LayerSpec(
            cache_format, RECIPES["calibrated" if dtype == "nvfp4" else "plain"], case.kv_heads, side, side
        )
        if spec.recipe.calibrated:
            samples = torch.randn(4, case.kv_heads, 2048, case.dim)
            keys, values = (fit_transform(Moments().add(samples[i]), second_moment(samples[i + 1])) for i in (0, 2))
            keys = replace(keys, turning=samples[0, :, :3] / 8, query_map=samples[1, :, : case.dim + 1] / case.dim**0.5)
            spec = replace(spec, max_seq_len=case.tokens)
            spec = spec.with_transforms(*(each.to(torch.device(case.device)) for each in (keys, values)))
        self.pool = PagePool([spec] * layers, case.batch * PageGeometry.of([spec]).pages_for(case.tokens), case.device)
        ids, past = list(range(case.batch)), case.tokens - case.chunk
        growth = spec.tokens_per_block if case.scattered else case.tokens
        for tokens in range(growth, case.tokens + 1, growth):
            for each in ids:
                self.pool.allocate(each, tokens)
        k, v = (case.activations(case.kv_heads, past) for _ in range(2))
        for each in ids:
            append(k, v, self.pool.layers[0], self.pool.tables([each], [0], [past]))
        for layer in self.pool.layers[1:]:
            layer.pages.copy_(self.pool.layers[0].pages)

        self.tables = self.pool.tables(ids, [past] * case.batch, [case.chunk] * case.batch)
        self.q = case.activations(case.kv_heads * case.group, case.batch * case.chunk) * case.logit_std
        self.k, self.v = (case.activations(case.kv_heads, case.batch * case.chunk) for _ in range(2))
        self.options = AttentionOptions(case.dim**-0.5, decode_only=case.chunk == 1)

    def step(self) -> None:
        """Appends the new tokens and attends, as a model's step does."""
        for layer in self.pool.layers:
            paged_attention(self.q, self.k, self.v, layer, self.tables, self.options)

    def append(self) -> None:
        for layer in self.pool.layers:
            append(self.k, self.v, layer, self.tables)
