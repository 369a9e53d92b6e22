"""A one-layer cache with shuffled pages and garbage in every unused byte, that remembers what it was given."""

from dataclasses import replace

import torch

from tensorrt_llm._torch.attention_backend.utils import get_attention_backend
from tensorrt_llm._torch.kernels.attention import AttentionOptions, BatchTables, LayerCache, append, paged_attention
from tensorrt_llm._torch.kernels.reference.indexer import choose_tokens
from tensorrt_llm.quantization.calibration import fit_transform
from tensorrt_llm.quantization.formats import FORMATS
from tensorrt_llm.quantization.moments import Moments, second_moment
from tensorrt_llm.quantization.recipes import RECIPES
from tensorrt_llm.quantization.spec import LayerSpec, SideSpec
from tests.support import reference, targets

# A format, and after a slash its recipe if that is not plain.
MAIN_KINDS = ["bfloat16", "fp8", "fp8_dynamic", "nvfp4", "nvfp4/calibrated"]
ALL_KINDS = [*MAIN_KINDS, "float32", "float16", "nvfp4/rotated", "fp8/calibrated", "fp8_dynamic/rotated"]


def tolerance(kind):
    """Relative RMS from float64. Only NVFP4 decode rounds to 8 bits, and a ring's float16 may round either way.

    Tensor cores take queries and weights in 16 bits: in bfloat16 for such a cache, else in float16.
    """
    if targets.active.is_cuda:
        return 0.01 if kind == "bfloat16" else 2e-3
    return 0.01 if kind.startswith("nvfp4") else 5e-4 if "/" in kind else 2e-5


def make_spec(kind, kv_heads=2, key_dim=64, value_dim=None, tokens_per_block=32, scales=(1.0, 1.0), samples=None):
    """`samples` (keys, values), each [kv_heads, tokens, dim], are what `calibrated` is fitted to.

    Without them the keys also get a random turning mean and query map.
    """
    name, _, recipe = kind.partition("/")
    sides = SideSpec(key_dim, scales[0]), SideSpec(value_dim or key_dim, scales[1])
    spec = LayerSpec(FORMATS[name], RECIPES[recipe or "plain"], kv_heads, *sides, tokens_per_block)
    if recipe == "rotated":
        return spec.with_fixed_rotation(torch.device("cpu"))
    if recipe == "calibrated":
        turns = samples is None
        samples = samples or [
            torch.randn(kv_heads, 4 * s.dim, s.dim) + torch.randn(kv_heads, 1, s.dim) / 4 for s in sides
        ]
        readers = [second_moment(torch.randn(kv_heads, 4 * s.dim, s.dim)) for s in sides]
        keys, values = map(fit_transform, (Moments().add(each) for each in samples), readers)
        dim = spec.key.padded_dim
        if turns:
            turning = torch.nn.functional.pad(torch.randn(kv_heads, 3, key_dim) / 4, (0, dim - key_dim))
            keys = replace(keys, turning=turning, query_map=torch.randn(kv_heads, dim + 1, dim) / dim)
        return spec.with_transforms(keys, values)
    return spec


def on_device(x):
    return x.to(targets.active.device) if isinstance(x, torch.Tensor) else x


def joined(parts):
    """The sequences' tensors as the op takes them."""
    return on_device(torch.cat(parts).flatten(1))


def _moved(side):
    return replace(side, transform=side.transform and side.transform.to(torch.device(targets.active.device)))


class Cache:
    """Tensors here are [tokens, heads, dim], one for each sequence. Only the pages are on the target's device."""

    def __init__(self, spec, capacities, group=2, fill=0xFF, backend="TRTLLM", pages=None):
        self.spec, self.heads, self.backend = spec, spec.kv_heads * group, backend
        counts = [spec.ring_pages + -(-tokens // spec.tokens_per_block) for tokens in capacities]
        self.pages = (
            on_device(torch.full((sum(counts), spec.page_bytes), fill, dtype=torch.uint8)) if pages is None else pages
        )
        order = torch.randperm(sum(counts), generator=torch.Generator().manual_seed(0)).int()
        held = (order + len(self.pages) - sum(counts)).split(counts)
        self.rings = torch.stack([each[: spec.ring_pages] for each in held])
        self.blocks = torch.nn.utils.rnn.pad_sequence([each[spec.ring_pages :] for each in held], True, -1)
        self.layer = LayerCache(replace(spec, key=_moved(spec.key), value=_moved(spec.value)), self.pages)
        self.forget()

    def forget(self):
        """Starts all sequences afresh, on the same pages as they are."""
        spec = self.spec
        self.keys = [torch.empty(0, spec.kv_heads, spec.key.dim) for _ in self.blocks]
        self.values = [torch.empty(0, spec.kv_heads, spec.value.dim) for _ in self.blocks]
        self.indexed = [torch.empty(0, spec.index.input_width if spec.index else 0) for _ in self.blocks]

    def index_inputs(self, positions):
        """With positive weights and enough heads no two scores are 0, so there are no ties."""
        x = torch.randn(len(positions), self.spec.index.input_width)
        x[:, -self.spec.index.heads :].abs_()
        return x

    def _new_index_inputs(self, k):
        new = [self.index_inputs(torch.arange(len(x)) + len(old)) for x, old in zip(k, self.indexed, strict=True)]
        self.indexed = list(map(torch.cat, zip(self.indexed, new, strict=True)))
        return joined(new)

    def random(self, counts, dtype=torch.float32):
        """q, k and v for that many new tokens of each sequence."""
        spec = self.spec
        shapes = (self.heads, spec.query_dim), (spec.kv_heads, spec.key.dim), (spec.kv_heads, spec.value.dim)
        return [[torch.randn(count, *shape).to(dtype) for count in counts] for shape in shapes]

    def tables(self, k, v, held=None):
        """Notes the new tokens, and returns the step's tables."""
        rows, start = [], 0
        for index, (keys, values) in enumerate(zip(k, v, strict=True)):
            past = len(self.keys[index])
            rows.append([start, len(keys), past, *(held or (self.spec.exact_first, min(past, self.spec.exact_recent)))])
            start += len(keys)
            self.keys[index] = torch.cat([self.keys[index], keys.float()])
            self.values[index] = torch.cat([self.values[index], values.float()])
        return BatchTables(*map(on_device, (torch.tensor(rows, dtype=torch.int32), self.blocks, self.rings)))

    def append(self, k, v):
        if self.spec.index:
            inputs, tables = self._new_index_inputs(k), self.tables(k, v)
            choose_tokens(inputs, self.spec, self.layer.index_pages, tables.sequences, tables.blocks)
            append(joined(k), joined(v), self.layer, tables)
        elif self.backend == "VANILLA":
            self.step([x.new_zeros(len(x), self.heads, self.spec.query_dim) for x in k], k, v)
        else:
            append(joined(k), joined(v), self.layer, self.tables(k, v))

    def fill(self, counts):
        self.append(*self.random(counts)[1:])
        return self

    def step(self, q, k, v, splits=0, held=None, **options):
        """held: how many first and how many latest tokens each ring holds, if not all that it could."""
        spec = self.spec
        arguments = [joined(x) for x in (q, k, v)]
        options = {name: on_device(x) for name, x in options.items()}
        options |= {"indexer_inputs": self._new_index_inputs(k)} if spec.index else {}
        arguments += [self.layer, self.tables(k, v, held), AttentionOptions(spec.query_dim**-0.5, **options)]
        if self.backend == "VANILLA":
            out = get_attention_backend("VANILLA")(0, self.heads, spec.key.dim, spec.kv_heads)._attend(*arguments)
        else:
            out = paged_attention(*arguments, splits)
        return out.cpu().split([len(x) for x in q])

    def stored(self, index):
        """What a sequence's pages decode to: keys and values [kv_heads, tokens, padded dim]."""
        length = len(self.keys[index])
        pages = self.pages[self.blocks[index, : -(-length // self.spec.tokens_per_block)].long()].cpu()
        return reference.read_pages(self.spec, pages[:, : self.spec.attention_bytes], length)

    def originals(self, index):
        return [x[index].transpose(0, 1) for x in (self.keys, self.values)]

    def expected(self, index, q, held=None, **options):
        """Float64 attention on the same codes, for the step just made."""
        sides = self.spec.key, self.spec.value
        packed, exact = list(map(reference.from_stored, self.stored(index), sides)), None
        if self.spec.recipe.has_ring:
            ring = [x.half().double() for x in map(reference.to_stored, self.originals(index), sides)]
            exact = list(map(reference.from_stored, ring, sides))
        options["held"] = (held[0], len(self.keys[index]) - len(q) - held[1]) if held else (self.spec.exact_first, 0)
        options["recent"] = self.spec.exact_recent
        if self.spec.index:
            options["chosen"] = reference.chosen_tokens(self.spec, self.indexed[index], len(q))
        scale = self.spec.query_dim**-0.5
        return reference.attention(q.transpose(0, 1), packed, exact, scale, latent=self.spec.latent, **options)

    def error(self, q, k, v, splits=0, **options):
        """Makes a step, and returns its worst sequence's relative RMS error."""
        outputs = self.step(q, k, v, splits, **options)
        errors = [
            reference.relative_rms(out, self.expected(index, q[index], **options))
            for index, out in enumerate(outputs)
            if len(out)
        ]
        return float(torch.tensor(errors).max())  # Unlike Python's, this max keeps a NaN.
