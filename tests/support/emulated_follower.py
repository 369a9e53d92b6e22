"""A follower rank whose kernels run in the CUDA emulator."""

import runpy

import pytest

from tests.support import emulator

emulator.emulate(pytest.MonkeyPatch())
runpy.run_module("tensorrt_llm._torch.distributed.follower", run_name="__main__")
