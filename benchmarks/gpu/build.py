"""Installs wheels/ and this checkout in a folder of their own, with no network. It leaves Python's packages alone."""

import platform
import shutil
import subprocess
import sys

from benchmarks.gpu.wheels import ROOT, WHEELS

_FOLDER = ROOT / "build" / "gpu-check"
SITE = _FOLDER / "site"


def main() -> None:
    """SITE must be on PYTHONPATH, since the second step builds with what the first installs."""
    if SITE.exists():
        shutil.rmtree(SITE)
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", f"--target={SITE}"]
    subprocess.run([*install, *sorted(WHEELS.glob("*.whl"))], check=True)
    # The CPU kernels only give the tests a reference, so one instruction set is enough.
    paths = "avx2" if platform.machine() == "x86_64" else "portable"
    settings = f"build-dir={_FOLDER / sys.implementation.cache_tag}", f"cmake.define.TLLM_PATHS={paths}"
    subprocess.run([*install, "--no-build-isolation", *(f"--config-settings={x}" for x in settings), ROOT], check=True)


if __name__ == "__main__":
    main()
