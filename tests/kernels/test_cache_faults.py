"""Kinds of fault that quantized KV caches have shipped, each as a test of every format and kernel path."""

import itertools

import pytest
import torch

from tensorrt_llm._torch.kernels.attention import AttentionOptions, paged_attention
from tensorrt_llm._torch.kv_cache.pool import PagePool
from tests.support import reference, targets
from tests.support.cache import MAIN_KINDS, Cache, joined, make_spec, on_device, tolerance
from tests.support.reference import relative_rms

main_kinds = pytest.mark.parametrize("kind", MAIN_KINDS)


def same_bits(a, b):
    return all(torch.equal(x.view(torch.int32), y.view(torch.int32)) for x, y in zip(a, b, strict=True))


@pytest.mark.parametrize("kind", ["bfloat16", "fp8", "fp8_dynamic", "nvfp4"])
def test_each_scale_meets_its_own_token_and_block(backend, kind):
    cache = Cache(make_spec(kind), [71, 75], group=4, backend=backend)
    grid = reference.E2M1.float()[torch.randint(16, (70, 2, 4, 16))]
    grid[..., 0] = 6
    v = (grid * 2.0 ** torch.randint(-3, 4, (70, 2, 4, 1))).flatten(2)
    cache.append([v / 16, v / 16], [v, v])
    assert relative_rms(cache.stored(0)[1], v.transpose(0, 1)) <= (0.04 if kind == "fp8_dynamic" else 0)
    assert cache.error(*cache.random([1, 5])) < tolerance(kind)


@main_kinds
def test_stale_bytes_never_reach_a_result(backend, kind):
    lengths, spec = [1, 31, 32, 33, 36, 37], make_spec(kind)
    caches = [Cache(spec, [64] * 6, fill=fill, backend=backend) for fill in (0, 0xFF, 0x7E)]
    for steps in ([lengths], [[n - 1 for n in lengths], [1] * 6]):
        for counts in steps:
            inputs = caches[0].random(counts)
            zeroed, *others = (cache.step(*inputs) for cache in caches)
            assert torch.cat(zeroed).isfinite().all()
            assert all(same_bits(zeroed, other) for other in others)
        caches = [Cache(spec, [64] * 6, fill=fill, backend=backend) for fill in (0, 0xFF, 0x7E)]


@main_kinds
def test_zero_and_tiny_blocks(backend, kind):
    cache = Cache(make_spec(kind), [61, 63], backend=backend)
    x = torch.zeros(60, 2, 64)
    x[20:40], x[40:, :, 5] = 1e-30, 1.5
    cache.append([x, x], [x, x])
    assert all(side.isfinite().all() for side in cache.stored(0))
    if "/" not in kind:
        assert all((side[x.transpose(0, 1) == 0] == 0).all() for side in cache.stored(0))
    q, k, v = cache.random([1, 3])
    assert torch.cat(cache.step([x * 0 for x in q], k, v)).isfinite().all()


@pytest.mark.parametrize("kind", [*MAIN_KINDS, "float16", "nvfp4/rotated"])
@pytest.mark.parametrize("size", [1e4, 6e4, 7e4])
def test_large_keys_stay_finite_unless_they_overflow_float16(backend, kind, size):
    cache = Cache(make_spec(kind), [81, 85], backend=backend)
    overflows = size > {"float16": 65504, "nvfp4/rotated": 2e4, "nvfp4/calibrated": 2e4}.get(kind, torch.inf)
    for counts in ([80, 80], [1, 5]):
        q, k, v = cache.random(counts)
        out = torch.cat([each[-1:] for each in cache.step(q, [x.sign() * size for x in k], v)])
        assert out.isnan().all() if overflows else out.isfinite().all()


@pytest.mark.parametrize("kind", [*MAIN_KINDS, "float16", "fp8/calibrated"])
def test_one_nan_or_infinity_reaches_every_later_query(backend, kind):
    """Each sequence has its own fault: in a key or a value, too far back for the ring, and read by either kernel."""
    cases = list(itertools.product([0, 1], [torch.nan, torch.inf, -torch.inf], [1, 2]))
    cache = Cache(make_spec(kind, 2, 32), [60] * len(cases), group=1, backend=backend)
    _, *sides = cache.random([58] * len(cases))
    for index, (side, poison, _) in enumerate(cases):
        sides[side][index][9 + index, 0, 21] = poison
    cache.append(*sides)
    for case, out in zip(cases, cache.step(*cache.random([new for *_, new in cases])), strict=True):
        poisoned, other_head = out.chunk(2, 1)
        assert poisoned.isnan().any(1).all(), case
        assert other_head.isfinite().all(), case


@main_kinds
def test_a_nan_query_gives_nan(backend, kind):
    cache = Cache(make_spec(kind, 1, 32), [42, 42], group=1, backend=backend).fill([40, 40])
    q, k, v = cache.random([1, 2])
    for each in q:
        each[-1, 0, 21] = torch.nan
    assert all(out[-1].isnan().all() and out[:-1].isfinite().all() for out in cache.step(q, k, v))


def test_calibration_loses_nothing_to_a_key_bias(backend):
    def error(kind, bias):
        torch.manual_seed(0)
        bias = bias * torch.randn(2, 64)
        samples = [torch.randn(2, 1024, 64) + bias[:, None], torch.randn(2, 1024, 64)]
        cache = Cache(make_spec(kind, samples=samples), [200], backend=backend)
        q, k, v = cache.random([200])
        (out,) = cache.step(q, [k[0] + bias], v)
        return relative_rms(out, reference.attention(q[0].transpose(0, 1), cache.originals(0), None, 1 / 8))

    assert error("nvfp4/calibrated", 100) < 1.05 * error("nvfp4/calibrated", 0)
    assert error("nvfp4", 100) > 5 * error("nvfp4", 0)


@main_kinds
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_one_sequence_cannot_poison_another(backend, kind, poison):
    spec = make_spec(kind)
    clean, poisoned = (Cache(spec, [70, 70], backend=backend) for _ in range(2))
    for counts in ([60, 60], [1, 1]):
        q, k, v = clean.random(counts)
        bad = [[torch.full_like(x[0], poison), x[1]] for x in (k, v)]
        assert same_bits(clean.step(q, k, v)[1:], poisoned.step(q, *bad)[1:])
    clean.forget(), poisoned.forget()
    for counts in ([38, 38], [1, 1]):
        inputs = clean.random(counts)
        assert same_bits(clean.step(*inputs), poisoned.step(*inputs))


@main_kinds
def test_a_copied_page_carries_its_scales(backend, kind):
    cache = Cache(make_spec(kind), [101], backend=backend).fill([100])
    moved = Cache(cache.spec, [101], backend=backend, pages=cache.pages.flip(0))
    last = len(cache.pages) - 1
    moved.blocks, moved.rings = last - cache.blocks, last - cache.rings
    moved.keys, moved.values = list(cache.keys), list(cache.values)
    inputs = cache.random([1])
    assert same_bits(cache.step(*inputs), moved.step(*inputs))


@main_kinds
def test_a_page_beyond_4_gib(in_process, kind):
    spec, plain = make_spec(kind), make_spec(kind.partition("/")[0])
    pool = PagePool([plain], 2**32 // spec.page_bytes + 100, targets.active.device)  # On a CPU it stays sparse.
    cache = Cache(spec, [80, 80], backend=in_process, pages=pool.layers[0].pages).fill([70, 70])
    assert int(cache.blocks.min()) * spec.page_bytes > 2**32
    assert cache.error(*cache.random([1, 10])) < tolerance(kind)


@main_kinds
def test_views_of_a_fused_tensor(kernels, kind):
    spec = make_spec(kind)
    fused = on_device(torch.randn(41, 512))
    fused[:, 384:] /= 100
    outputs = []
    for prepare in (lambda x: x, torch.Tensor.contiguous, lambda x: x.T.contiguous().T):
        cache = Cache(spec, [40, 1])
        q, k, v = map(prepare, fused.split([256, 128, 128], 1))
        tables = cache.tables(*(x.cpu().reshape(41, 2, 64).split([40, 1]) for x in (k, v)))
        outputs.append((paged_attention(q, k, v, cache.layer, tables, AttentionOptions(0.125)), cache.pages))
    assert all(same_bits(outputs[0], other) for other in outputs[1:])


@main_kinds
def test_a_padding_row_writes_nothing(kernels, kind):
    cache = Cache(make_spec(kind), [50, 50]).fill([40, 40])
    theirs = torch.cat([cache.blocks[1], cache.rings[1]]).long()
    before = cache.pages[theirs]
    q, k, v = cache.random([1, 1])
    tables = cache.tables([k[0], k[1][:0]], [v[0], v[1][:0]])
    out = paged_attention(*map(joined, (q, k, v)), cache.layer, tables, AttentionOptions(0.125))
    assert torch.equal(cache.pages[theirs], before)
    assert not out[1].any()
    assert relative_rms(out[:1].cpu(), cache.expected(0, q[0])) < tolerance(kind)


@main_kinds
def test_the_op_compiles_as_one_graph_and_takes_new_lengths(in_process, kind):
    if targets.active.device == "cuda" and torch.cuda.get_device_name(0).startswith("Emulated"):
        pytest.skip("the stand-in for a GPU cannot be traced; sm90@emulator runs this test")
    cache, graphs = Cache(make_spec(kind), [80, 80]).fill([40, 9]), []
    torch.compiler.reset()

    @torch.compile(fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph)
    def step(q, k, v, tables):
        return paged_attention(q * 2, k, v, cache.layer, tables, AttentionOptions(0.125))

    for counts in ([1, 6], [30, 1], [1, 1]):
        q, k, v = cache.random(counts)
        out = step(*map(joined, (q, k, v)), cache.tables(k, v))
        expected = torch.cat([cache.expected(index, x * 2) for index, x in enumerate(q)])
        assert relative_rms(out.cpu(), expected) < tolerance(kind)
    assert len(graphs) == 1


@pytest.mark.parametrize(
    ("table", "index", "value", "message"),
    [
        ("blocks", (0, 1), 99, "outside the pool"),
        ("blocks", (0, 0), -1, "outside the pool"),
        ("rings", (1, 3), 99, "outside the pool"),
        ("sequences", (0, 2), 64, "more pages than"),
        ("sequences", (0, 2), -1, "length outside"),
        ("sequences", (1, 0), 0, "overlap"),
        ("sequences", (1, 1), 2, "outside the inputs"),
        ("sequences", (1, 4), 33, "more exact tokens"),
    ],
)
def test_bad_tables_are_refused_before_anything_is_written(table, index, value, message):
    cache = Cache(make_spec("nvfp4/rotated"), [64, 64]).fill([40, 40])
    before = cache.pages.clone()
    q, k, v = cache.random([1, 1])
    tables = cache.tables(k, v)
    getattr(tables, table)[index] = value
    with pytest.raises(ValueError, match=message):
        paged_attention(*map(joined, (q, k, v)), cache.layer, tables, AttentionOptions(1.0))
    assert torch.equal(cache.pages, before)


@main_kinds
@pytest.mark.parametrize("window", [1, 20, 70])
def test_no_page_behind_the_window_is_touched(backend, kind, window):
    cache = Cache(make_spec(kind, 1, 32, tokens_per_block=16), [200, 220], backend=backend).fill([175, 176])
    listed = cache.blocks.clone()
    cache.blocks[torch.arange(14) < (torch.tensor([[176], [177]]) - window) // 16] = -(2**30)
    q, k, v = cache.random([1, 40])
    outputs, cache.blocks = cache.step(q, k, v, window=window), listed
    for index, out in enumerate(outputs):
        assert relative_rms(out, cache.expected(index, q[index], window=window)) < tolerance(kind)
