"""An environment with OpenVINO GenAI and its exporter, laid over this one so that they share torch.

`python -m benchmarks.peers.openvino_environment` makes it and prints its Python.
"""

import os
import subprocess
from pathlib import Path

from benchmarks.peers.environments import ROOT, Environment

_RUNTIME, _EXPORTER = "openvino-genai==2026.4.1.0", "optimum-intel==2.4.0"
ENVIRONMENT = Environment(_RUNTIME)
# Its telemetry is turned off by a file in the home folder. It gets one of its own, so that yours stays as it is.
_HOME = ROOT / "build" / "peers" / "openvino-home"
SETTINGS = {"HOME": str(_HOME), "DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def _install(environment: Environment) -> None:
    environment.install_over_ours(_EXPORTER, also=[_RUNTIME])
    _HOME.mkdir(exist_ok=True)
    subprocess.run([environment.python.with_name("opt_in_out"), "--opt_out"], check=True, env=os.environ | SETTINGS)


def export(source: Path, target: Path) -> None:
    """To INT4 in groups of 64 or 128, with an INT8 output layer."""
    command = [ENVIRONMENT.python, Path(__file__).with_name("with_openvino_exporter.py"), source, target]
    subprocess.run(command, check=True, env=os.environ | SETTINGS)


if __name__ == "__main__":
    print(ENVIRONMENT.make(_install))
