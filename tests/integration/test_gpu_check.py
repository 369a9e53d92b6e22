"""`make gpu-check`, as far as it runs without a GPU."""

import re
import sys

import pytest
import torch
from torch.autograd import DeviceType

from benchmarks.gpu import check, model, stages
from benchmarks.gpu.stages import Group, Stage
from tests.support import emulator
from tests.support.building import ROOT, run

pytestmark = pytest.mark.emulated

# Importing these then fails, as it does on a host with only torch, cuda-bindings and pytest.
BARE = f"import sys; sys.modules.update(dict.fromkeys({(*stages.FULL_PACKAGE, 'numpy', 'modelopt')}))\n"
RATIO = r"\d+\.\d\dx \("


def test_the_kernel_part_needs_only_torch_cuda_bindings_and_pytest():
    emulator.library()
    program = """
import pytest
from benchmarks import cases, timing
from benchmarks.gpu import kernels
from tests.support import emulator, targets
emulator.emulate(pytest.MonkeyPatch())
kernels.Bench(cases.Case(2, 1, dim=64, tokens=128), 1e9, 0, 2, timing.wall_seconds).run()
targets.GPU_TARGETS = [targets.Target("sm90@emulator", emulated_gpu="sm90")]
sys.exit(pytest.main(["--gpu", "tests/kernels", "-k", "padding_row and calibrated or self_check and nvfp4"]))
"""
    output = run(sys.executable, "-c", BARE + program, cwd=ROOT, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}).stdout
    assert len(re.findall(RATIO, output)) == 2 * 4 + 2 * 3 + 3 * 2
    assert "2 passed" in output


@pytest.fixture
def without_wheels(monkeypatch, tmp_path):
    """So that the stages run on this environment's package, whatever the checkout's wheels/ holds."""
    for module in (check, stages):
        monkeypatch.setattr(module, "WHEELS", tmp_path)


@pytest.mark.usefixtures("without_wheels")
@pytest.mark.post_merge
def test_the_smoke_test_and_the_model_benchmark(tmp_path):
    groups = [each for each in stages.plan(emulated=True) if each.stages[0].name in ("smoke", "model", "tune", "long")]
    passed = check.check("A GPU", groups, tmp_path / "report.md", 800)
    report = (tmp_path / "report.md").read_text()
    assert passed, report
    assert "LLM.generate on nvfp4 gives 8 tokens" in report
    # Prefill and three batches, on each of eleven engines. Then three tiles, and unpacking.
    assert len(re.findall(RATIO, report)) == 4 * (4 + 3 + 2 + 2) + 3 * 2 + 1
    assert "GEMM_TILES = (GemmTile(tokens=16" in report
    assert report.count("| `decode` |") == 3


def test_the_costliest_kernels_come_from_torchs_own_profile(capsys):
    with torch.profiler.profile() as profiler:
        for _ in range(6):
            torch.ones(4).cumsum(0)
    model.print_costliest(profiler.events(), DeviceType.CPU, steps=3)
    assert "| `aten::cumsum` | 2 |" in capsys.readouterr().out
    with pytest.raises(RuntimeError, match="has seen no kernel"):
        model.print_costliest(profiler.events(), DeviceType.CUDA, steps=3)


def stage(title, program, **options):
    return Stage(title.lower(), title, [sys.executable, "-c", program], **options)


def test_the_report_tells_passed_failed_slow_and_absent_stages_apart(tmp_path):
    report, fine = tmp_path / "report.md", stage("A", "print('| a table |')", prints_markdown=True)
    assert check.check("A GPU", [Group(1, [fine, stage("B", "1 / 0", lacking="no tool")])], report, 60)
    assert re.search(r"A \| passed.*B \| not run: no tool.*\n\| a table \|", report.read_text(), re.DOTALL)
    for bad, weight, verdict in (
        (stage("C", "1 / 0"), 60, "ZeroDivisionError"),
        (stage("D", "print('so far')\nwhile 1: pass"), 2, r"(?s)within 2 s.*so far"),
    ):
        assert not check.check("A GPU", [Group(weight, [bad]), Group(120 - weight, [fine])], report, 120)
        assert re.search(verdict, report.read_text())
        assert "A | passed" in report.read_text()


def test_the_report_is_written_after_every_stage(tmp_path):
    report = tmp_path / "new folder" / "report.md"
    reader = stage("B", f"print(open({str(report)!r}).read())")
    assert check.check("A GPU", [Group(1, [stage("A", "pass")]), Group(1, [reader])], report, 60)
    assert re.search(r"    \| A \| passed .*\n    \| B \| not finished", report.read_text())


def test_chosen_stages_run_alone_after_the_preparation():
    chosen = check.choose(stages.plan(emulated=False), ["model", "engine"])
    assert [each.name for group in chosen for each in group.stages] == ["build", "compile", "engine", "engine", "model"]
    assert not {each.stages[0].name for each in check.choose(stages.plan(emulated=False), [])} & {"tune", "long"}
    with pytest.raises(SystemExit, match=r"no stage is called speed; there are: .*kernel-speed"):
        check.choose(stages.plan(emulated=False), ["speed"])


def test_it_says_when_there_is_no_gpu(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["check"])
    with pytest.raises(SystemExit, match="sees no GPU"):
        check.main()
