"""The CUDA kernels through the real NVRTC, which needs no GPU, and the cache of what it builds."""

import logging
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks import sass
from tensorrt_llm.errors import GpuError
from tensorrt_llm.quantization.formats import FORMATS
from tests.support import emulator
from tests.support.building import cmake_build, require_tools, run

if sys.platform != "linux":
    pytest.skip("the tests' NVRTC is installed on Linux only", allow_module_level=True)

from tensorrt_llm._torch.kernels.cuda import compiler, driver

pytestmark = pytest.mark.emulated

GPU_FORMATS = [name for name in FORMATS if name != "float32"]
# Every architecture, format and head size at least once.
SAMPLE = {
    ("nvfp4", 128, "sm_80"),
    ("fp8", 64, "sm_86"),
    ("float16", 512, "sm_89"),
    ("nvfp4", 128, "sm_90"),
    ("fp8_dynamic", 128, "sm_100a"),
    ("bfloat16", 128, "sm_103a"),
    ("nvfp4", 128, "sm_120a"),
    ("nvfp4", 256, "sm_121a"),
    ("nvfp4", 64, compiler.GENERIC),
}
VARIANTS = [
    pytest.param(name, dim, architecture, marks=[] if (name, dim, architecture) in SAMPLE else [pytest.mark.post_merge])
    for name in GPU_FORMATS
    for dim in compiler.HEAD_DIMS
    for architecture in (*compiler.ARCHITECTURES.values(), compiler.GENERIC)
]
SMALLEST = compiler.Variant(FORMATS["float16"].kernel_id, 64, compiler.GENERIC)


@pytest.mark.parametrize(("cache_format", "dim", "architecture"), VARIANTS)
def test_a_variant_compiles_and_the_usual_heads_spill_nothing(cache_format, dim, architecture):
    built = sass.build(cache_format, dim, architecture)
    assert all(f"tllm_{kernel}".encode() in built.image for kernel in driver.KERNELS)
    if architecture != compiler.GENERIC and dim <= 128:
        spilled = {kernel: usage.spilled_bytes for kernel, usage in built.usage.items()}
        assert spilled == dict.fromkeys(driver.KERNELS, 0)


@pytest.mark.parametrize(("architecture", "converts"), [("sm_80", False), ("sm_90", False), ("sm_120a", True)])
def test_the_decode_loop(architecture, converts):
    loop = sass.decode_loop(sass.build("nvfp4", 128, architecture))
    assert sum(opcode.startswith("HMMA") for opcode in loop) == 32  # It is the loop, and covers one span.
    assert sass.per_value(loop, 128) <= 3.1
    assert {opcode for opcode in loop if opcode.startswith(("LDG", "LD."))} == {"LDGSTS.E.BYPASS.128", "LDGDEPBAR"}
    assert any("E2M1" in opcode for opcode in loop) == converts


def test_each_gpu_gets_its_own_build_or_the_generic_one():
    chosen = [compiler.architecture_for(capability) for capability in (80, 87, 90, 100, 110, 121, 130)]
    assert chosen == ["sm_80", "compute_80", "sm_90", "sm_100a", "compute_80", "sm_121a", "compute_80"]
    with pytest.raises(ValueError, match=r"sm_75 but the kernels need sm_80 .*VANILLA"):
        compiler.architecture_for(75)


def test_a_failed_compilation_says_why():
    with pytest.raises(GpuError, match=r"(?s)do not compile for sm_1 .*VANILLA.*architecture"):
        compiler.compile_variant(SMALLEST._replace(architecture="sm_1"))


def test_ptx_that_is_too_new_for_the_driver_names_both_versions_and_the_remedy(monkeypatch):
    emulator.emulate_driver(monkeypatch)
    monkeypatch.setattr(compiler, "image_of", lambda variant: compiler.compile_variant(SMALLEST)[0])
    with pytest.raises(GpuError, match=r"PTX from NVRTC 1\d\.\d+, but .* up to CUDA 12\.2; update the driver"):
        driver.gpu(0).module(SMALLEST.format_id, SMALLEST.head_dim)


@pytest.fixture
def compiled(monkeypatch, tmp_path):
    """The variants that a stand-in for the compiler is asked for."""
    calls = []
    monkeypatch.setenv("TLLM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler, "compile_variant", lambda variant: calls.append(variant) or (b"image", ""))
    return calls


def test_a_build_is_kept_until_its_source_changes(compiled, monkeypatch):
    other = SMALLEST._replace(head_dim=128)
    assert [compiler.image_of(variant) for variant in (SMALLEST, SMALLEST, other)] == [b"image"] * 3
    assert compiled == [SMALLEST, other]
    edited = compiler._sources() | {"common/compiler.h": b""}
    monkeypatch.setattr(compiler, "_sources", lambda: edited)
    compiler.image_of(SMALLEST)
    assert len(compiled) == 3


@pytest.mark.parametrize("damage", [lambda x: x[:-1], lambda x: b"", lambda x: x[:-1] + b"?"])
def test_a_damaged_build_is_replaced(compiled, tmp_path, damage, caplog):
    compiler.image_of(SMALLEST)
    (path,) = (tmp_path / "kernels").iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert compiler.image_of(SMALLEST) == compiler.image_of(SMALLEST) == b"image"
    assert len(compiled) == 2
    assert "is damaged" in caplog.text


def test_a_folder_that_cannot_be_written_costs_only_the_caching(compiled, tmp_path, caplog):
    (tmp_path / "kernels").touch()
    with caplog.at_level(logging.WARNING):
        assert compiler.image_of(SMALLEST) == b"image"
    assert "set TLLM_CACHE_DIR" in caplog.text


def test_processes_that_compile_at_once_leave_one_whole_file(compiled, tmp_path):
    program = f"from {compiler.__name__} import *; print(len(image_of({SMALLEST!r})))"
    with ThreadPoolExecutor() as pool:
        sizes = set(pool.map(lambda _: int(run(sys.executable, "-c", program).stdout), range(3)))
    assert sizes == {len(compiler.image_of(SMALLEST))}
    assert not compiled
    assert len(os.listdir(tmp_path / "kernels")) == 1


@pytest.mark.post_merge
def test_cmake_compiles_the_kernels_ahead_of_time():
    require_tools("nvcc")
    folder = cmake_build("cuda-check", "-DTLLM_CUDA_CHECK=ON", "-DCMAKE_CUDA_ARCHITECTURES=90-real")
    assert len(list(folder.rglob("kernels.cu.o"))) == len(GPU_FORMATS) * len(compiler.HEAD_DIMS)
