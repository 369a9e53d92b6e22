"""Latent, sparse and chunked attention, and layers that share pages, against float64 attention on the same codes."""

from dataclasses import replace

import pytest
import torch

from tensorrt_llm.quantization.spec import IndexSpec
from tests.support import targets
from tests.support.cache import ALL_KINDS, MAIN_KINDS, Cache, make_spec, tolerance
from tests.support.reference import from_stored, relative_rms


def kinds(names):
    """Where it is emulated, only the default cache is tested before a merge."""
    slow = pytest.mark.post_merge_if_emulated
    return pytest.mark.parametrize(
        "kind", [x if x == "nvfp4/calibrated" else pytest.param(x, marks=slow) for x in names]
    )


main_kinds = kinds(MAIN_KINDS)


def worst_error(cache, *steps, **options):
    return max(cache.error(*cache.random(new), **options) for new in steps)


@kinds(ALL_KINDS)
def test_latent_attention(backend, kind):
    spec = replace(
        make_spec(kind, 1, 8, 40, scales=(1.0, 1.0) if "/" in kind or "float" in kind else (0.5, 2.0)), latent=True
    )
    cache = Cache(spec, [140, 80, 9], group=3, backend=backend).fill([130, 70, 0])
    assert worst_error(cache, [1, 5, 3], [1, 1, 1]) < tolerance(kind)


@pytest.mark.post_merge_if_emulated
@pytest.mark.parametrize("kind", ["bfloat16", "nvfp4/calibrated"])
def test_deepseeks_576_channels_for_128_heads(backend, kind):
    cache = Cache(replace(make_spec(kind, 1, 64, 512), latent=True), [103, 45], group=128, backend=backend).fill(
        [102, 43]
    )
    assert worst_error(cache, [1, 2]) < tolerance(kind)


@pytest.mark.post_merge_if_emulated
def test_a_residual_takes_most_of_the_keys_error_away(backend):
    spec, errors = replace(make_spec("nvfp4/calibrated", 1, 24, 48), latent=True), []
    for key in (spec.key, replace(spec.key, has_residual=True).with_transform(spec.key.transform)):
        cache = Cache(replace(spec, key=key), [110, 80], group=3, backend=backend).fill([100, 70])
        assert worst_error(cache, [1, 4]) < tolerance("nvfp4/calibrated")
        errors.append(relative_rms(from_stored(cache.stored(0)[0], key), cache.originals(0)[0]))
    assert errors[1] < errors[0] / 6


@main_kinds
@pytest.mark.parametrize(("latent", "ratio"), [(True, 1), (False, 4)])
def test_sparse_attention_beyond_the_budget(backend, kind, latent, ratio):
    spec = make_spec(kind, 2 - latent, 32, 48)
    spec = replace(spec, latent=latent, index=IndexSpec(heads=20, dim=32, ratio=ratio, budget=72 // ratio))
    cache = Cache(spec, [140, 90, 20], group=10, backend=backend).fill([127, 73, 3])
    assert worst_error(cache, [5, 4, 1], [1, 1, 2]) < tolerance(kind)


@pytest.mark.post_merge_if_emulated
def test_sparse_attention_reads_only_the_chosen_tokens(backend):
    """The indexer's keys rise with position, so the first page is never chosen, and NaN there does no harm."""
    cache = Cache(replace(make_spec("float16", 1, 32), index=IndexSpec(1, 16, 1, 40)), [100], backend=backend)
    cache.index_inputs = lambda positions: positions[:, None].expand(-1, 33).float() + 1
    cache.fill([90])
    (q, k, v), page = cache.random([2]), int(cache.blocks[0, 0])
    original = cache.pages[page].clone()
    if backend != "VANILLA":  # That one masks what it has read.
        cache.pages[page, : cache.spec.attention_bytes] = 0xFF
    (out,) = cache.step(q, k, v)
    cache.pages[page] = original
    assert relative_rms(out, cache.expected(0, q[0])) < tolerance("float16")


@main_kinds
@pytest.mark.parametrize("window", [48, 20])
def test_chunked_attention(backend, kind, window):
    cache = Cache(make_spec(kind, key_dim=32), [150, 98, 60], backend=backend).fill([40, 95, 0])
    assert worst_error(cache, [105, 1, 50], [1, 1, 1], chunk=48, window=window) < tolerance(kind)


@kinds(["bfloat16", "nvfp4/calibrated"])
def test_layers_that_share_pages_read_what_the_first_one_does(backend, kind):
    alone, shared = (Cache(spec, [120, 80], backend=backend) for spec in [make_spec(kind, key_dim=32)] * 2)
    for new in ([70, 3], [45, 1], [1, 40]):
        q, k, v = alone.random(new)
        expected, before = torch.cat(alone.step(q, k, v)), (list(shared.keys), list(shared.values))
        for writes_pages, updates_ring in ((True, False), (False, False), (False, True)):
            (shared.keys, shared.values), pages = map(list, before), shared.pages.clone()
            out = torch.cat(shared.step(q, k, v, writes_pages=writes_pages, updates_ring=updates_ring))
            assert relative_rms(out, expected) < (1e-3 if targets.active.is_cuda else 1e-6)
            assert writes_pages or updates_ring or torch.equal(pages, shared.pages)
        assert torch.equal(alone.pages, shared.pages)
