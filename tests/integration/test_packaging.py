"""The package as users get it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.serving import serving
from tests.support.building import ROOT, run
from tests.support.server import Server


def test_importing_loads_no_heavy_library():
    program = "import sys, tensorrt_llm, tensorrt_llm.llmapi; print({'torch', 'pydantic'} & set(sys.modules))"
    assert run(sys.executable, "-c", program).stdout.strip() == "set()"


def test_importing_beside_nvidias_package_fails_clearly(tmp_path):
    (tmp_path / "tensorrt_llm-1.0.0.dist-info").mkdir()
    (tmp_path / "tensorrt_llm-1.0.0.dist-info" / "METADATA").write_text("Name: tensorrt_llm\nVersion: 1.0.0\n")
    done = subprocess.run([sys.executable, "-c", "import tensorrt_llm"], cwd=tmp_path, capture_output=True, text=True)
    assert "ImportError: NVIDIA's tensorrt-llm and trtllm-nvfp4-kv are both installed" in done.stderr


@pytest.mark.post_merge
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_runs_the_example_outside_the_checkout(tmp_path, source, tiny_chat, monkeypatch):
    """The git URL gives the last commit, not the working tree."""
    monkeypatch.delenv("PYTHONPATH", raising=False)  # The stages' runner puts the checkout there.
    target = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
        (target,) = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    python = tmp_path / "venv" / ("Scripts" if os.name == "nt" else "bin") / "python"
    run(python, "-m", "pip", "install", "--constraint", ROOT / "constraints.txt", target)
    done = run(python, shutil.copy(ROOT / "examples" / "quickstart.py", tmp_path), cwd=tmp_path)
    assert done.stdout.startswith("The capital of France is Paris")
    assert "6,480 bytes a token (BF16: 23,040)" in done.stderr
    for name, words in {
        "quantize": "--scheme NVFP4 --nsamples 2 --seqlen 16 --output_dir packed",
        "eval": "needle --lengths 1024 --haystacks 1 --questions 2",
        "bench": "throughput --dataset dataset_v1.jsonl",
    }.items():
        shutil.copy(Path(__file__).with_name("dataset_v1.jsonl"), tmp_path)
        run(python.with_name(f"trtllm-{name}"), "--model", tiny_chat, *words.split(), cwd=tmp_path)
    with serving(tmp_path / "log", tmp_path / "packed", "--port=0", python=python) as (url, _):
        assert Server(url).chat("Hi", max_tokens=2).usage.completion_tokens > 0
    run(python, "-m", "pip", "install", "--constraint", ROOT / "constraints.txt", "cuda-bindings", "nvidia-cuda-nvrtc")
    program = "from tensorrt_llm._torch.kernels.cuda.compiler import *; compile_variant(Variant(5, 64, 'sm_90'))"
    run(python, "-c", program, cwd=tmp_path)
