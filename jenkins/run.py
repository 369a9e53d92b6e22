"""Runs stages of the pipeline on this machine, and writes a JUnit file for each.

The status is 0 if all that could run have passed, 1 if one has failed, 2 for bad flags, and 3 if none could run.
"""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, Literal, NamedTuple
from xml.etree import ElementTree

import click
import yaml

from benchmarks.peers.vllm_environment import vllm_python
from jenkins.hardware import find_gpus
from jenkins.stages import FOLDER, Pipeline, Request, Stage


class Outcome(NamedTuple):
    verdict: Literal["passed", "FAILED", "not run"]
    detail: str


def _without_tests(stage: Stage, report: Path, outcome: Outcome) -> Outcome:
    """Puts one test in the report that stands for the stage, so that no reader of it sees a pass."""
    tag, count = ("error", "errors") if outcome.verdict == "FAILED" else ("skipped", "skipped")
    suites = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(suites, "testsuite", {"name": stage.name, "tests": "1", count: "1"})
    case = ElementTree.SubElement(suite, "testcase", classname=stage.name, name="stage")
    ElementTree.SubElement(case, tag, message=f"{outcome.verdict}: {outcome.detail}")
    ElementTree.ElementTree(suites).write(report, encoding="utf-8", xml_declaration=True)
    return outcome


def _run_stage(stage: Stage, pipeline: Pipeline, lists: Path, report: Path) -> Outcome:
    gpus = find_gpus(pipeline.gpu_types[stage.hardware])[: stage.gpus] if stage.on_gpu else []
    if stage.on_gpu and len(gpus) < stage.gpus:
        return _without_tests(stage, report, Outcome("not run", f"it needs {stage.gpus} {stage.hardware}"))
    files = dict.fromkeys(each.partition("::")[0] for each in stage.tests)
    python = str(vllm_python()) if stage.vllm else sys.executable
    command = [python, "-m", "pytest", *files, "-m", "", "-p", "jenkins.plugin", f"--stage={stage.name}"]
    command += [f"--stage-lists={lists}", f"--junitxml={report}", f"--junit-prefix={stage.name}"]
    command += ["-o", f"junit_suite_name={stage.name}", "-o", "junit_family=xunit1", *["--gpu"] * stage.kernels]
    path = os.pathsep.join(filter(None, [str(FOLDER.parent), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ",".join(gpus), "PYTHONPATH": path}
    if stage.parallel:  # Most tests are too small for threads.
        command += ["--numprocesses", "auto", "--maxprocesses", "4", "--dist", "worksteal"]
        environment["OMP_NUM_THREADS"] = "1"

    print(f"\nStage {stage.name}", flush=True)
    started, status = time.monotonic(), subprocess.run(command, cwd=lists.parent, env=environment).returncode
    cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
    failed = sum(case.find("failure") is not None or case.find("error") is not None for case in cases)
    skipped = sum(case.find("skipped") is not None for case in cases)
    if status and not failed:
        return _without_tests(stage, report, Outcome("FAILED", f"pytest ended with status {status}"))
    passed = len(cases) - failed - skipped
    detail = f"{passed} passed, {failed} failed, {skipped} skipped in {time.monotonic() - started:.0f} s"
    return Outcome("FAILED" if failed else "passed" if passed else "not run", detail)


def _names(_: object, __: object, values: tuple[str, ...]) -> list[str]:
    return [name.strip() for value in values for name in value.split(",") if name.strip()]


@click.command(help=__doc__, context_settings={"help_option_names": ["-h", "--help"]})
@click.option("--stage-list", multiple=True, callback=_names, help='Only these, as in "CPU, H100*".')
@click.option("--gpu-type", multiple=True, callback=_names, help='Only the stages on these GPUs, as in "A100, H100".')
@click.option("--post-merge", is_flag=True, help="The post-merge and multi-GPU stages too.")
@click.option("--extra-stage", multiple=True, callback=_names, help="These too.")
@click.option("--skip-test", is_flag=True, help="Only the sanity check of the build.")
@click.option("--disable-fail-fast", is_flag=True, help="Goes on after a stage has failed.")
@click.option("--add-multi-gpu-test", is_flag=True, help="The multi-GPU stages too.")
@click.option("--only-multi-gpu-test", is_flag=True, help="Only those.")
@click.option("--disable-multi-gpu-test", is_flag=True, help="None of those.")
@click.option("--list", "only_list", is_flag=True, help="Prints each chosen stage and its agents' label.")
@click.option("--junit-dir", type=click.Path(file_okay=False, path_type=Path), help="build/junit by default.")
@click.option("--lists", default=FOLDER, type=click.Path(path_type=Path), help="The folder with stages.yaml.")
def main(lists: Path, junit_dir: Path | None, only_list: bool, disable_fail_fast: bool, **flags: Any) -> None:
    lists = lists.resolve()
    try:
        pipeline = Pipeline.read(lists)
        stages = pipeline.choose(Request(**flags))
    except (ValueError, OSError, yaml.YAMLError) as error:
        raise click.UsageError(str(error)) from error
    if not stages:
        raise click.UsageError("these flags leave no stage")
    if only_list:
        click.echo("\n".join(f"{stage.name} {stage.label}" for stage in stages))
        return

    folder = (junit_dir or lists.parent / "build" / "junit").resolve()
    folder.mkdir(parents=True, exist_ok=True)
    for stage in pipeline.stages:  # An earlier run's report must not pass for this one's.
        (folder / f"{stage.name}.xml").unlink(missing_ok=True)
    outcomes: dict[str, Outcome] = {}
    for stage in stages:
        report = folder / f"{stage.name}.xml"
        if not disable_fail_fast and any(each.verdict == "FAILED" for each in outcomes.values()):
            outcomes[stage.name] = _without_tests(stage, report, Outcome("not run", "an earlier stage has failed"))
        else:
            outcomes[stage.name] = _run_stage(stage, pipeline, lists, report)
    click.echo()
    for name, outcome in outcomes.items():
        click.echo(f"{name:<{max(map(len, outcomes))}}  {outcome.verdict:<7}  {outcome.detail}")
    verdicts = {each.verdict for each in outcomes.values()}
    sys.exit(1 if "FAILED" in verdicts else 0 if "passed" in verdicts else 3)


if __name__ == "__main__":
    main()
