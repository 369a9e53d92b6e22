"""A model's files: those of a folder, or of one commit of a repository on the hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from json import JSONDecodeError
from pathlib import Path
from typing import Any

from huggingface_hub import get_cached_repo_tree, hf_hub_download, snapshot_download
from huggingface_hub.errors import CachedRepoTreeNotFoundError, StrictDataclassError
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]
from tqdm.auto import tqdm

from tensorrt_llm.errors import CheckpointError


class _NoProgressBar(tqdm):  # type: ignore[type-arg]
    def __init__(self, *args: Any, **options: Any) -> None:
        options["disable"] = True
        super().__init__(*args, **options)


@contextmanager
def reading(what: str, source: object, remedy: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except (OSError, ValueError, httpx.HTTPError, StrictDataclassError) as error:
        # transformers says that a file is no valid JSON, but not where.
        cause = f"{error} {error.__context__}" if isinstance(error.__context__, JSONDecodeError) else error
        raise CheckpointError(f"cannot load the {what} of {source!r}; {remedy}. The cause: {cause}") from error


def source_of(name: str | Path) -> str:
    return str(Path(name).expanduser()) if str(name).startswith("~") else str(name)


@dataclass(frozen=True)
class Repository:
    source: str  # The folder, or the id on the hub.
    revision: str | None  # On the hub, the commit.
    folder: Path  # Where the files are, once they are fetched.
    listed: frozenset[str] = frozenset()  # The files that the hub has at that commit.

    def has(self, name: str) -> bool:
        return name in self.listed or (self.folder / name).is_file() or (self.folder / name).is_symlink()

    def names(self) -> set[str]:
        """Of all its files."""
        here = (each for each in self.folder.rglob("*") if each.is_file())
        return set(self.listed) or {each.relative_to(self.folder).as_posix() for each in here}

    def find(self, name: str) -> Path | None:
        """None only if there is no such file. One that exists but cannot be had is an error."""
        path = self.folder / name
        if path.is_file():
            return path
        if name in self.listed:
            with reading(f"file {name}", self.source, "check the connection to the hub, and your access to the model"):
                return Path(hf_hub_download(self.source, name, revision=self.revision))
        if path.is_symlink():
            raise CheckpointError(f"{path} is a link to a file that does not exist; copy the folder with `cp -rL`")
        return None


def open_repository(source: str, revision: str | None, first_file: str) -> Repository:
    """Resolves the revision, and fetches the list of files and `first_file`. Without the hub, its cache answers."""
    if Path(source).is_dir():
        return Repository(source, revision, Path(source))
    folder = Path(snapshot_download(source, revision=revision, allow_patterns=first_file, tqdm_class=_NoProgressBar))
    try:
        listed = frozenset(each.path for each in get_cached_repo_tree(source, revision=folder.name))
    except CachedRepoTreeNotFoundError:  # Another program filled the cache, which is then read as any folder is.
        listed = frozenset()
    return Repository(source, folder.name, folder, listed)
