"""A model with recurrent layers beside attention, through everything that copies, moves or finds its state."""

from dataclasses import replace

import pytest
import torch

from tensorrt_llm import DisaggregatedParams, SamplingParams
from tensorrt_llm._torch.modules.mixers.gated_delta import GatedDeltaNet
from tensorrt_llm.integrations.transformers import Nvfp4Cache
from tensorrt_llm.llmapi import TorchCompileConfig
from tensorrt_llm.quantize import quantize
from tests.support.checkpoints import WIDE
from tests.support.models import (
    LOWERED,
    joined,
    kl,
    largest_difference,
    load_tiny,
    our_logits,
    random_prompts,
    save_tiny,
    their_logits,
    transformers_model,
)


def params(count, **more):
    return SamplingParams(max_tokens=count, ignore_eos=True, return_generation_logits=True, **more)


def assert_matches_transformers(folder, *results):
    model = transformers_model(folder)
    for result in results:
        prompt = result.prompt_token_ids
        for each in result.outputs:
            expected = their_logits(model, prompt + each.token_ids[:-1])[len(prompt) - 1 :]
            torch.testing.assert_close(each.generation_logits, expected, atol=1e-3, rtol=0)


def test_a_prefix_is_a_hit_up_to_its_last_snapshot(tiny_hybrid):
    llm, (prompt, *others) = load_tiny(tiny_hybrid), random_prompts(150, 60, 60, 3)
    first, repeated = (llm.generate(prompt, params(50)) for _ in range(2))
    next_turn = llm.generate(prompt + first.outputs[0].token_ids + others[2], params(5))
    # The first prompt to branch off finds pages and no snapshot. It leaves one where it branches.
    branches = [llm.generate(prompt[:70] + each, params(5)) for each in others[:2]]
    results = first, repeated, next_turn, *branches
    assert [each.cached_tokens for each in results] == [0, 96, 192, 0, 64]
    assert torch.equal(first.outputs[0].generation_logits, repeated.outputs[0].generation_logits)
    assert_matches_transformers(tiny_hybrid, *results)
    assert llm.generate(prompt, params(1), cache_salt="another").cached_tokens == 0


@pytest.mark.parametrize("cache", [{}, {"host_cache_size": 2**21}, {"enable_block_reuse": False}], ids=str)
def test_preempted_and_forked_sequences_go_on_from_their_own_state(tiny_hybrid, cache):
    llm = load_tiny(tiny_hybrid, cache={"max_tokens": 224} | cache)
    results = llm.generate(random_prompts(70, 40), params(60, n=2, temperature=1, seed=0))
    assert llm.engine.load.preemptions > 0
    assert_matches_transformers(tiny_hybrid, *results)


def test_states_count_against_the_byte_budget_and_requests_wait_for_a_slot(tiny_hybrid):
    llm = load_tiny(tiny_hybrid, cache={"max_gpu_total_bytes": 200_000}, enable_iter_perf_stats=True)
    assert 200_000 - llm.engine.pool.geometry.page_bytes < llm.engine.cache_bytes <= 200_000
    results = llm.generate(random_prompts(*[5] * 30), params(4))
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
        ticket = context.generate(prompt, params(1), disaggregated_params=first).disaggregated_params
        ours = generation.generate(
            prompt, params(9), disaggregated_params=replace(ticket, request_type="generation_only")
        )
        alone = context.generate(prompt, params(9), cache_salt="another")
    assert torch.equal(ours.outputs[0].generation_logits, alone.outputs[0].generation_logits)
    expected = their_logits(transformers_model(tiny_hybrid), prompt + ours.outputs[0].token_ids[:-1])[99:]
    assert 0 < kl(expected, ours.outputs[0].generation_logits) < 0.01


def test_on_a_gpu(gpu, tiny_hybrid):
    llm = load_tiny(tiny_hybrid, "float32", {"dtype": "float16"}, max_num_tokens=64)
    ((token_ids, logits),) = our_logits(llm, random_prompts(70), 4)
    assert kl(their_logits(transformers_model(tiny_hybrid), token_ids), logits) < 1e-4


@pytest.mark.post_merge
def test_compiled_and_with_packed_weights(tiny_hybrid, tmp_path):
    assert largest_difference(tiny_hybrid, load_tiny(tiny_hybrid, torch_compile_config=TorchCompileConfig())) < 1e-3
    source = save_tiny(tmp_path / "source", "qwen3_next", **LOWERED["qwen3_next"] | WIDE)
    folder, prompts = quantize(source, tmp_path / "out", scheme="FP8", nsamples=2, seqlen=16), random_prompts(60)
    exact, packed = (joined(our_logits(load_tiny(each, "float32"), prompts)) for each in (source, folder))
    assert 0 < kl(exact, packed) < kl(exact, exact.roll(1, 0)) / 4


def test_what_cannot_hold_its_state_refuses_it(tiny_hybrid, monkeypatch):
    with pytest.raises(ValueError, match="recurrent layers"):
        Nvfp4Cache(transformers_model(tiny_hybrid))
    with pytest.raises(ValueError, match="cannot be split"):
        load_tiny(tiny_hybrid, tensor_parallel_size=2)
    monkeypatch.setattr(GatedDeltaNet, "scan", lambda self, x, *_: x[:, : 4 * 16].clone())
    with pytest.raises(ValueError, match="other than the Gated DeltaNet that we know"):
        load_tiny(tiny_hybrid)
