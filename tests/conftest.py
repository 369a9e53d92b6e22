"""The kernel tests must also run on a bare GPU host, so whatever needs more than torch is imported where it is used."""

import os
import sys
from functools import cache
from pathlib import Path

import pytest
import torch

from tests.support import targets

if "--gpu" not in sys.argv:  # Triton reads it as it is imported, which other conftest files do before any hook runs.
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the kernel tests on the real GPU, and nowhere else")


def pytest_generate_tests(metafunc):
    wanted = {
        "backend": lambda target: True,
        "kernels": lambda target: target.backend == "TRTLLM",
        "cpu_kernels": lambda target: target.path is not None,
        "in_process": lambda target: target.path is None or target == targets.cpu_targets()[0],
        "gpu": lambda target: target.is_cuda,
    }
    for name in wanted.keys() & metafunc.fixturenames:
        if metafunc.config.getoption("--gpu"):
            chosen = filter(wanted[name], targets.GPU_TARGETS)
        else:
            chosen = filter(wanted[name], targets.cpu_targets())
        metafunc.parametrize(name, [pytest.param(t, id=t.name, marks=_marks(t)) for t in chosen], indirect=True)


def _marks(target):
    if target.emulated_gpu:
        return [pytest.mark.emulated]
    return [pytest.mark.post_merge] if target.build and target.build.post_merge else []


def _params(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _target(item):
    return next((x for x in _params(item).values() if isinstance(x, targets.Target)), None)


def pytest_collection_modifyitems(config, items):
    def applies(item):
        params, target = _params(item), _target(item)
        if target is None:
            return not config.getoption("--gpu")
        kind = params.get("kind", "nvfp4" if item.path.parent.name == "kernels" or "NVFP4" in item.name else "")
        if target.emulated_gpu == "sm120":  # It differs only in how it reads NVFP4.
            return kind.startswith("nvfp4") and "triton_ops" not in item.fixturenames
        return not (target.is_cuda and kind == "float32")  # It is refused, which has a test.

    items[:] = filter(applies, items)
    for item in items:
        if item.get_closest_marker("post_merge_if_emulated") and _target(item).is_slow:
            item.add_marker(pytest.mark.post_merge)


def _target_fixture(name, doc):
    def run_on_target(request, monkeypatch):
        with targets.use(request.param, monkeypatch) as backend_name:
            yield backend_name

    run_on_target.__doc__ = f"{doc} It gives the backend's name."
    return pytest.fixture(run_on_target, name=name)


kernels = _target_fixture("kernels", "Runs the test on every kernel path: natively, under sanitizers, and emulated.")
cpu_kernels = _target_fixture("cpu_kernels", "Runs the test on every path of the CPU kernels.")
backend = _target_fixture("backend", "Runs the test on every kernel path, and on the VANILLA backend.")
in_process = _target_fixture("in_process", "Runs the test on the best CPU path, the CUDA kernels and VANILLA.")
gpu = _target_fixture("gpu", "Runs the test on the CUDA kernels, emulated or with --gpu real.")


@pytest.fixture
def triton_ops(gpu, monkeypatch):
    """The device of `gpu`, with Triton's ops even if they must be interpreted."""
    from tests.support.interpreter import use_triton

    use_triton(monkeypatch)
    return torch.device(targets.active.device)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def _own_cache_folder(tmp_path_factory, pytestconfig):
    with pytest.MonkeyPatch.context() as patch:
        if not pytestconfig.getoption("--gpu"):  # There several runs share the compiled kernels.
            patch.setenv("TLLM_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    from tests.support.models import save_tiny

    return save_tiny(tmp_path_factory.mktemp("llama"), "llama", head_dim=32)


@pytest.fixture(scope="session")
def tiny_hybrid(tmp_path_factory):
    from tests.support.models import LOWERED, save_with_varied_norms

    return save_with_varied_norms(tmp_path_factory.mktemp("hybrid"), "qwen3_next", **LOWERED["qwen3_next"])


@pytest.fixture(scope="session")
def current_model(tmp_path_factory):
    """Gives the folder of one of `CURRENT`."""
    from tests.support.current_models import save_current

    return cache(lambda name, **settings: save_current(tmp_path_factory.mktemp(name), name, **settings))


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """Gives the folder of a tiny model that takes images."""
    from tests.support.vision import save_vision

    return cache(lambda name: save_vision(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def tiny_chat(tmp_path_factory):
    from tests.support.server import save_tiny_chat

    return save_tiny_chat(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="session")
def smol():
    """The real model as the README loads it."""
    from tensorrt_llm import LLM, KvCacheConfig
    from tests.support.models import SMOL

    with LLM(SMOL, kv_cache_config=KvCacheConfig(dtype="nvfp4"), enable_iter_perf_stats=True) as llm:
        yield llm


@pytest.fixture(scope="session")
def prose():
    return (Path(__file__).parent / "support" / "prose.txt").read_text(encoding="utf-8")


@pytest.fixture
def users_folder(tmp_path, monkeypatch, prose):
    """An empty working folder, but for the text file that the manual's examples read."""
    (tmp_path / "my-text.txt").write_text(prose * 6, encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(scope="session")
def trained_model(tmp_path_factory):
    """A tiny model that knows the answers to `questions`."""
    from tests.support.sharing import made_once
    from tests.support.trained import save_trained_model

    return made_once(tmp_path_factory, "trained_model", save_trained_model)


@pytest.fixture(scope="session")
def questions(tmp_path_factory):
    """A folder with mmlu and openai/gsm8k."""
    from tests.support.sharing import made_once
    from tests.support.trained import save_questions

    return made_once(tmp_path_factory, "questions", save_questions)
