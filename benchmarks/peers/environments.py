"""Virtual environments in build/, each made once, whichever process asks first."""

import subprocess
import sys
import sysconfig
import venv
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import Distribution, distributions
from pathlib import Path

from filelock import FileLock
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
_OF_TORCH = {"torch", "torchaudio", "torchcodec", "torchvision"}


@dataclass(frozen=True)
class Environment:
    name: str

    @property
    def _folder(self) -> Path:
        return ROOT / "build" / "peers" / self.name.replace("==", "-")

    def _path(self, kind: str) -> Path:
        return Path(sysconfig.get_path(kind, "venv", {"base": str(self._folder), "platbase": str(self._folder)}))

    @property
    def python(self) -> Path:
        return self._path("scripts") / ("python.exe" if sys.platform == "win32" else "python")

    @property
    def packages(self) -> Path:
        return self._path("purelib")

    @property
    def is_made(self) -> bool:
        return (self._folder / ".whole").exists()

    def install_over_ours(self, package: str, also: Sequence[str] = ()) -> Distribution:
        """It takes torch, and whatever else suits it, from the environment that is running."""
        beneath = f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n"
        (self.packages / "zz_beneath.pth").write_text(beneath)
        install = [self.python, "-m", "pip", "install", "--quiet", "--no-compile", "--no-warn-conflicts"]
        subprocess.run([*install, "--no-deps", package], check=True, stdout=sys.stderr)
        (installed,) = distributions(path=[str(self.packages)])
        needed = [x for x in map(Requirement, installed.requires or []) if not x.marker or x.marker.evaluate()]
        wanted = [str(each) for each in needed if each.name not in _OF_TORCH]
        subprocess.run([*install, *wanted, *also], check=True, stdout=sys.stderr)
        return installed

    def make(self, install: Callable[["Environment"], None]) -> Path:
        """Gives its Python. One that was left half made is begun again."""
        self._folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{self._folder}.lock"):
            if not self.is_made:
                venv.create(self._folder, clear=True, symlinks=sys.platform != "win32")
                install(self)
                (self._folder / ".whole").touch()
        return self.python
