import os

import pytest
from filelock import FileLock

from tests.support import checkpoints


def _shared(tmp_path_factory, name, make):
    """Made once for all test processes."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if os.environ.get("PYTEST_XDIST_WORKER") else base) / name
    with FileLock(f"{folder}.lock"):
        if not (folder / "ready").exists():
            folder.mkdir(exist_ok=True)
            make(folder)
            (folder / "ready").touch()
    return folder


@pytest.fixture(scope="session")
def sources(tmp_path_factory):
    """A folder with a tiny BF16 model of each family in checkpoints.FAMILIES."""
    return _shared(tmp_path_factory, "sources", checkpoints.save_sources)


@pytest.fixture(scope="session")
def from_llmcompressor(tmp_path_factory, sources):
    """A folder with each of checkpoints.LLMCOMPRESSOR, and beside it NAME-floats with the same weights unpacked."""
    return _shared(tmp_path_factory, "llmcompressor", lambda folder: checkpoints.run_llmcompressor(sources, folder))
