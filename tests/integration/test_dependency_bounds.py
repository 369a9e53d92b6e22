"""The newest and the oldest versions that pyproject.toml allows, of every dependency and extra."""

import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from tests.support.building import ROOT, run
from tests.support.environments import make_environment, uv, variables_for

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = {name: each for name, each in PROJECT["optional-dependencies"].items() if name != "dev"}
REQUIREMENTS = [Requirement(x) for x in (*PROJECT["dependencies"], *(x for each in EXTRAS.values() for x in each))]
TEST_TOOLS = ("hypothesis", "jsonschema-rs", "openai", "pytest", "pytest-timeout", "tenacity")
TESTS = (
    "tests/kernels/test_cuda_kernels.py",
    "tests/unit/test_cuda_compiler.py::test_processes_that_compile_at_once_leave_one_whole_file",
    "tests/unit/test_cuda_compiler.py::test_ptx_that_is_too_new_for_the_driver_names_both_versions_and_the_remedy",
    "tests/integration/test_gpu_engine.py",
    "tests/weights/test_gpu_weights.py",
    "tests/integration/test_generate.py",
    "tests/integration/test_sampling.py",
    "tests/integration/test_guided_decoding.py",
    "tests/serve/test_routes.py",
    "tests/serve/test_clients.py",
    "tests/evaluate/test_needle.py",
    "tests/evaluate/test_questions.py",
    "tests/scaling/test_replicas.py",
)


def floor(requirement):
    return next((each.version for each in requirement.specifier if each.operator == ">="), None)


def test_every_dependency_has_a_lower_bound():
    assert [each.name for each in REQUIREMENTS if not floor(each)] == []


def _oldest(folder):
    """PyPI's torch is built for CUDA 13, and asks for those bindings. Its builds for CUDA 12 take the older ones."""
    floors = {each.name: f"{each.name}=={floor(each)}" for each in REQUIREMENTS}
    (folder / "overrides.txt").write_text(bindings := floors.pop("cuda-bindings"))
    nvrtc = f"nvidia-cuda-nvrtc-cu12=={bindings.partition('==')[2]}.*"
    return "--overrides", folder / "overrides.txt", nvrtc, *floors.values()


@pytest.mark.post_merge
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("end", ["newest", "oldest"])
def test_the_emulated_launcher_generation_and_the_server(tmp_path, end):
    package = "--editable", f"{ROOT}[{','.join(EXTRAS)}]", "--config-setting", "cmake.define.TLLM_PATHS=avx2"
    versions = _oldest(tmp_path) if end == "oldest" else ()
    python = make_environment(tmp_path / "venv", sys.executable, *package, *versions)
    frozen = uv("pip", "freeze", "--exclude-editable", "--python", python)
    (tmp_path / "frozen.txt").write_text(frozen)
    uv("pip", "install", "--python", python, "--constraints", tmp_path / "frozen.txt", *TEST_TOOLS)
    done = run(
        python, "-m", "pytest", "-q", "--tb=short", "-k", "not sm120", *TESTS, cwd=ROOT, env=variables_for(python)
    )
    print(frozen, done.stdout.splitlines()[-1])
