"""What append writes: against ModelOpt, against the torch twin, and against the original values."""

import pytest
import torch

from tensorrt_llm._torch.kv_cache.layout import pack, unpack
from tensorrt_llm.quantization import nvfp4
from tensorrt_llm.quantization.calibration import fit_transform
from tensorrt_llm.quantization.moments import Moments, second_moment
from tensorrt_llm.quantization.recipes import Transform, flat_orthogonal
from tests.support import reference, targets
from tests.support.cache import ALL_KINDS, Cache, make_spec
from tests.support.reference import relative_rms


def awkward_blocks():
    """[blocks, 16]: Gaussians of every size, ties of codes and of scales, zeros, and saturation."""
    ties = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -0.25, -0.75, -1.25, -1.75, -2.5, -3.5, -5, -0.0])
    scales = reference.E4M3[1:127, None].float()
    special = torch.zeros(5, 16)
    special[1], special[2, 3], special[3], special[4] = 1e-30, -2.0, ties * 1e4, -1e-4
    gaussian = torch.randn(2048, 16) * torch.logspace(-5, 5, 2048)[:, None]
    return torch.cat([ties * scales, ties * (scales[1:] + scales[:-1]) / 2, special, gaussian])


def written(cache):
    return unpack(cache.spec, cache.pages[cache.blocks[0].long()].cpu())


@pytest.mark.parametrize("global_scale", [1.0, 0.25, 0.0137])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_plain_equals_modelopt(backend, global_scale, dtype):
    if targets.active.device == "cuda":  # A GPU host may be bare. The next test holds it to the same codes.
        pytest.importorskip("modelopt")
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    x = (awkward_blocks() * global_scale).view(-1, 1, 64).to(dtype)
    cache = Cache(make_spec("nvfp4", 1, scales=(global_scale, global_scale)), [len(x)], 1, backend=backend)
    cache.append([x], [x])
    codes, scales, _ = NVFP4QTensor.quantize(x[:, 0].float(), 16, weights_scaling_factor_2=torch.tensor(global_scale))
    for side in written(cache):
        assert torch.equal(side.scales[0], scales.view(torch.uint8))
        assert torch.equal(side.codes[0], codes._quantized_data)


@pytest.mark.parametrize("global_scale", [1.0, 0.0137])
@pytest.mark.parametrize("kind", ["fp8", "fp8_dynamic", "nvfp4"])
def test_plain_append_writes_the_same_pages_everywhere(kernels, kind, global_scale):
    """Byte for byte as torch does on the CPU, in ragged steps that share tiles and words between them."""
    x = (awkward_blocks() * global_scale).view(-1, 1, 64)
    cache = Cache(make_spec(kind, 1, scales=(global_scale, global_scale)), [len(x)], 1)
    for part in x.split([3, 1, 29, len(x) - 33]):
        cache.append([part], [part])
    encoded = cache.spec.format.encode(x.transpose(0, 1), global_scale, False, None)
    assert torch.equal(cache.pages[cache.blocks[0].long()].cpu(), pack(cache.spec, encoded, encoded))


@pytest.mark.parametrize("kind", ["bfloat16", "float16", "fp8"])
def test_conversions_round_as_torch_does(kernels, kind):
    halves = torch.arange(-(2**15), 2**15).short().view(torch.float16).float()
    halves = halves[halves.isfinite()].sort().values
    x = torch.cat([halves, halves[1:] / 2 + halves[:-1] / 2, torch.tensor([65519.0])]).view(-1, 1, 256)
    cache = Cache(make_spec(kind, 1, 256, tokens_per_block=16), [len(x)], 1)
    cache.append([x], [x])
    element = cache.spec.format.element
    expected = x.clamp(torch.finfo(element).min, torch.finfo(element).max).to(element)
    assert torch.equal(written(cache)[0].codes[0], expected[:, 0].view(torch.uint8))


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_the_kernels_write_what_torch_writes(kernels, kind):
    spec = make_spec(kind, 2, 72, 32)
    ours, twin = Cache(spec, [128]), Cache(spec, [128], backend="VANILLA")
    for count in (5, 1, 122):
        _, k, v = ours.random([count])
        ours.append(k, v), twin.append(k, v)
    for a, b in zip(ours.stored(0), twin.stored(0), strict=True):
        # A product's last bit can tip a tie, and with feedback the rest of that vector follows.
        alike = torch.isclose(a, b, rtol=1e-5, atol=0).all(-1).double().mean()
        assert alike >= (0.98 if "/" in kind else 1)


@pytest.mark.parametrize(
    ("kind", "limit"),
    [("bfloat16", 0.002), ("fp8", 0.028), ("fp8_dynamic", 0.027), ("nvfp4", 0.098), ("nvfp4/rotated", 0.084)],
)
def test_format_error_on_gaussian_values(backend, kind, limit):
    cache = Cache(make_spec(kind), [256], backend=backend).fill([256])
    for stored, original, side in zip(
        cache.stored(0), cache.originals(0), (cache.spec.key, cache.spec.value), strict=True
    ):
        assert 0.8 * limit < relative_rms(reference.from_stored(stored, side), original) < limit


@pytest.mark.parametrize("factor", [1e4, 1e-4])
def test_dynamic_fp8_does_not_mind_the_size_of_its_inputs(backend, factor):
    cache = Cache(make_spec("fp8_dynamic"), [100, 100], backend=backend)
    steps, outputs = [cache.random([90, 90]), cache.random([1, 10])], []
    for size in (1, factor):
        cache.forget()
        for q, k, v in steps:
            out = cache.step([x / size for x in q], [x * size for x in k], [x * size for x in v])
        outputs.append(torch.cat(out) / size)
    assert relative_rms(*outputs) < 1e-3


@pytest.mark.parametrize("kind", ["float32", "bfloat16", "fp8", "fp8_dynamic", "nvfp4"])
@pytest.mark.parametrize("tokens_per_block", [16, 64])
def test_unpack_follows_the_documented_layout_and_pack_undoes_it(kind, tokens_per_block):
    cache = Cache(make_spec(kind, 3, 80, 32, tokens_per_block), [128]).fill([128])
    sides = written(cache)
    for side, stored in zip(sides, cache.stored(0), strict=True):
        torch.testing.assert_close(cache.spec.format.decode(side, 1.0).double(), stored, rtol=1e-6, atol=0)
    assert torch.equal(pack(cache.spec, *sides), cache.pages[cache.blocks[0].long()])


@pytest.mark.parametrize("dim", [16, 64, 80, 96, 112, 192])
def test_the_rotation_is_orthogonal_and_flat(dim):
    matrix = flat_orthogonal(dim)
    torch.testing.assert_close(matrix @ matrix.T, torch.eye(dim, dtype=torch.float64))
    assert matrix.abs().max() <= (2.001 / dim) ** 0.5


def test_each_step_of_the_recipe_lowers_the_error_that_the_reader_sees():
    mix = torch.randn(64, 64) * torch.logspace(0, -1.5, 64)[:, None]
    x = torch.randn(1, 4096, 64) @ mix + 2 * torch.randn(64)
    queries = torch.randn(1, 4096, 64) @ (torch.randn(64, 64) * torch.logspace(0, -1.5, 64)[:, None])
    transform = fit_transform(Moments().add(x), second_moment(queries))
    stored = (x - transform.mean) @ transform.basis
    assert stored.square().mean() == pytest.approx(1, rel=0.05)

    def seen(search, feedback):
        error = nvfp4.dequantize(*nvfp4.quantize(stored, 1.0, search, feedback)) - stored
        return (error @ transform.inverse * queries).sum(-1).std()

    plain = ((nvfp4.dequantize(*nvfp4.quantize(x)) - x) * queries).sum(-1).std()
    assert seen(False, None) < 0.6 * plain
    assert seen(True, None) < 0.92 * seen(False, None)
    between_blocks = transform.feedback * (torch.arange(64)[:, None] // 16 != torch.arange(64) // 16)
    assert seen(True, between_blocks) < 0.92 * seen(True, None)
    assert seen(True, transform.feedback) < 0.97 * seen(True, between_blocks)


def test_a_key_is_rounded_for_the_query_that_it_expects(backend):
    """That query is the key itself here, and with this feedback it sees the plain rounding errors."""
    spec, identity = make_spec("nvfp4/calibrated", 1), torch.eye(64)[None]
    errors = []
    for query_map in (None, torch.cat([identity, torch.zeros(1, 1, 64)], 1)):
        keys = Transform(identity, None, torch.zeros(1, 64, 64), None, query_map)
        cache = Cache(spec.with_transforms(keys, spec.value.transform), [256], backend=backend).fill([256])
        original = cache.originals(0)[0]
        error = cache.stored(0)[0] - original
        errors.append((float((error * original).sum(-1).square().mean().sqrt()), float(error.std())))
    (along, overall), (aimed_along, aimed_overall) = errors
    assert aimed_along < 0.35 * along
    assert aimed_overall < 1.05 * overall


@pytest.mark.parametrize("value", [0.0, 0.1])
def test_a_constant_head_calibrates(value):
    transform = fit_transform(Moments().add(torch.full((1, 100, 32), value)), torch.zeros(1, 32, 32))
    assert all(x.isfinite().all() for x in (transform.basis, transform.inverse, transform.feedback))
