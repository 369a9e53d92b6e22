"""A model with recurrent layers beside attention, through everything that copies, moves or finds its state."""

import logging
import re
from dataclasses import replace

import pytest
import torch

from tensorrt_llm import DisaggregatedParams
from tensorrt_llm._torch.modules.mixers.recurrent_kinds import GatedDeltaNet
from tests.support.models import (
    assert_matches_transformers,
    kl,
    load_tiny,
    random_prompts,
    their_logits,
    transformers_model,
    with_logits,
)


def test_a_prefix_is_a_hit_up_to_its_last_snapshot(tiny_hybrid):
    llm, (prompt, *others) = load_tiny(tiny_hybrid), random_prompts(150, 60, 60, 3)
    first, repeated = (llm.generate(prompt, with_logits(50)) for _ in range(2))
    next_turn = llm.generate(prompt + first.outputs[0].token_ids + others[2], with_logits(5))
    # The first prompt to branch off finds pages and no snapshot. It leaves one where it branches.
    branches = [llm.generate(prompt[:70] + each, with_logits(5)) for each in others[:2]]
    results = first, repeated, next_turn, *branches
    assert [each.cached_tokens for each in results] == [0, 96, 192, 0, 64]
    assert torch.equal(first.outputs[0].generation_logits, repeated.outputs[0].generation_logits)
    assert_matches_transformers(tiny_hybrid, *results)
    assert llm.generate(prompt, with_logits(1), cache_salt="another").cached_tokens == 0


@pytest.mark.parametrize("cache", [{}, {"host_cache_size": 2**21}, {"enable_block_reuse": False}], ids=str)
def test_preempted_and_forked_sequences_go_on_from_their_own_state(tiny_hybrid, cache):
    llm = load_tiny(tiny_hybrid, cache={"max_tokens": 224} | cache)
    results = llm.generate(random_prompts(70, 40), with_logits(60, n=2, temperature=1, seed=0))
    assert llm.engine.load.preemptions > 0
    assert_matches_transformers(tiny_hybrid, *results)


def test_states_count_against_the_byte_budget_and_requests_wait_for_a_slot(tiny_hybrid):
    llm = load_tiny(tiny_hybrid, cache={"max_gpu_total_bytes": 200_000}, enable_iter_perf_stats=True)
    assert 200_000 - llm.engine.pool.geometry.page_bytes < llm.engine.cache_bytes <= 200_000
    results = llm.generate(random_prompts(*[5] * 30), with_logits(4))
    assert max(each["numActiveRequests"] for each in llm.get_stats()) <= llm.engine.pool.state_slots < 30
    assert_matches_transformers(tiny_hybrid, *results)
    with pytest.raises(ValueError, match="even the shortest sequence needs"):
        load_tiny(tiny_hybrid, cache={"max_gpu_total_bytes": 10_000})


def test_a_slot_shows_nothing_of_its_last_sequence_and_travels_to_another_engine(tiny_hybrid):
    options = {"cache": {"dtype": "nvfp4", "max_tokens": 512}, "cache_transceiver_config": {"backend": "DEFAULT"}}
    with load_tiny(tiny_hybrid, **options) as context, load_tiny(tiny_hybrid, **options) as generation:
        for states in context.engine.pool.states:
            states.fill_(0xFF)  # NaN.
        (prompt,), first = random_prompts(100), DisaggregatedParams(request_type="context_only")
        ticket = context.generate(prompt, with_logits(1), disaggregated_params=first).disaggregated_params
        ours = generation.generate(
            prompt, with_logits(9), disaggregated_params=replace(ticket, request_type="generation_only")
        )
        alone = context.generate(prompt, with_logits(9), cache_salt="another")
    assert torch.equal(ours.outputs[0].generation_logits, alone.outputs[0].generation_logits)
    expected = their_logits(transformers_model(tiny_hybrid), prompt + ours.outputs[0].token_ids[:-1])[99:]
    assert 0 < kl(expected, ours.outputs[0].generation_logits) < 0.01


@pytest.mark.parametrize(
    ("snapshots", "shared", "hit"),
    [
        ({"periodic_snapshot_interval": 64}, 150, 128),
        ({"additional_snapshot_offsets_from_start": [40]}, 150, 32),
        ({"additional_snapshot_offsets_from_end": [100]}, 150, 96),
        ({"enable_branch_snapshot": False}, 70, 0),
    ],
    ids=str,
)
def test_mamba_state_config_places_snapshots(tiny_hybrid, snapshots, shared, hit):
    llm, (prompt, *others) = (
        load_tiny(tiny_hybrid, cache={"mamba_state_config": snapshots}),
        random_prompts(200, 60, 60),
    )
    llm.generate(prompt, with_logits(1))
    first, second = (llm.generate(prompt[:shared] + each, with_logits(3)) for each in others)
    assert (first.cached_tokens, second.cached_tokens) == (hit, hit and 128)
    assert_matches_transformers(tiny_hybrid, first)


def test_a_16_bit_state_is_smaller_and_near_the_float32_one(tiny_hybrid, caplog):
    with caplog.at_level(logging.INFO, "tensorrt_llm"):
        llms = [load_tiny(tiny_hybrid, cache={"mamba_ssm_cache_dtype": each}) for each in ("auto", "float16")]
    assert re.findall(r"A state takes ([\d,]+) bytes", caplog.text) == ["6,400", "4,352"]
    (prompt,) = random_prompts(60)
    exact, narrow = (llm.generate(prompt, with_logits(3)).outputs[0].generation_logits for llm in llms)
    assert 0 < (exact - narrow).abs().max() < 0.01


def test_a_layer_that_differs_from_transformers_is_refused(tiny_hybrid, monkeypatch):
    monkeypatch.setattr(GatedDeltaNet, "mix", lambda self, x, *_: x[:, : 4 * 16].clone())
    with pytest.raises(ValueError, match="other than the GatedDeltaNet that we know"):
        load_tiny(tiny_hybrid)
