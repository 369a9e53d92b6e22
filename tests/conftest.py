from pathlib import Path

import pytest
import torch

from tensorrt_llm import LLM, KvCacheConfig
from tensorrt_llm._torch.kernels import native
from tests.support.kernel_host import BUILDS, KernelHost
from tests.support.models import SMOL, save_tiny

_TARGETS = {path: (None, path) for path in native.available_paths()}
_TARGETS |= {f"{path}@{build.name}": (build, path) for build in BUILDS for path in build.paths}
_PARAMS = [
    pytest.param(name, marks=[pytest.mark.post_merge] if build and build.post_merge else [])
    for name, (build, _) in _TARGETS.items()
]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def _own_cache_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TLLM_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


def _use_target(name, monkeypatch):
    build, path = _TARGETS[name]
    if build is None:
        monkeypatch.setenv("TLLM_CPU_KERNELS", path)
        yield "TRTLLM"
    else:
        host = KernelHost(build, path)
        monkeypatch.setattr(native, "launch", host.launch)
        yield "TRTLLM"
        host.close()


@pytest.fixture(params=_PARAMS)
def kernels(request, monkeypatch):
    """Runs the test on every kernel path: natively, under sanitizers, and emulated."""
    yield from _use_target(request.param, monkeypatch)


@pytest.fixture(params=[*_PARAMS, "vanilla"])
def backend(request, monkeypatch):
    """The same, and then on the VANILLA backend. It gives the backend's name."""
    if request.param == "vanilla":
        yield "VANILLA"
    else:
        yield from _use_target(request.param, monkeypatch)


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("llama"), "llama", head_dim=32)


@pytest.fixture(scope="session")
def smol():
    """The real model as the README loads it."""
    with LLM(SMOL, kv_cache_config=KvCacheConfig(dtype="nvfp4"), enable_iter_perf_stats=True) as llm:
        yield llm


@pytest.fixture(scope="session")
def prose():
    return (Path(__file__).parent / "support" / "prose.txt").read_text(encoding="utf-8")
