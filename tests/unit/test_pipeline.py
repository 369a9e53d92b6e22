"""The stage lists, their runner and the Jenkinsfile."""

import json
import os
import sys
from xml.etree import ElementTree

import pytest
import yaml
from click.testing import CliRunner

from jenkins import run as runner
from jenkins.stages import FOLDER, Pipeline, covers
from tests.support.building import ROOT, require_tools, run

PIPELINE = Pipeline.read(FOLDER)
PRE_MERGE = "CPU-Sanity CPU CPU-vLLM EmulatedCUDA A100 L40S H100 H200 B200 RTX5090"
COLLECT = """
import json, sys, pytest
class Printer:
    def pytest_collection_finish(self, session):
        print(json.dumps({item.nodeid: [mark.name for mark in item.iter_markers()] for item in session.items}))
sys.exit(pytest.main(["--collect-only", "-m", "", "-p", "no:cacheprovider", "-qq"], [Printer()]))
"""
TESTS = """
import os, pytest
def test_good(): assert os.environ["CUDA_VISIBLE_DEVICES"] == ""
def test_bad(): assert False
def test_gpus(): assert os.environ["CUDA_VISIBLE_DEVICES"] == "GPU-b,GPU-c"
def test_skipped(): pytest.skip("no model")
def test_crash(): os._exit(7)
"""


def invoke(*flags):
    result = CliRunner().invoke(runner.main, list(map(str, flags)), catch_exceptions=False)
    return result.exit_code, result.output


def test_every_listed_test_exists_and_every_test_is_in_some_stage():
    output = run(sys.executable, "-c", COLLECT, cwd=ROOT).stdout
    tests = json.loads(next(line for line in output.splitlines() if line.startswith("{")))
    taken = {stage.name: [each for each in tests if stage.takes(each, tests[each])] for stage in PIPELINE.stages}
    for stage in PIPELINE.stages:
        assert [entry for entry in stage.tests if not any(covers(entry, each) for each in taken[stage.name])] == []
    for waiver in PIPELINE.waivers:
        assert any(waiver.applies(stage, each) for stage in PIPELINE.stages for each in taken[stage.name]), waiver
    running = {
        each
        for stage in PIPELINE.stages
        for each in taken[stage.name]
        if not stage.kernels and not any(waiver.applies(stage, each) for waiver in PIPELINE.waivers)
    }
    assert tests.keys() - running == set()
    assert sum(each.startswith("tests/accuracy/") for each in running) > 50


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], PRE_MERGE),
        (["--stage-list", "", "--gpu-type", ""], PRE_MERGE),
        (["--stage-list", "B200-Post-Merge, CPU"], "CPU B200-Post-Merge"),
        (["--stage-list", "H100*", "--disable-multi-gpu-test"], "H100 H100-Post-Merge"),
        (["--gpu-type", "a100, H100"], "A100 H100"),
        (["--gpu-type", "H100", "--post-merge"], "H100 H100-Post-Merge H100-2-GPUs"),
        (["--gpu-type", "H100", "--post-merge", "--disable-multi-gpu-test"], "H100 H100-Post-Merge"),
        (["--extra-stage", "L40S-Post-Merge"], f"{PRE_MERGE} L40S-Post-Merge"),
        (["--skip-test", "--post-merge"], "CPU-Sanity"),
        (["--add-multi-gpu-test"], f"{PRE_MERGE} H100-2-GPUs"),
        (["--only-multi-gpu-test"], "H100-2-GPUs"),
        (["--post-merge"], " ".join(stage.name for stage in PIPELINE.stages)),
    ],
)
def test_the_flags_choose_stages(flags, expected):
    status, output = invoke("--list", *flags)
    assert (status, [line.split()[0] for line in output.splitlines()]) == (0, expected.split())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--stage-list", "CPU, H101"], "no stage is called 'H101'; there are: CPU-Sanity, CPU"),
        (["--extra-stage", "x"], "no stage is called 'x'"),
        (["--gpu-type", "V100"], "the GPU type V100 is unknown; there are: A100"),
        (["--only-multi-gpu-test", "--disable-multi-gpu-test"], "contradicts"),
        (["--only-multi-gpu-test", "--gpu-type", "A100"], "these flags leave no stage"),
    ],
)
def test_bad_flags(flags, message):
    status, output = invoke(*flags)
    assert status == 2
    assert message in output


@pytest.fixture
def run_stages(tmp_path, monkeypatch):
    """In a small project, on a machine that has one A100 and two H100s. Gives the status and each verdict."""
    (tmp_path / "lists").mkdir()
    (tmp_path / "pytest.ini").touch()
    (tmp_path / "test_it.py").write_text(TESTS)
    gpus = "0, GPU-a, NVIDIA A100-SXM4-80GB\n1, GPU-b, NVIDIA H100 PCIe\n2, GPU-c, NVIDIA H100 PCIe"
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{gpus}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def run_them(stages, *flags, waivers=()):
        stages = [
            {"name": f"S{i}", "hardware": hardware, "gpus": gpus, "tests": [f"test_it.py::test_{test}"]}
            for i, (test, hardware, gpus) in enumerate((*each.split(), "cpu", 1)[:3] for each in stages)
        ]
        (tmp_path / "lists/stages.yaml").write_text(yaml.dump({"gpu_types": PIPELINE.gpu_types, "stages": stages}))
        (tmp_path / "lists/waivers.yaml").write_text(yaml.dump(list(waivers)))
        status, output = invoke("--lists", tmp_path / "lists", "--post-merge", *flags)
        verdicts = [line[4:11].strip() for line in output.splitlines()[-len(stages) :]]
        for stage, verdict in zip(stages, verdicts, strict=True):
            (case,) = ElementTree.parse(tmp_path / f"build/junit/{stage['name']}.xml").iter("testcase")
            tags = {"passed": [[]], "not run": [["skipped"]], "FAILED": [["failure"], ["error"]]}
            assert [each.tag for each in case] in tags[verdict]
        return status, verdicts

    return run_them


def test_a_stage_without_its_hardware_is_not_run(run_stages, monkeypatch):
    assert run_stages(["good", "gpus B200 1", "gpus A100 2", "gpus H100 2"]) == (
        0,
        ["passed", "not run", "not run", "passed"],
    )
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    assert run_stages(["gpus H100 2", "skipped"]) == (3, ["not run", "not run"])


def test_a_failure_stops_the_run_unless_told_otherwise(run_stages):
    assert run_stages(["bad", "good"]) == (1, ["FAILED", "not run"])
    assert run_stages(["crash", "missing", "good"], "--disable-fail-fast") == (1, ["FAILED", "FAILED", "passed"])


def test_a_waiver_holds_in_its_stages_only(run_stages, tmp_path):
    waiver = {"test": "test_it.py::test_bad", "stages": ["S0"], "reason": "it is <broken>"}
    assert run_stages(["bad", "bad"], waivers=[waiver]) == (1, ["not run", "FAILED"])
    assert "waived: it is &lt;broken&gt;" in (tmp_path / "build/junit/S0.xml").read_text()


@pytest.mark.post_merge
def test_the_jenkinsfile_passes_a_groovy_linter(tmp_path):
    require_tools("npx", "java")
    linter = "npx", "--yes", "npm-groovy-lint@15.2.2", "--noserver", "--no-insight", "--failon", "warning"
    options = "--config", "recommended-jenkinsfile", "Jenkinsfile"
    assert "Jenkinsfile" in run(*linter, *options, cwd=FOLDER).stdout
    (tmp_path / "Jenkinsfile").write_text((FOLDER / "Jenkinsfile").read_text().replace("pipeline {", "pipeline {{"))
    with pytest.raises(AssertionError, match="NglParseError"):
        run(*linter, *options, cwd=tmp_path)
