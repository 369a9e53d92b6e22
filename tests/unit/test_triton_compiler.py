"""The Triton kernels compile for every listed architecture, within the shared memory that all of those have."""

import json
import os
import subprocess
import sys

import pytest

from tensorrt_llm._torch.kernels.cuda.compiler import ARCHITECTURES
from tests.support.building import ROOT

KERNELS = {"conv_kernel", "scan_kernel", "attention_kernel", "store_kernel", "score_kernel"}


@pytest.mark.emulated
@pytest.mark.post_merge
@pytest.mark.parametrize("capability", ARCHITECTURES)
def test_they_compile(capability, tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.support.triton_builds", str(capability)]
    builds = json.loads(subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, check=True).stdout)
    assert {name for name, _, size in builds if size} == KERNELS
    assert max(shared for _, shared, _ in builds) <= 99 * 1024
