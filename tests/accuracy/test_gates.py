"""The gates themselves."""

import math
from types import SimpleNamespace

import pytest
import torch
import yaml

from tensorrt_llm.llmapi import QuantConfig
from tests.accuracy.accuracy_core import GSM8K, MMLU, REFERENCES, HypothesisTest
from tests.accuracy.divergence_gates import KL, Retrieval

LLAMA = "meta-llama/Llama-3.1-8B-Instruct"


def loaded(kv_algo, quant_algo="FP8"):
    config = QuantConfig(quant_algo=quant_algo, kv_cache_quant_algo=kv_algo)
    return SimpleNamespace(args=SimpleNamespace(dtype="bfloat16", quant_config=config))


@pytest.mark.parametrize(("gate", "threshold"), [(MMLU, 66.05), (GSM8K, 69.65)])
@pytest.mark.parametrize("kv_algo", ["FP8", "NVFP4"])
def test_nvfp4_is_held_to_the_thresholds_of_an_fp8_cache(gate, threshold, kv_algo, monkeypatch):
    monkeypatch.setattr(gate, "score", lambda *_: threshold + 0.01)
    assert gate(LLAMA).evaluate(loaded(kv_algo)) == threshold + 0.01
    monkeypatch.setattr(gate, "score", lambda *_: threshold - 0.01)
    with pytest.raises(AssertionError, match=f"beyond the threshold {threshold}"):
        gate(LLAMA).evaluate(loaded(kv_algo))


def test_the_detectable_change():
    assert HypothesisTest(50, 4096).detectable == pytest.approx((1.645 + 0.842) * 50 / 2048**0.5, rel=1e-3)


@pytest.mark.parametrize(
    ("gate", "part", "factor"),
    [(KL, slice(None), 1.25), (KL, slice(-16, None), 1.6), (KL, slice(3, 4), math.nan), (Retrieval, slice(None), 1.7)],
)
def test_a_rise_fails_against_every_reference_however_noisy_the_run(gate, part, factor):
    for model, entries in yaml.safe_load((REFERENCES / gate.FILE).read_text(encoding="utf-8")).items():
        for entry in entries:
            blocks = torch.tensor(entry["blocks"])
            blocks += 0.4 * (-1) ** torch.arange(len(blocks))
            gate(model).compare(entry | {"blocks": blocks.tolist()}, entry)
            blocks[part] += math.log(factor)
            with pytest.raises(AssertionError, match="beyond the threshold"):
                gate(model).compare(entry | {"blocks": blocks.tolist()}, entry)


def test_a_setting_without_a_reference(monkeypatch, capsys):
    monkeypatch.setattr(MMLU, "score", lambda *_: 12.5)
    with pytest.raises(ValueError, match=r"mmlu\.yaml has no reference for .* 'quant_algo': 'MXFP4'"):
        MMLU(LLAMA).evaluate(loaded("NVFP4", "MXFP4"))
    monkeypatch.setenv("TRTLLM_ACCURACY_NO_REFERENCE", "1")
    MMLU(LLAMA).evaluate(loaded("NVFP4", "MXFP4"))
    assert "quant_algo: MXFP4, kv_cache_quant_algo: NVFP4, accuracy: 12.5}" in capsys.readouterr().out


@pytest.mark.parametrize("gate", [MMLU, GSM8K])
def test_every_reference_is_high_enough_to_be_missed(gate):
    for model, entries in yaml.safe_load((REFERENCES / gate.FILE).read_text(encoding="utf-8")).items():
        assert min(gate(model).hypothesis(entry).threshold for entry in entries) > 40
