"""`make gpu-check`, as far as it runs without a GPU."""

import re
import sys

import pytest

from benchmarks import gpu_check, gpu_model
from benchmarks.gpu_check import Stage
from tests.support import emulator
from tests.support.building import ROOT, run
from tests.support.models import tiny_config

pytestmark = pytest.mark.emulated

# Importing these then fails, as it does on a host with only torch, cuda-python and pytest.
BARE = f"import sys; sys.modules.update(dict.fromkeys({(*gpu_check._FULL_PACKAGE, 'numpy', 'modelopt')}))\n"
RATIO = r"\d+\.\d\dx \("


def test_the_kernel_part_needs_only_torch_cuda_python_and_pytest():
    emulator.library()
    program = """
import pytest
from benchmarks import cases, gpu_kernels, timing
from tests.support import emulator, targets
emulator.emulate(pytest.MonkeyPatch())
gpu_kernels.Bench(cases.Case(2, 1, dim=64, tokens=128), 1e9, 0, 2, timing.wall_seconds).run()
targets.GPU_TARGETS = [targets.Target("sm90@emulator", emulated_gpu="sm90")]
sys.exit(pytest.main(["--gpu", "tests/kernels", "-k", "padding_row and calibrated or self_check and nvfp4"]))
"""
    output = run(sys.executable, "-c", BARE + program, cwd=ROOT, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}).stdout
    assert len(re.findall(RATIO, output)) == 2 * 4 + 2 * 3 + 3 * 2
    assert "2 passed" in output


def test_the_model_benchmark(monkeypatch, capsys):
    emulator.emulate(monkeypatch)
    gpu_model.compare(tiny_config("llama", dtype="bfloat16"), ["nvfp4", "bfloat16"], batch=2, tokens=40, rounds=2)
    assert len(re.findall(RATIO, capsys.readouterr().out)) == 2


def test_the_report_tells_passed_failed_slow_and_absent_stages_apart(tmp_path):
    def stage(title, program, seconds=60, **options):
        return Stage(title, [sys.executable, "-c", program], seconds, **options)

    report, fine = tmp_path / "report.md", stage("A", "print('| a table |')", prints_markdown=True)
    assert gpu_check.check("A GPU", [[fine, stage("B", "1 / 0", lacking="no tool")]], report)
    assert re.search(r"A \| passed.*B \| not run: no tool.*\n\| a table \|", report.read_text(), re.DOTALL)
    for bad, verdict in (
        (stage("C", "1 / 0"), "ZeroDivisionError"),
        (stage("D", "while 1: pass", 0.5), "within 0.5 s"),
    ):
        assert not gpu_check.check("A GPU", [[bad], [fine]], report)
        assert verdict in report.read_text()


def test_it_ends_within_eight_minutes_and_says_when_there_is_no_gpu(monkeypatch):
    assert sum(max(stage.seconds for stage in group) for group in gpu_check.plan()) < 8 * 60
    monkeypatch.setattr(sys, "argv", ["gpu_check"])
    with pytest.raises(SystemExit, match="sees no GPU"):
        gpu_check.main()
