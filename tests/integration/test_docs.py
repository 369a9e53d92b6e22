"""The manual's links lead somewhere, and its examples run."""

import re
import subprocess

import pytest
import yaml

from tensorrt_llm.config.llm_args import LlmArgs
from tensorrt_llm.serve.disaggregated.config import FrontConfig
from tests.support.building import ROOT
from tests.support.dry_runs import dry_run
from tests.support.examples import blocks, run_python, run_shell
from tests.support.models import SMOL

PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def pages_with(language):
    return [name for name, page in PAGES.items() if blocks(page, language)]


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
    for given in map(yaml.safe_load, blocks(PAGES[page], "yaml")):
        kind, more = (FrontConfig, {}) if "context_servers" in given else (LlmArgs, {"model": SMOL})
        assert kind.model_validate(given | more).model_fields_set >= set(given)


@pytest.mark.parametrize(
    "line",
    [
        "make bench-all",
        "pip install .[gpu]",
        "cmake -DTLLM_GPU=ON",
        "torchrun --no-python trtllm-serve model --tensor_size 8",
        "trtllm-eval --model model gsm8k --samples 3",
        "TLLM_VLLM_KV_CACHE=int4 vllm serve model",
    ],
)
def test_a_command_that_is_only_parsed_can_fail(line):
    with pytest.raises((AssertionError, ValueError, subprocess.CalledProcessError)):
        dry_run(line.split())


@pytest.mark.parametrize("page", ["README.md", "api.md"])
def test_the_first_examples_answer(page, capsys):
    run_python(PAGES[page], SMOL)
    assert "Paris" in capsys.readouterr().out


@pytest.mark.post_merge
@pytest.mark.parametrize("page", pages_with("python"))
def test_python_examples_run_on_a_tiny_model(page, tiny_chat, capsys, users_folder):
    run_python(PAGES[page], tiny_chat)
    assert capsys.readouterr().out or len(list(users_folder.iterdir())) > 1


@pytest.mark.post_merge
@pytest.mark.usefixtures("users_folder")
@pytest.mark.parametrize("page", pages_with("sh"))
def test_commands_run_on_a_tiny_model(page, tiny_chat):
    assert ('"choices"' in run_shell(PAGES[page], tiny_chat)) == ("curl " in "".join(blocks(PAGES[page], "sh")))
