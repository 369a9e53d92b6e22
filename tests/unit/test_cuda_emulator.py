"""That the kernel tests would notice a fault in the CUDA source, and that they pass under sanitizers."""

import os
import shutil
import sys

import pytest

from tensorrt_llm.errors import GpuError
from tests.kernels import test_attention_kernels, test_cache_faults, test_quantizers
from tests.support import emulator, targets
from tests.support.building import ROOT, run

pytestmark = pytest.mark.emulated


def formats(kind="nvfp4"):
    return lambda: test_attention_kernels.test_every_format_and_recipe("TRTLLM", kind)


def stale_bytes(kind):
    return lambda: test_cache_faults.test_stale_bytes_never_reach_a_result("TRTLLM", kind)


def head_sizes():
    test_attention_kernels.test_each_query_head_keeps_its_own_size("TRTLLM", "nvfp4")


def few_heads():
    test_attention_kernels.test_splits_merge("TRTLLM", "nvfp4", 1)


def written_pages():
    test_quantizers.test_plain_append_writes_the_same_pages_everywhere("TRTLLM", "nvfp4", 1.0)


# A name: the file, its right text, the wrong one, and the test that must then fail.
FAULTS = {
    "swapped nibble in append": (
        "format_nvfp4.h",
        "codes[0] | codes[1] << 4",
        "codes[1] | codes[0] << 4",
        written_pages,
    ),
    "swapped nibble in unpack": ("nvfp4_span.h", "pair % 2 + pair / 2 * 4", "pair % 2 + (1 - pair / 2) * 4", formats()),
    "wrong scale index of keys": ("nvfp4_span.h", "steps[2 * m + i % 2]", "steps[2 * m + i / 2]", formats()),
    "wrong scale index of values": ("nvfp4_span.h", "4 * b + lane_column()", "4 * b + (lane_column() ^ 1)", formats()),
    "missing barrier before a span": ("sources.h", "sync<kThreads>();  // Each thread", "//", formats()),
    "missing barrier after a span": ("sources.h", "sync<kThreads>();  // The next step", "//", formats("bfloat16")),
    "missing barrier in append": ("format_nvfp4.h", "sync_block();  // Other threads", "//", written_pages),
    "missing barrier in combine": ("combine.h", "sync_block();  // Another warp", "//", few_heads),
    "missing wait for copies": ("sources.h", "wait_copies<kStages - 1>", "wait_copies<kStages>", formats()),
    "unmasked tail in decode": ("decode.h", "source.holds(index, Span::token(m))", "true", formats()),
    "stale scales left in a tile": (
        "format_nvfp4.h",
        "token > slot.token && slot.is_last",
        "false",
        stale_bytes("nvfp4"),
    ),
    "unmasked tail of rows": (
        "sources.h",
        "value_dim, holds(span, token)}",
        "value_dim, true}",
        stale_bytes("bfloat16"),
    ),
    "wrong fragment lane in decode": (
        "decode.h",
        "row(2 * lane_column() + c)",
        "row(lane_column() + 4 * c)",
        head_sizes,
    ),
    "wrong fragment lane in prefill": ("prefill.h", "key_at = rightward()", "key_at = downward()", formats()),
}


def planted(folder, file, right, wrong):
    path = shutil.copytree(ROOT / "cpp", folder / "cpp") / "kernels/nvfp4_kv/cuda" / file
    assert path.read_text().count(right) == 1
    path.write_text(path.read_text().replace(right, wrong))
    return folder / "cpp"


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.post_merge
def test_a_planted_fault_is_caught(fault, tmp_path, monkeypatch):
    file, right, wrong, test = FAULTS[fault]
    with targets.use(targets.Target("sm90@emulator", emulated_gpu="sm90"), monkeypatch):
        test()
        emulator.emulate(monkeypatch, sources=planted(tmp_path, file, right, wrong))
        with pytest.raises((AssertionError, GpuError)):
            test()


def run_sanitized(sanitizer, *arguments):
    """Python itself is not instrumented, so the sanitizer's runtime must be loaded ahead of it."""
    emulator.library()
    runtimes = [
        run("g++", f"-print-file-name={name}").stdout.strip() for name in (f"lib{sanitizer}.so", "libstdc++.so")
    ]
    settings = {
        emulator.SANITIZER_VARIABLE: sanitizer,
        "LD_PRELOAD": os.pathsep.join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0",
        "TSAN_OPTIONS": "halt_on_error=1:ignore_interceptors_accesses=1",
        "OMP_NUM_THREADS": "1",
    }
    return run(sys.executable, *arguments, env=settings, cwd=ROOT).stdout


@pytest.mark.post_merge
@pytest.mark.parametrize("sanitizer", emulator.SANITIZERS)
@pytest.mark.timeout(7200)
def test_the_kernel_tests_pass_under_a_sanitizer(sanitizer):
    options = "--capture=sys", "-p", "no:cacheprovider", "--timeout=0"
    assert " passed" in run_sanitized(sanitizer, "-m", "pytest", *options, "tests/kernels", "-k", "emulator")


@pytest.mark.post_merge
@pytest.mark.parametrize(
    ("sanitizer", "file", "right", "wrong", "report"),
    [
        ("tsan", "format_nvfp4.h", "replace_bits(word, mask, bits)", "*word = (*word & ~mask) | bits", "data race"),
        ("asan", "plan.h", "i < scratch.max_pieces", "i < scratch.max_pieces + 8", "heap-buffer-overflow"),
    ],
)
def test_a_sanitizer_sees_what_gives_no_wrong_result(tmp_path, sanitizer, file, right, wrong, report):
    program = f"""
import pathlib, pytest
from tests.support import cache, emulator
emulator.emulate(pytest.MonkeyPatch(), sources=pathlib.Path({str(planted(tmp_path, file, right, wrong))!r}))
filled = cache.Cache(cache.make_spec("nvfp4", 1), [50]).fill([3])
filled.step(*filled.random([40]))
"""
    with pytest.raises(AssertionError, match=report):
        run_sanitized(sanitizer, "-c", program)
