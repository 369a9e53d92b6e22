import pytest
from click.testing import CliRunner

from tensorrt_llm.commands.eval import main
from tests.support.server import save_tiny_chat


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return save_tiny_chat(tmp_path_factory.mktemp("chat"))


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs trtllm-eval in a folder of its own, and gives what it printed."""
    monkeypatch.chdir(tmp_path)

    def invoke(model, *arguments, fails=False):
        result = CliRunner().invoke(main, list(map(str, ["--model", model, *arguments])), catch_exceptions=False)
        assert (result.exit_code > 0) == fails, result.output
        return result.output

    return invoke
