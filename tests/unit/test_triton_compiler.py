"""The Triton kernels compile for each architecture, within its shared memory and registers."""

import json
import os
import subprocess
import sys

import pytest

from tensorrt_llm._torch.kernels.cuda.compiler import ARCHITECTURES
from tests.support.building import ROOT
from tests.support.weights import every_layout

pytestmark = pytest.mark.emulated

SHARED_KB = {80: 163, 89: 99, 90: 227, 100: 227, 120: 99}  # The most that one block may have.
ROW_KERNELS = ("map", "cos_sin", "add_norm", "gated", "quantize", "gated_norm", "rope", "route", "sort", "combine")
LAYOUTS = list(every_layout(1, 1))


def builds(capability, part, folder):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(folder)}
    command = [sys.executable, "-m", "tests.support.triton_builds", str(capability), part]
    found = json.loads(subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, check=True).stdout)
    assert [each for each in found if each["shared"] > 1024 * SHARED_KB.get(capability, 99)] == []
    return found


def names(found):
    return {each["kernel"].removesuffix("_kernel") for each in found}


@pytest.mark.post_merge
@pytest.mark.parametrize("capability", ARCHITECTURES)
def test_the_mixers(capability, tmp_path):
    assert names(builds(capability, "mixers", tmp_path)) == {"conv", "scan", "attention", "store", "score"}


@pytest.mark.post_merge
@pytest.mark.parametrize("capability", SHARED_KB)
def test_the_row_ops(capability, tmp_path):
    found = builds(capability, "rows", tmp_path)
    assert names(found) == set(ROW_KERNELS)
    # An exact sine keeps a table on the stack.
    assert [each for each in found if each["spilled"] and each["kernel"] != "cos_sin_kernel"] == []


def assert_lean_gemms(capability, dtype, layouts, folder):
    found = builds(capability, ",".join([dtype, *layouts]), folder)
    assert names(found) == {"gemm", "unpack"}
    gemms = [each for each in found if each["kernel"] == "gemm_kernel"]
    assert {each["variant"][0] for each in gemms} == {"floats", *layouts}
    assert [each for each in found if each["spilled"]] == []
    assert [each for each in gemms if not (each["tensor_cores"] and each["loads_16_bytes"])] == []
    assert [each for each in gemms if each["variant"][0] != "floats" and each["code_loads"] != 16] == []


def test_the_commonest_gemm(tmp_path):
    assert_lean_gemms(89, "bfloat16", ["W4A16"], tmp_path)


@pytest.mark.post_merge
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("capability", SHARED_KB)
def test_every_gemm(capability, dtype, tmp_path):
    assert_lean_gemms(capability, dtype, LAYOUTS, tmp_path)
