"""Two ranks that decode as CUDA graphs, in the emulator."""

import threading
import weakref
from types import SimpleNamespace

import psutil
import pytest

from tensorrt_llm import SamplingParams
from tensorrt_llm._torch.distributed import launch
from tensorrt_llm.errors import EngineError
from tensorrt_llm.llmapi import CudaGraphConfig
from tests.support import emulator, graphs
from tests.support.models import load_tiny
from tests.support.server import wait_until

pytestmark = pytest.mark.emulated


@pytest.mark.post_merge
def test_a_lost_rank_fails_the_request_and_lets_nccl_abort(tiny_llama, monkeypatch):
    alive, aborted, groups = weakref.WeakSet(), threading.Event(), []
    enter, start_followers = graphs.Recording.__enter__, launch.start_followers

    def abort():
        """As NCCL's does, it returns only when no graph is left."""
        wait_until(lambda: not alive, 60)
        aborted.set()

    def start_emulated(size, module, on_cpu):
        groups.append(start_followers(size, "tests.support.emulated_follower", on_cpu))
        groups[0].ranks._nccl = SimpleNamespace(abort=abort)
        return groups[0]

    emulator.emulate(monkeypatch)
    monkeypatch.setattr(graphs.Recording, "__enter__", lambda self: alive.add(self) or enter(self))
    monkeypatch.setattr(graphs.Recording, "reset", lambda self: alive.remove(self))
    monkeypatch.setattr(launch, "start_followers", start_emulated)
    before = set(psutil.Process().children())
    options = {"tensor_parallel_size": 2, "max_num_tokens": 16, "cuda_graph_config": CudaGraphConfig(batch_sizes=[1])}
    with load_tiny(tiny_llama, "float32", {"dtype": "float16", "max_tokens": 1024}, **options) as llm:
        (rank,) = set(psutil.Process().children()) - before
        answer = llm.generate_async([5], SamplingParams(max_tokens=500, ignore_eos=True), streaming=True)
        next(answer), next(answer)
        assert len(alive) == 1
        rank.kill()
        with pytest.raises(EngineError, match="rank"):
            answer.result(timeout=30)
        assert aborted.wait(30)
