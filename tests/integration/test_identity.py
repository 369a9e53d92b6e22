"""One changed value makes other weights, in files and in memory."""

import logging
import os
import time

import pytest
import torch

from tensorrt_llm.integrations.transformers import Nvfp4Cache
from tests.support.checkpoints import copy_of, editing, name_kv_format
from tests.support.models import load_tiny, save_tiny, tiny_config, transformers_model

EMBEDDING = "model.embed_tokens.weight"


@pytest.fixture(autouse=True)
def log(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("TLLM_CACHE_DIR", str(tmp_path / "cache"))
    caplog.set_level(logging.INFO, "tensorrt_llm")


def identity(folder, **options):
    return load_tiny(folder, **options)._engine.model.decoder.fingerprint


def test_one_embedding_row_makes_other_weights(tmp_path):
    first = save_tiny(tmp_path / "first", "llama", vocab_size=16384)
    second = copy_of(first, tmp_path)
    assert identity(first) == identity(second) == identity(second, dtype="bfloat16")
    with editing(second / "model.safetensors") as tensors:
        tensors[EMBEDDING][1] += 1
    assert identity(first) != identity(second)


def test_files_are_hashed_once_and_again_after_any_write(tiny_llama, tmp_path, caplog):
    file = copy_of(tiny_llama, tmp_path) / "model.safetensors"
    time.sleep(2.1)  # A file that was just written might change again without its times showing it.
    first, times = identity(file.parent), file.stat()
    assert identity(file.parent) == first
    assert caplog.text.count("Hashing") == 1
    content = bytearray(file.read_bytes())
    content[-4] ^= 1  # The last bit of one value, in place, with the time set back as `rsync -t --inplace` does.
    file.write_bytes(content)
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert identity(file.parent) != first


def test_dummy_weights_differ_from_real_ones_and_by_their_format(tiny_llama, tmp_path):
    tiny_config("llama", head_dim=32).save_pretrained(tmp_path)
    found = [identity(tiny_llama), identity(tmp_path, load_format="dummy")]
    assert identity(tmp_path, load_format="dummy") == found[1]
    for algo in ("FP8", "NVFP4"):
        name_kv_format(tmp_path, None, algo)
        found.append(identity(tmp_path, load_format="dummy"))
    assert len(set(found)) == 4


@pytest.mark.parametrize("change", ["one value", "two rows swapped"])
def test_a_model_in_memory_calibrates_again_after_any_change(tiny_llama, caplog, change):
    model = transformers_model(tiny_llama)
    for _ in range(2):
        Nvfp4Cache(model)
    assert caplog.text.count("Saved the calibration") == 1
    weight = model.get_parameter(EMBEDDING).data  # Writes to `data` leave no trace in the tensor's version.
    if change == "one value":
        weight[0, 1] = torch.nextafter(weight[0, 1], torch.tensor(9.0))
    else:
        weight[[3, 4]] = weight[[4, 3]]
    Nvfp4Cache(model)
    assert caplog.text.count("Saved the calibration") == 2
