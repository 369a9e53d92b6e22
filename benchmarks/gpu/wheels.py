"""Gathers the wheels that an offline GPU host lacks, in wheels/.

make gpu-wheels, or python -m benchmarks.gpu.wheels [--python-version 3.12] [PACKAGE ...]
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
WHEELS = ROOT / "wheels"
# What the engine and its build need beyond an ordinary image with torch and transformers.
_PACKAGES = ("pydantic", "llguidance", "pillow", "scikit-build-core", "nanobind")
_OLDEST_GLIBC, _NEWEST_GLIBC = 17, 31


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python-version", default="3.12", help="the host's")
    parser.add_argument("--machine", default="x86_64", help="what `uname -m` prints there")
    parser.add_argument("packages", nargs="*", help="any others that it lacks")
    args = parser.parse_args()
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(_OLDEST_GLIBC, _NEWEST_GLIBC + 1))]
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    command += [f"--python-version={args.python_version}", *(f"--platform={tag}_{args.machine}" for tag in tags)]
    command += [f"--constraint={ROOT / 'constraints.txt'}", *_PACKAGES, *args.packages]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*command, f"--dest={folder}"], check=True)
        for old in WHEELS.glob("*.whl"):  # Two versions of one package would stop the installation.
            old.unlink()
        shutil.copytree(folder, WHEELS, dirs_exist_ok=True)
    sizes = [each.stat().st_size for each in WHEELS.glob("*.whl")]
    print(f"{len(sizes)} wheels, {sum(sizes) / 1e6:.1f} MB, are in {WHEELS}; copy it to the host with the checkout")


if __name__ == "__main__":
    main()
