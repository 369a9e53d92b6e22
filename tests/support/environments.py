"""Fresh environments with other versions than the pinned ones. uv makes them, and keeps its downloads."""

import os
import sys

from tests.support import emulator
from tests.support.building import run


def uv(*arguments):
    return run(sys.executable, "-m", "uv", *arguments).stdout


def make_environment(folder, python, *install):
    uv("venv", "--python", python, folder)
    uv("pip", "install", "--python", folder, *install)
    return folder / "bin" / "python"


def variables_for(python):
    """It finds its own programs and this environment's emulator, and nothing else of this environment."""
    return {
        "PATH": f"{python.parent}{os.pathsep}{os.defpath}",
        "PYTHONPATH": "",
        emulator.LIBRARY_VARIABLE: emulator.library()._name,
    }
