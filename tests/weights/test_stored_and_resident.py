"""Exports of each stored version still open, and weights stay packed in memory."""

import json
from pathlib import Path

import pytest
import torch

from benchmarks.weight_memory import bare_runtime_bytes, checkpoint_bytes, resident_bytes
from tensorrt_llm._torch.calibration import cache_specs
from tensorrt_llm.quantize import quantize
from tests.support.checkpoints import exact_logits
from tests.support.models import load_tiny, our_logits, save_tiny

VERSION_1 = Path(__file__).with_name("exports_v1")


@pytest.mark.parametrize("layout", ["llm_compressor", "modelopt"])
def test_an_export_of_version_1_opens(layout, monkeypatch, caplog):
    monkeypatch.setattr(cache_specs, "calibrate", lambda decoder: pytest.fail("it calibrates"))
    recorded = json.loads((VERSION_1 / "logits.json").read_text())
    prompt, expected = list(range(32)) * 2, torch.tensor(recorded[layout])
    torch.testing.assert_close(exact_logits(VERSION_1 / layout, prompt)[-1], expected, atol=1e-3, rtol=0)
    llm = load_tiny(VERSION_1 / layout, "float32")
    assert llm.args.kv_cache_config.dtype == "nvfp4"
    torch.testing.assert_close(our_logits(llm, [prompt])[0][1][-1], expected, atol=0.1, rtol=0)
    assert "other weights" not in caplog.text


@pytest.mark.post_merge
def test_resident_memory_is_the_checkpoints_size(tmp_path, record_property):
    shape = {"hidden_size": 2048, "intermediate_size": 4096, "num_hidden_layers": 6, "num_attention_heads": 16}
    source = save_tiny(tmp_path / "source", "llama", **shape, dtype="bfloat16")
    folder = quantize(source, tmp_path / "out", disable_opt_rtn=True)
    record_property("ratio", ratio := (resident_bytes(folder) - bare_runtime_bytes()) / checkpoint_bytes(folder))
    assert 0.8 < ratio <= 1.2
