"""Builds the project's test programs."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    """With the environment's own cmake and ninja."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path, "LD_PRELOAD": ""} | options.pop("env", {})
    done = subprocess.run(command, capture_output=True, text=True, env=environment, **options)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-6000:]
    return done


def cmake_build(name, *settings):
    """Test processes share the folder, so one builds while the others wait."""
    folder = ROOT / "build" / name
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        run("cmake", "-S", ROOT, "-B", folder, "-GNinja", *settings)
        run("cmake", "--build", folder)
    return folder


def _is_installed(tool):
    if not tool.startswith("<"):
        return shutil.which(tool) is not None
    compiler = [os.environ.get("CXX", "c++"), "-E", "-x", "c++", "-"]
    return subprocess.run(compiler, input=f"#include {tool}", text=True, capture_output=True).returncode == 0


def require_tools(*tools):
    """Programs, or headers in angle brackets. CI installs them, so there a missing one must not pass as a skip."""
    if missing := [tool for tool in tools if not _is_installed(tool)]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {', '.join(missing)}; see docs/development.md")
