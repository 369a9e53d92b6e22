"""The manual's links lead somewhere, and its examples run."""

import re
import shlex
import subprocess
from contextlib import ExitStack

import pytest
import yaml

from benchmarks.serving import serving
from tensorrt_llm.config.llm_args import LlmArgs
from tensorrt_llm.serve.disaggregated.config import FrontConfig
from tests.support.building import ROOT, run
from tests.support.models import SMOL
from tests.support.server import command

PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
# Commands that need what only another test sets up: how each begins, and the test that runs its like.
ELSEWHERE = {
    r"make |pip install": "integration/test_packaging.py",
    r"cmake ": "unit/test_cuda_compiler.py",
    r"torchrun ": "scaling/test_tensor_parallel.py",
    r"trtllm-serve .*--num_replicas": "scaling/test_replicas.py",
    r"trtllm-eval .* gsm8k|python -m tensorrt_llm.evaluate": "evaluate/test_questions.py",
    r"TLLM_VLLM_KV_CACHE=": "in_vllm/test_cache.py",
    r"KV_QUANT_CFG=": "in_vllm/test_fakequant.py",
    r"trtllm-quantize .*--enable_vllm_loading": "in_vllm/test_loader.py",
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text(encoding="utf-8"), re.DOTALL)


def pages_with(language):
    return [page for page in PAGES if blocks(page, language)]


@pytest.fixture
def _in_a_users_folder(tmp_path, monkeypatch, prose):
    (tmp_path / "my-text.txt").write_text(prose * 6, encoding="utf-8")
    monkeypatch.chdir(tmp_path)


def test_links_lead_somewhere():
    for page in PAGES.values():
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], (
                    page.name
                )
    assert all(f"(docs/{name})" in PAGES["README.md"].read_text(encoding="utf-8") for name in list(PAGES)[1:])


@pytest.mark.parametrize("page", pages_with("yaml"))
def test_yaml_examples_are_valid(page):
    for given in map(yaml.safe_load, blocks(page, "yaml")):
        kind, more = (FrontConfig, {}) if "context_servers" in given else (LlmArgs, {"model": SMOL})
        assert kind.model_validate(given | more).model_fields_set >= set(given)


@pytest.mark.parametrize("page", ["README.md", "api.md"])
def test_the_first_examples_answer(page, capsys):
    exec("\n".join(blocks(page, "python")), {})
    assert "Paris" in capsys.readouterr().out


@pytest.mark.post_merge
@pytest.mark.usefixtures("_in_a_users_folder")
@pytest.mark.parametrize("page", pages_with("python"))
def test_python_examples_run_on_a_tiny_model(page, tiny_chat, capsys, tmp_path):
    exec("\n".join(blocks(page, "python")).replace(SMOL, str(tiny_chat)), {})
    assert capsys.readouterr().out or len(list(tmp_path.iterdir())) > 1


@pytest.mark.post_merge
@pytest.mark.usefixtures("_in_a_users_folder")
@pytest.mark.parametrize("page", pages_with("sh"))
def test_commands_run_on_a_tiny_model(page, tiny_chat, tmp_path):
    text = "".join(blocks(page, "sh")).replace("\\\n", "").replace(f"MODEL={SMOL}\n", "")
    with ExitStack() as servers:
        url = None
        for line in text.replace("$MODEL", SMOL).replace(SMOL, str(tiny_chat)).splitlines():
            program, *words = shlex.split(line, comments=True)
            if other := next((test for start, test in ELSEWHERE.items() if re.match(start, line)), None):
                assert (ROOT / "tests" / other).exists()
            elif program == "trtllm-serve":
                url, _ = servers.enter_context(serving(tmp_path / "log", *words, "--port=0"))
            elif program == "curl":
                words = [each.replace("localhost:8000", url) for each in words]
                assert b'"choices"' in subprocess.check_output(["curl", "--fail", "--noproxy", "*", *words])
            else:
                run(command(program), *words)
