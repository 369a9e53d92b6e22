import pytest

from tests.support import checkpoints
from tests.support.sharing import made_once


@pytest.fixture(scope="session")
def sources(tmp_path_factory):
    """A folder with a tiny BF16 model of each family in checkpoints.FAMILIES."""
    return made_once(tmp_path_factory, "sources", checkpoints.save_sources)


@pytest.fixture(scope="session")
def from_llmcompressor(tmp_path_factory, sources):
    """A folder with each of checkpoints.LLMCOMPRESSOR, and beside it NAME-floats with the same weights unpacked."""
    return made_once(tmp_path_factory, "llmcompressor", lambda folder: checkpoints.run_llmcompressor(sources, folder))
