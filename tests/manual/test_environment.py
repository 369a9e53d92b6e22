"""What needs a Python of its own: variables that are read at start-up, the hub's cache, and a model's own code."""

import json
import shutil
import sys

import pytest

from tests.support.building import run
from tests.support.server import command

pytestmark = pytest.mark.post_merge
QUIET = """
import sys, torch
from tensorrt_llm import LLM
LLM(sys.argv[1]).generate("Hi")
print(torch.get_num_threads())
"""
REVISIONS = """
from tensorrt_llm import LLM
for options in ({}, {"revision": "old", "tokenizer_revision": "main"}, {"tokenizer_revision": "old"}):
    with LLM("org/tiny", **options) as llm:
        print(llm.args.max_seq_len, llm.tokenizer.eos_token)
"""
OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM
print("The model's own code runs")
class OwnConfig(LlamaConfig):
    model_type = "own"
class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""
TRUST = """
from tensorrt_llm import LLM
try:
    LLM("own")
except ValueError:
    print("Refused")
print(LLM("own", trust_remote_code=True).generate("Hi").finished)
"""


def change(file, **fields):
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def offline(folder, *words, **variables):
    variables |= {"HF_HOME": str(folder), "HF_HUB_CACHE": str(folder / "hub"), "HF_HUB_OFFLINE": "1"}
    return run(*words, cwd=folder, env=variables, input="")


def python(folder, program, *words, **variables):
    return offline(folder, sys.executable, "-c", program, *words, **variables)


def quantized_config(folder, *flags):
    offline(folder, command("trtllm-quantize"), *flags, "--output_dir", "out", "--disable_opt_rtn")
    return json.loads((folder / "out" / "config.json").read_text())


@pytest.mark.parametrize(("level", "logs"), [("info", True), ("warning", False)])
def test_the_log_level_and_the_thread_count(tiny_chat, tmp_path, level, logs):
    done = python(tmp_path, QUIET, tiny_chat, TLLM_LOG_LEVEL=level, OMP_NUM_THREADS="1")
    assert ("KV cache:" in done.stderr, done.stdout) == (logs, "1\n")


def test_revisions(tiny_chat, tmp_path):
    repository = tmp_path / "hub" / "models--org--tiny"
    (repository / "refs").mkdir(parents=True)
    for name, commit in (("main", "a" * 40), ("old", "b" * 40)):
        (repository / "refs" / name).write_text(commit)
        snapshot = shutil.copytree(tiny_chat, repository / "snapshots" / commit)
    change(snapshot / "config.json", max_position_embeddings=256)
    change(snapshot / "tokenizer_config.json", eos_token="<|start|>")
    assert python(tmp_path, REVISIONS).stdout.splitlines() == ["2048 <|end|>", "256 <|end|>", "2048 <|start|>"]
    assert quantized_config(tmp_path, "--model", "org/tiny", "--revision", "old")["max_position_embeddings"] == 256


def test_a_models_own_code_runs_only_if_trusted(tiny_chat, tmp_path):
    folder = shutil.copytree(tiny_chat, tmp_path / "own")
    (folder / "own.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    change(folder / "config.json", model_type="own", architectures=["OwnModel"], auto_map=classes)
    lines = python(tmp_path, TRUST).stdout.splitlines()
    assert (lines[0], lines[1], lines[-1]) == ("Refused", "The model's own code runs", "True")
    assert quantized_config(tmp_path, "--model", "own", "--trust_remote_code")["model_type"] == "own"
