"""Virtual environments in build/, each made once, whichever process asks first."""

import sys
import sysconfig
import venv
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

ROOT = Path(__file__).parents[2]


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

    def make(self, install: Callable[["Environment"], None]) -> Path:
        """Gives its Python. One that was left half made is begun again."""
        self._folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{self._folder}.lock"):
            if not self.is_made:
                venv.create(self._folder, clear=True, symlinks=sys.platform != "win32")
                install(self)
                (self._folder / ".whole").touch()
        return self.python
