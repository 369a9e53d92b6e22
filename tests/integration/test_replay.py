"""A recorded decoding step gives the same bits as one that Python runs."""

import pytest
import torch

from tensorrt_llm.quantize import quantize
from tests.support.models import FUSED_FAMILIES, joined, load_tiny, our_logits, random_prompts, save_family, save_tiny


def assert_replay_changes_nothing(folder, dtype, cache, replays=True):
    prompts, logits = random_prompts(3, 140, 30, 95), []
    for recorded in (True, False):
        llm = load_tiny(folder, dtype, cache | {"max_tokens": 2048})
        runner = llm._engine.executor._runner
        assert (runner._fused is not None, runner._replay is not None) == (True, replays)
        runner._replay = runner._replay if recorded else None
        batches = our_logits(llm, prompts, 40) + our_logits(llm, prompts[:1], 3)
        logits.append(joined(batches))
    assert torch.equal(*logits)


@pytest.mark.parametrize("family", FUSED_FAMILIES)
def test_each_fused_family(tmp_path, family):
    folder = save_family(tmp_path, family)
    assert_replay_changes_nothing(folder, "bfloat16", {"dtype": "nvfp4", "recipe": "rotated"})


def test_packed_weights(tiny_llama, tmp_path):
    folder = quantize(tiny_llama, tmp_path / "packed", scheme="NVFP4", disable_opt_rtn=True, nsamples=2, seqlen=16)
    assert_replay_changes_nothing(folder, "float32", {})


def test_a_step_with_a_torch_operation_in_it_is_not_replayed(tmp_path):
    assert_replay_changes_nothing(save_tiny(tmp_path, "llama", intermediate_size=100), "float32", {}, replays=False)
