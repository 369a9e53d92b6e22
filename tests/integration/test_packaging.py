"""The package as users get it."""

import os
import re
import shutil
import subprocess
import sys

import pytest

import tensorrt_llm
from tests.support.building import ROOT, run


def test_importing_loads_no_heavy_library():
    program = "import sys, tensorrt_llm, tensorrt_llm.llmapi; print({'torch', 'pydantic'} & set(sys.modules))"
    assert run(sys.executable, "-c", program).stdout.strip() == "set()"


def test_the_public_names():
    assert tensorrt_llm.__all__ == ["LLM", "KvCacheConfig", "Mapping", "SamplingParams"]
    for package in (
        tensorrt_llm,
        tensorrt_llm.llmapi,
        tensorrt_llm.quantization,
        tensorrt_llm._torch.attention_backend,
    ):
        assert all(getattr(package, name).__name__ == name for name in package.__all__)


def test_importing_beside_nvidias_package_fails_clearly(tmp_path):
    (tmp_path / "tensorrt_llm-1.0.0.dist-info").mkdir()
    (tmp_path / "tensorrt_llm-1.0.0.dist-info" / "METADATA").write_text("Name: tensorrt_llm\nVersion: 1.0.0\n")
    done = subprocess.run([sys.executable, "-c", "import tensorrt_llm"], cwd=tmp_path, capture_output=True, text=True)
    assert "ImportError: NVIDIA's tensorrt-llm and trtllm-nvfp4-kv are both installed" in done.stderr


@pytest.mark.parametrize("page", ["README.md", "docs/api.md"])
def test_the_examples_in_the_docs_run(page, capsys):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    exec("\n".join(blocks), {})
    assert "Paris" in capsys.readouterr().out


@pytest.mark.post_merge
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_runs_the_example_outside_the_checkout(tmp_path, source):
    """The git URL gives the last commit, not the working tree."""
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
    assert "--kv_cache_dtype" in run(python.with_name("trtllm-serve"), "--help").stdout
    run(python, "-m", "pip", "install", "--constraint", ROOT / "constraints.txt", "cuda-python", "nvidia-cuda-nvrtc")
    program = "from tensorrt_llm._torch.kernels.cuda.compiler import *; compile_variant(Variant(5, 64, 'sm_90'))"
    run(python, "-c", program, cwd=tmp_path)
