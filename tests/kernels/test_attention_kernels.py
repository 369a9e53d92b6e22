"""Each kernel path, and the VANILLA backend, against float64 attention on the same codes."""

import math
from dataclasses import replace

import pytest
import torch

from tests.support.cache import ALL_KINDS, MAIN_KINDS, Cache, make_spec, tolerance
from tests.support.reference import relative_rms

main_kinds = pytest.mark.parametrize("kind", MAIN_KINDS)


def ragged_error(spec, backend, group=2, past=(0, 70, 133, 3, 40), new=(45, 1, 1, 1, 37), **options):
    """Of a step that mixes a first chunk, a later chunk and decodes."""
    cache = Cache(spec, [a + b for a, b in zip(past, new, strict=True)], group, backend=backend).fill(past)
    return cache.error(*cache.random(new), **options)


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_every_format_and_recipe(backend, kind):
    assert ragged_error(make_spec(kind), backend) < tolerance(kind)


@main_kinds
@pytest.mark.parametrize(
    "shape",
    ["peaked"]
    + [pytest.param(x, marks=pytest.mark.post_merge_if_emulated) for x in ("gaussian", "std 2", "std 3", "sink")],
)
def test_logit_distributions(kernels, kind, shape, record_property):
    length, dim = 2048, 128
    cache = Cache(make_spec(kind, key_dim=dim), [length + 5] * 2, group=4)
    (q, k, v), spread = (cache.random([length + 1, length + 5]), {"std 2": 2, "std 3": 3, "peaked": 6}.get(shape, 1))
    if shape == "sink":  # Token 0 takes about 90% of the weight.
        direction = torch.nn.functional.normalize(torch.randn(dim), dim=0)
        for queries, keys in zip(q, k, strict=True):
            queries += (4 - queries @ direction)[..., None] * direction
            keys[0] = direction * math.log(9 * length * math.exp(0.5)) * dim**0.5 / 4
    cache.append([x[:length] for x in k], [x[:length] for x in v])
    error = cache.error([x[length:] * spread for x in q], [x[length:] for x in k], [x[length:] for x in v])
    record_property("relative_rms", error)
    assert error < tolerance(kind)


@main_kinds
@pytest.mark.parametrize(
    "dims",
    [(32, 32), (72, 72), (80, 80), (96, 96), (112, 112), (128, 128), (192, 128), (192, 192), (256, 256), (8, 64)],
    ids=str,
)
def test_head_sizes(backend, kind, dims):
    spec = make_spec(kind, 1, *dims)
    assert ragged_error(spec, backend, group=3, past=(100, 50), new=(1, 9)) < tolerance(kind)


@main_kinds
def test_head_counts_and_page_sizes(backend, kind):
    for kv_heads in (1, 3, 8, 16, 32):
        for tokens_per_block in (16, 32, 64):
            spec = make_spec(kind, kv_heads, 16, tokens_per_block=tokens_per_block)
            error = ragged_error(spec, backend, group=2, past=(80, 62), new=(1, 4))
            assert error < tolerance(kind), (kv_heads, tokens_per_block)


@main_kinds
def test_group_sizes(backend, kind):
    for group in (1, 2, 3, 4, 5, 7, 8, 9, 16, 71):
        error = ragged_error(make_spec(kind, 1), backend, group, past=(150, 40), new=(1, 5))
        assert error < tolerance(kind), group


@main_kinds
def test_each_query_head_keeps_its_own_size(kernels, kind):
    cache = Cache(make_spec(kind, 1), [71, 73], group=8).fill([70, 70])
    q, k, v = cache.random([1, 3])
    assert cache.error([x * 2.0 ** torch.arange(-6, 2)[:, None] for x in q], k, v) < tolerance(kind)


@main_kinds
def test_a_chunk_of_several_tasks(backend, kind):
    assert ragged_error(make_spec(kind, 1, 32), backend, group=3, past=(21,), new=(600,)) < tolerance(kind)


@main_kinds
@pytest.mark.parametrize("window", [1, 7, 33, 100])
def test_sliding_window(backend, kind, window):
    spec = make_spec(kind, key_dim=32)
    assert ragged_error(spec, backend, past=(0, 101, 230, 90), new=(140, 1, 1, 60), window=window) < tolerance(kind)


@main_kinds
@pytest.mark.parametrize("features", ["cap", "sinks", "cap sinks", "full"])
def test_soft_cap_sinks_and_full_mask(backend, kind, features):
    options = {
        "soft_cap": 1.5 if "cap" in features else None,
        "sinks": torch.tensor([-1.0, 2.0, 4.0, 6.0]) if "sinks" in features else None,
        "causal": features != "full",
    }
    assert ragged_error(make_spec(kind), backend, **options) < tolerance(kind)


@pytest.mark.parametrize("kind", ["fp8", "nvfp4", "nvfp4/rotated"])
def test_layer_scales(backend, kind):
    cache = Cache(make_spec(kind, scales=(0.013, 3.7)), [90, 90], backend=backend).fill([80, 80])
    assert cache.error(*cache.random([1, 10])) < tolerance(kind)


@pytest.mark.parametrize("held", [(0, 0), (4, 0), (2, 5), (0, 32)], ids=str)
def test_a_partly_filled_ring(backend, held):
    assert ragged_error(make_spec("fp8/calibrated"), backend, past=(70, 64), new=(1, 40), held=held) < 5e-4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_activations(backend, dtype):
    cache = Cache(make_spec("fp8", key_dim=72), [90, 90], backend=backend).fill([80, 80])
    assert cache.error(*cache.random([1, 10], dtype)) < torch.finfo(dtype).eps / 2


@main_kinds
@pytest.mark.parametrize("group", [1, 4])  # With few heads, a GPU's warps share each one's pieces.
def test_splits_merge(kernels, kind, group):
    cache = Cache(make_spec(kind), [501, 21, 1], group=group)
    prompt, step = cache.random([500, 20, 0]), cache.random([1, 1, 1])
    sinks, outputs = torch.randn(2 * group), []
    for splits in (1, 2, 7, 64):
        cache.forget()
        cache.append(*prompt[1:])
        outputs.append(torch.cat(cache.step(*step, splits, sinks=sinks)))
        expected = torch.cat([cache.expected(i, q, sinks=sinks) for i, q in enumerate(step[0])])
        assert relative_rms(outputs[-1], expected) < tolerance(kind), splits
        assert relative_rms(outputs[-1], outputs[0]) < tolerance(kind), splits


@pytest.mark.parametrize("held", [None, (4, 0), (4, 9)], ids=str)
@pytest.mark.parametrize("splits", [1, 3])
def test_a_lone_token_is_stored_and_read_alike_on_one_thread_and_several(kernels, monkeypatch, held, splits):
    cache = Cache(make_spec("nvfp4/calibrated"), [240], group=3)
    (_, *prompt), steps, pages = cache.random([220]), [cache.random([1]) for _ in range(20)], []
    for threads in (1, 2):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        cache.forget()
        cache.pages.fill_(0xFF)
        cache.append(*prompt)
        assert all(cache.error(*step, splits, held=held) < tolerance("nvfp4/calibrated") for step in steps)
        pages.append(cache.pages.clone())
    assert torch.equal(*pages)


@main_kinds
def test_results_do_not_depend_on_chunking(backend, kind):
    cache = Cache(make_spec(kind, 1), [90], group=8, backend=backend)
    inputs, outputs = cache.random([90]), []
    for chunk in (90, 7, 1):
        cache.forget()
        steps = [cache.step(*([x[0][at : at + chunk]] for x in inputs))[0] for at in range(0, 90, chunk)]
        outputs.append(torch.cat(steps))
        assert relative_rms(outputs[-1], outputs[0]) < tolerance(kind), chunk


def test_flat_attention_on_the_largest_codes_does_not_overflow(kernels):
    cache = Cache(make_spec("nvfp4"), [300], group=4)
    q, k, v = cache.random([299])
    cache.append([k[0].sign() * 6], [torch.full_like(v[0], -6)])
    q, k, v = cache.random([1])
    assert cache.error([q[0] * 0], k, v) < 0.01
    cache.forget()
    cache.append([torch.full((299, 2, 64), 6.0)], cache.random([299])[2])
    assert cache.error([torch.ones_like(q[0])], k, v) < 0.01


@pytest.mark.parametrize("kind", ["nvfp4/calibrated", "fp8/calibrated", "fp8_dynamic/calibrated"])
@pytest.mark.parametrize("window", [None, 590])
def test_each_key_gets_its_own_segments_mean_back(backend, kind, window):
    """Past the point where the CUDA kernels list means anew, and past the last segment that has one."""
    spec = replace(make_spec(kind, 1, 32), max_seq_len=640)
    assert ragged_error(spec, backend, past=(730, 700), new=(1, 3), window=window) < tolerance(kind)


def test_the_largest_heads_get_their_means_back_too(backend):
    error = ragged_error(make_spec("nvfp4/calibrated", 1, 272, 16), backend, past=(180,), new=(3,))
    assert error < tolerance("nvfp4/calibrated")


@pytest.mark.parametrize("sizes", [(0, 0), (0, 5), (70, 0), (70, 90)], ids=str)
def test_ring_sizes(backend, sizes):
    spec = replace(make_spec("nvfp4/calibrated", 1, 32), exact_first=sizes[0], exact_recent=sizes[1])
    cache = Cache(spec, [260, 60], backend=backend)
    for new in ([60, 1], [150, 50], [1, 1], [20, 1]):
        assert cache.error(*cache.random(new)) < tolerance("nvfp4/calibrated")
