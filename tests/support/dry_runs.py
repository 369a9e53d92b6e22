"""Checks a documented command that needs a cluster, a download or minutes, with the parser that would read it."""

import itertools
import re
import subprocess
import tomllib
from unittest.mock import patch

import click

from tests.support.building import ROOT
from tests.support.commands import run_command


def dry_run(words):
    """Returns False if the command is one that can really be run. Raises if it would be refused."""
    assignments = list(itertools.takewhile(re.compile(r"[A-Z_]+=").match, words))
    environment, (program, *words) = dict(each.split("=") for each in assignments), words[len(assignments) :]
    if program == "make":
        subprocess.run(["make", "--dry-run", *words], cwd=ROOT, check=True, capture_output=True)
    elif program == "pip":
        extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
        assert words[1] in (".", *(f".[{each}]" for each in extras))
    elif program == "cmake":
        (option,) = re.findall(r"-D(\w+)=", " ".join(words))
        assert f"option({option} " in (ROOT / "CMakeLists.txt").read_text()
    elif program == "torchrun":
        _parse_only(*words[words.index("--no-python") + 1 :])
    elif program == "vllm":
        from tensorrt_llm.integrations.vllm import configure

        configure.parse_option(environment[configure.OPTION], None)
    elif program == "python" and environment:
        from tensorrt_llm.integrations.vllm.fakequant.settings import Settings

        assert (ROOT / words[0]).is_file()
        assert all(Settings.read({name: value}) for name, value in environment.items())
    elif program == "python":
        _load_for_lm_eval(dict(zip(words[::2], words[1::2], strict=True)))
    elif {"--num_replicas", "gsm8k", "--enable_vllm_loading"} & set(words):
        _parse_only(program, *words)
    else:
        return False
    return True


def _parse_only(program, *words):
    with patch.object(click.Context, "invoke") as invoke:
        run_command(program, *words)
    assert invoke.called


def _load_for_lm_eval(flags):
    from lm_eval.api.registry import get_model

    import tensorrt_llm.evaluate.harness  # noqa: F401 - it registers the model.

    assert flags["-m"] == "tensorrt_llm.evaluate"
    get_model(flags["--model"]).create_from_arg_string(flags["--model_args"]).llm.shutdown()
