"""Tests, sanitizes and times the CUDA kernels on this machine's GPU, and writes one report.

make gpu-check ARGS="...", or python -m benchmarks.gpu.check
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu.build import SITE
from benchmarks.gpu.stages import ON_REQUEST, PREPARATION, Group, Stage, plan
from benchmarks.gpu.wheels import ROOT, WHEELS

SECONDS = 560  # With Python's own start, under ten minutes.
_KEPT_LINES = 200


class Outcome(NamedTuple):
    stage: Stage
    verdict: str
    seconds: float = 0
    output: str = ""

    @property
    def failed(self) -> bool:
        return self.verdict.startswith("FAILED")


def _environment(stage: Stage, threads: int) -> dict[str, str]:
    paths = [SITE] * any(WHEELS.glob("*.whl")) + [ROOT, os.environ.get("PYTHONPATH")]
    settings = {"PYTHONPATH": os.pathsep.join(str(each) for each in paths if each), "OMP_NUM_THREADS": str(threads)}
    switches = dict.fromkeys(("PYTHONSAFEPATH", "PYTHONUNBUFFERED", "PYTEST_DISABLE_PLUGIN_AUTOLOAD"), "1")
    return {**os.environ, **settings, **switches, **stage.environment}


def run_stage(stage: Stage, seconds: float, threads: int) -> Outcome:
    if stage.lacking:
        return Outcome(stage, f"not run: {stage.lacking}")
    started, pipe, environment = time.monotonic(), subprocess.PIPE, _environment(stage, threads)
    with subprocess.Popen(
        stage.command, stdout=pipe, stderr=pipe, errors="replace", cwd=ROOT, env=environment, process_group=0
    ) as process:
        try:
            out, errors = process.communicate(timeout=seconds)
            verdict = f"FAILED with status {process.returncode}" if process.returncode else "passed"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)  # Its children hold the pipes too.
            out, errors = process.communicate()
            verdict = f"FAILED to end within {seconds:.0f} s"
    kept = [text.splitlines()[-_KEPT_LINES:] for text in (out, "" if verdict == "passed" else errors)]
    return Outcome(stage, verdict, time.monotonic() - started, "\n".join(line for lines in kept for line in lines))


def write_report(report: Path, machine: str, outcomes: list[Outcome]) -> None:
    lines = ["# GPU check", "", machine, "", "| Stage | Result | Seconds |", "|---|---|---|"]
    lines += [f"| {each.stage.title} | {each.verdict} | {each.seconds:.0f} |" for each in outcomes]
    for each in filter(lambda each: each.output, outcomes):
        indent = "" if each.stage.prints_markdown and not each.failed else "    "
        lines += ["", f"## {each.stage.title}", "", *(indent + line for line in each.output.splitlines())]
    report.parent.mkdir(parents=True, exist_ok=True)
    report.write_text("\n".join(lines) + "\n", encoding="utf-8")


def check(machine: str, groups: list[Group], report: Path, seconds: float) -> bool:
    """Time that a group does not use goes to the later ones. The report is up to date after every stage."""
    deadline = time.monotonic() + seconds
    outcomes = {stage.title: Outcome(stage, "not finished") for group in groups for stage in group.stages}
    write_report(report, machine, list(outcomes.values()))
    for index, group in enumerate(groups):
        limit = (deadline - time.monotonic()) * group.weight / sum(each.weight for each in groups[index:])
        threads = max(1, (os.cpu_count() or 1) // max(1, sum(not stage.lacking for stage in group.stages)))
        with ThreadPoolExecutor(len(group.stages)) as pool:
            for future in as_completed(pool.submit(run_stage, stage, limit, threads) for stage in group.stages):
                outcome = future.result()
                outcomes[outcome.stage.title] = outcome
                write_report(report, machine, list(outcomes.values()))
                print(f"{outcome.stage.title}: {outcome.verdict}", flush=True)
    print(f"The report is in {report}")
    return not any(each.failed for each in outcomes.values())


def choose(groups: list[Group], names: list[str]) -> list[Group]:
    known = dict.fromkeys(stage.name for group in groups for stage in group.stages)
    if unknown := [name for name in names if name not in known]:
        sys.exit(f"no stage is called {', '.join(unknown)}; there are: {', '.join(known)}")
    wanted = {*names, *PREPARATION} if names else known.keys() - ON_REQUEST
    chosen = (group._replace(stages=[each for each in group.stages if each.name in wanted]) for group in groups)
    return [group for group in chosen if group.stages]


def describe_machine(emulated: bool) -> str:
    for module, package in (("torch", "torch"), ("cuda", "cuda-bindings"), ("pytest", "pytest")):
        if find_spec(module) is None:
            sys.exit(f"{sys.executable} lacks {package}; install it, or choose another with make gpu-check PYTHON=...")
    import torch

    versions = f"torch {torch.__version__}, Python {sys.version.split()[0]}"
    if emulated:
        return f"**An emulated GPU: the timings mean nothing.** {versions}"
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no GPU; without one, --emulate rehearses the stages")
    major, minor = torch.cuda.get_device_capability(0)
    return f"{torch.cuda.get_device_name(0)} (sm_{major}{minor}), {versions}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--stages", default="", help="only these, as in smoke,model")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="for all stages together")
    parser.add_argument("--emulate", action="store_true", help="rehearse on the CUDA emulator, at tiny sizes")
    args, started = parser.parse_args(), time.monotonic()
    groups = choose(plan(args.emulate), args.stages.replace(",", " ").split())
    machine = describe_machine(args.emulate)
    sys.exit(0 if check(machine, groups, args.report, args.seconds - (time.monotonic() - started)) else 1)


if __name__ == "__main__":
    main()
