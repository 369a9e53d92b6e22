"""Lowered blocks: they match transformers, a replay matches them, and a model that does not fit falls back."""

import logging
from dataclasses import replace

import pytest
import torch

from tensorrt_llm._torch.models import families
from tensorrt_llm._torch.runner.replay import CpuReplay
from tensorrt_llm.quantize import quantize
from tests.support.checkpoints import WIDE
from tests.support.current_models import CURRENT
from tests.support.models import (
    LOWERED,
    joined,
    largest_difference,
    load_tiny,
    our_logits,
    random_prompts,
    save_tiny,
    save_with_varied_norms,
)

CURRENT_LOWERED = [name for name, (text, *_) in CURRENT.items() if text in families.FAMILIES]


@pytest.fixture
def log(caplog):
    with caplog.at_level(logging.INFO, "tensorrt_llm"):
        yield caplog


@pytest.fixture
def replays(monkeypatch):
    """The batch sizes that have been replayed."""
    sizes, replay = set(), CpuReplay.replay
    monkeypatch.setattr(CpuReplay, "replay", lambda self, size: sizes.add(size) or replay(self, size))
    return sizes


def assert_replay_changes_no_bit(llm):
    prompts, logits = random_prompts(3, 140, 30, 95), []
    for _ in range(2):
        logits.append(joined(our_logits(llm, prompts, 36) + our_logits(llm, prompts[:1], 3)))
        llm.engine.runner.release_capture()
    assert torch.equal(*logits)


def test_every_lowered_family_has_a_tiny_config():
    assert LOWERED.keys() | {CURRENT[name][0] for name in CURRENT_LOWERED} == families.FAMILIES.keys()


@pytest.mark.parametrize("model_type", LOWERED)
def test_each_family_matches_transformers_and_replays_to_the_bit(tmp_path, model_type, log, replays):
    folder = save_with_varied_norms(tmp_path, model_type, **LOWERED[model_type])
    assert largest_difference(folder, load_tiny(folder, max_num_tokens=64)) < 1e-3
    llm = load_tiny(folder, "bfloat16", {"dtype": "nvfp4", "recipe": "rotated", "max_tokens": 2048})
    assert log.text.count(f"runs as lowered {model_type} blocks") == 2
    assert_replay_changes_no_bit(llm)
    assert replays >= {1, 4}


@pytest.mark.parametrize("name", CURRENT_LOWERED)
def test_each_current_family_replays_to_the_bit(current_model, name, replays):
    cache = {"dtype": "nvfp4", "recipe": "rotated", "max_tokens": 2048, "enable_block_reuse": False}
    assert_replay_changes_no_bit(load_tiny(current_model(name), "bfloat16", cache))
    assert replays >= {1, 4}


@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_packed_weights_replay_to_the_bit(tmp_path, model_type, replays):
    source = save_tiny(tmp_path / "source", model_type, **WIDE)
    folder = quantize(source, tmp_path / "packed", scheme="W4A16", disable_opt_rtn=True)
    assert_replay_changes_no_bit(load_tiny(folder, "float32"))
    assert replays >= {1, 4}


def test_a_step_with_a_torch_operation_in_it_is_not_replayed(tmp_path, log, replays):
    folder = save_tiny(tmp_path, "llama", intermediate_size=100)  # The GEMM kernel needs a multiple of 16.
    assert largest_difference(folder, load_tiny(folder)) < 1e-3
    assert "not replayed, since a torch operation comes before the norm kernel" in log.text
    assert not replays


@pytest.mark.parametrize(
    ("model_type", "mistake", "found"),
    [
        ("gemma2", {"norm_offset": 0}, "layer 0 differs"),
        ("gemma2", {"norms": families.Family().norms}, "layer 0 differs"),
        ("granite", {"has_multipliers": False}, "the embedding differs"),
        ("llama", {"feed_forward": "ffn"}, "no attribute 'ffn'"),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_wrong_description_is_caught_at_load(tmp_path, model_type, mistake, found, dtype, log, monkeypatch):
    monkeypatch.setitem(families.FAMILIES, model_type, replace(families.FAMILIES[model_type], **mistake))
    folder = save_with_varied_norms(tmp_path, model_type, **LOWERED[model_type])
    llm = load_tiny(folder, dtype)
    assert found in log.text.partition("slower forward pass, since it cannot be lowered")[2]
    assert dtype == "bfloat16" or largest_difference(folder, llm) < 1e-3


@pytest.mark.parametrize(
    ("model_type", "settings", "reason"),
    [
        ("llama", {"hidden_act": "relu"}, "the op table has no activation relu"),
        ("stablelm", {}, "stablelm is not a lowered family"),  # Its layers pass no keywords on to attention.
    ],
)
def test_other_models_run_through_transformers_forward_pass(tmp_path, model_type, settings, reason, log):
    folder = save_with_varied_norms(tmp_path, model_type, **settings)
    assert largest_difference(folder, load_tiny(folder, max_num_tokens=64)) < 1e-3
    assert reason in log.text
