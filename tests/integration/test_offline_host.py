"""A rehearsal of `make gpu-check` on a host with its own Python and torch and no network, against the emulator."""

import os
import re
import shutil
import sys

import pytest

from tests.support.building import ROOT, require_tools, run
from tests.support.environments import make_environment, uv, variables_for

HOST_PYTHON = os.environ.get("TLLM_TEST_HOST_PYTHON", "3.12")
HOST_PACKAGES = (
    *("torch==2.11.0", "transformers==5.17.0", "tokenizers==0.23.2", "huggingface-hub==1.33.0", "numpy==2.5.2"),
    *("safetensors==0.8.0", "typing-extensions==4.15.0", "accelerate", "cmake", "ninja", "pip", "psutil", "pytest"),
)
HOST_LACKS = ("pydantic", "pydantic-core", "annotated-types", "typing-inspection")


@pytest.mark.post_merge
@pytest.mark.timeout(7200)
def test_every_stage_that_needs_no_real_gpu_runs_and_passes(tmp_path):
    require_tools("unshare", "make")
    checkout, report = tmp_path / "checkout", tmp_path / "out" / "report.md"
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).stdout.splitlines():
        if (ROOT / name).exists():
            (checkout / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, checkout / name)
    run("make", "gpu-wheels", f"PYTHON={sys.executable}", cwd=checkout)
    python = make_environment(tmp_path / "venv", HOST_PYTHON, *HOST_PACKAGES)
    uv("pip", "uninstall", "--python", python, *HOST_LACKS)

    command = "make", "gpu-check", "PYTHON=python", f"ARGS=--emulate --seconds 6000 --report {report}"
    try:
        variables = variables_for(python) | {"TLLM_CACHE_DIR": str(tmp_path / "cache"), "HF_HOME": str(tmp_path / "hf")}
        run("unshare", "--map-root-user", "--net", *command, cwd=checkout, env=variables)
    finally:
        print(text := report.read_text() if report.exists() else "")
    verdicts = dict(re.findall(r"^\| (.+) \| (passed|not run).* \| \d+ \|$", text, re.MULTILINE))
    assert {title.partition(":")[0] for title, x in verdicts.items() if x != "passed"} == {"vLLM", "compute-sanitizer"}
    for stage, least in (("Engine", 20), ("Weights", 25)):
        assert int(re.search(rf"## {stage}\n.*?(\d+) passed", text, re.DOTALL)[1]) >= least
    assert "LLM.generate on nvfp4 gives 8 tokens" in text
    assert text.count("### The costliest kernels") == 3
