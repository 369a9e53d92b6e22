"""Other tools that we test and measure against, where they need an environment of their own."""

import json
import subprocess
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from benchmarks.peers.environments import ROOT, Environment

_PACKAGES = ("llmcompressor", "torchao")


def _run(*command: object, text: str = "") -> None:
    done = subprocess.run(list(map(str, command)), input=text, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command[1:]} has failed:\n{done.stdout[-3000:]}{done.stderr[-6000:]}")


def _python(packages: tuple[str, ...]) -> Path:
    """Their environment holds what they need otherwise, such as an older transformers, and borrows the rest."""
    pins = [line for line in (ROOT / "constraints.txt").read_text().splitlines() if line.split("==")[0] in packages]

    def install(environment: Environment) -> None:
        (environment.packages / "ours.pth").write_text(str(distribution("torch").locate_file("")))
        _run(environment.python, "-m", "pip", "install", "--quiet", *pins)

    return Environment("-".join(pins)).make(install)


def run_peer(script: str, jobs: list[dict[str, Any]], packages: tuple[str, ...] = _PACKAGES) -> None:
    """Gives a script in this folder the keywords for each call of its `run`."""
    _run(_python(packages), Path(__file__).with_name(f"{script}.py"), text=json.dumps(jobs, default=str))
