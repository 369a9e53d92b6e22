"""The packed cache inside the real vLLM, against `LLM` on the same calibration."""

import pytest
import torch
from transformers import AutoTokenizer

from tensorrt_llm.quantize import quantize
from tests.support.checkpoints import save_with_large_means, tuned
from tests.support.in_vllm import NEEDS_VLLM, TINY, generate, in_vllm, prompt_logits
from tests.support.models import (
    FAMILIES,
    SMOL,
    kl,
    load_tiny,
    our_logits,
    random_prompts,
    save_family,
    save_tiny,
    their_logits,
    transformers_model,
)

pytestmark = NEEDS_VLLM
LONG = pytest.mark.post_merge
OPTION = "TLLM_VLLM_KV_CACHE"
NEW = 40
HAS_FP8_CACHE = torch.cuda.is_available() or torch.backends.cpu.get_cpu_capability() == "AVX512"


def losses(worker):
    tables = [
        group.get_metadata_builder().batches.rings for groups in worker.model_runner.attn_groups for group in groups
    ]
    return sum(each.lost_firsts + each.lost_tails for each in tables if each)


def serve_twice(llm, prompts):
    scheduler, preempted = llm.llm_engine.engine_core.engine_core.scheduler, []
    preempt = scheduler._preempt_request
    scheduler._preempt_request = lambda *args, **kwargs: preempted.append(preempt(*args, **kwargs))
    answers = generate(llm, prompts, NEW) + generate(llm, prompts[::-1], NEW)
    return answers, len(preempted), sum(llm.collective_rpc(losses))


def compare(model, kind, folder, **options):
    """Returns the tokens that hits have saved, and the preemptions."""
    dtype, _, recipe = kind.partition("/")
    file = quantize(model, folder / "calibration", scheme="none", nsamples=4, seqlen=128) if not recipe else None
    start, *ends = random_prompts(100, 3, 60, 35, 90)
    prompts = [*(start + end for end in ends), start[:2], start[:33]]
    environment = {OPTION: kind, "TLLM_VLLM_CALIBRATION_FILE": file or ""}
    options = TINY | {"dtype": "float32", "max_num_batched_tokens": 75, "max_model_len": 256} | options
    answers, preemptions, lost = in_vllm(model, serve_twice, prompts, environment=environment, **options)

    cache = {"dtype": dtype, "recipe": recipe or None, "calibration_file": file}
    llm, exact = load_tiny(model, "float32", cache), transformers_model(model)
    for token_ids, logprobs, cached in answers:
        ours = our_logits(llm, [token_ids[:-1]])[0][1][-NEW:]
        formats_loss = kl(their_logits(exact, token_ids[:-1])[-NEW:], ours)
        # The tokens that refill the ring after a hit have seen fewer exact ones.
        assert kl(ours, logprobs) < (0.15 if cached else 0.03) * formats_loss
    assert lost == 0
    return sum(cached for *_, cached in answers), preemptions


def test_rings_survive_hits_chunks_and_preemption(tiny_llama, tmp_path):
    cached, preemptions = compare(tiny_llama, "nvfp4", tmp_path, block_size=32, num_gpu_blocks_override=11)
    assert min(cached, preemptions) > 0


@LONG
@pytest.mark.parametrize(
    ("family", "kind", "options"),
    [
        ("llama3", "nvfp4", {"tensor_parallel_size": 2}),
        ("qwen3", "nvfp4", {"tensor_parallel_size": 2}),  # Both ranks hold its one KV head.
        ("llama3", "nvfp4", {"enforce_eager": False, "block_size": 16}),
        ("llama3", "fp8_dynamic", {"block_size": 64}),
        ("llama3", "fp8_dynamic/plain", {}),
        ("mixtral", "fp8_dynamic/rotated", {}),
        ("gemma2", "nvfp4", {}),
        ("mistral", "nvfp4/plain", {}),
    ],
    ids=str,
)
def test_other_models_and_settings(tmp_path, family, kind, options):
    model_type, settings = FAMILIES[family]
    if family == "mixtral":  # With all experts chosen, rounding sends no token to another.
        settings = settings | {"num_experts_per_tok": 4}
    cached, _ = compare(save_tiny(tmp_path / "model", model_type, **settings), kind, tmp_path, **options)
    assert cached > 0


def come_back_to_older_prompts(llm, prompts):
    """All prompts, then all again from the latest to the oldest, and then the oldest once more."""
    rounds = [generate(llm, each, 4) for each in (prompts, prompts[::-1], prompts[:1])]
    return *rounds, sum(llm.collective_rpc(losses))


@LONG
@pytest.mark.parametrize("family", ["llama3", "gemma2"])
def test_an_older_prompt_is_answered_as_it_was_at_first(tmp_path, family, record_property):
    model, prompts = save_family(tmp_path, family), random_prompts(*[70, 90, 80] * 3)
    options = TINY | {"dtype": "float32", "max_num_seqs": 2, "block_size": 32}
    first, again, (oldest,), lost = in_vllm(
        model, come_back_to_older_prompts, prompts, environment={OPTION: "nvfp4/rotated"}, **options
    )
    record_property("cached", [cached for *_, cached in [*again, oldest]])
    # First tokens are kept for four prompts.
    for (_, missed, _), (_, repeated, _) in zip(first[:5], again[::-1], strict=False):
        assert kl(missed, repeated) < 1e-5
    assert lost == 0
    assert all(cached for *_, cached in [*again[:4], oldest])


@LONG
def test_each_rank_calibrates_its_own_heads(tiny_llama):
    prompts, exact, found = random_prompts(200, 200, 200, 200), transformers_model(tiny_llama), []
    for ranks in (1, 2):
        options = TINY | {"dtype": "float32", "tensor_parallel_size": ranks}
        answers = in_vllm(tiny_llama, generate, prompts, 100, environment={OPTION: "nvfp4"}, **options)
        found.append(sum(kl(their_logits(exact, ids[:-1])[-100:], logprobs) for ids, logprobs, _ in answers))
    assert found[1] == pytest.approx(found[0], rel=0.25)


@LONG
def test_fp8_is_calibrated_by_default_also_where_vllm_wraps_transformers_class(tmp_path):
    model, lost = save_tiny(tmp_path, "gpt_neox", num_key_value_heads=4), {}
    exact, options = transformers_model(model), TINY | {"dtype": "float32"}
    for kind in ("fp8_dynamic", "fp8_dynamic/plain"):
        answers = in_vllm(model, generate, random_prompts(100, 100), 8, environment={OPTION: kind}, **options)
        lost[kind] = sum(kl(their_logits(exact, ids[:-1])[-8:], logprobs) for ids, logprobs, _ in answers)
    assert lost["fp8_dynamic"] < lost["fp8_dynamic/plain"]


@LONG
def test_a_calibration_from_other_weights_is_refused(tmp_path):
    base = save_with_large_means(tmp_path / "base")
    file = quantize(base, tmp_path / "calibration", scheme="none", nsamples=32, seqlen=64)
    environment = {OPTION: "nvfp4", "TLLM_VLLM_CALIBRATION_FILE": file}
    options = TINY | {"dtype": "float32"}
    assert in_vllm(tuned(base, tmp_path / "close", 0.02), repr, environment=environment, **options)
    with pytest.raises(ValueError, match=r"harms these.*unset TLLM_VLLM_CALIBRATION_FILE"):
        in_vllm(save_with_large_means(tmp_path / "other", -20), repr, environment=environment, **options)


def sequences_and_logits(llm, token_ids):
    cache = llm.llm_engine.vllm_config.cache_config
    return (cache.num_gpu_blocks - 1) * cache.block_size / 4096, prompt_logits(llm, token_ids)


@LONG
@pytest.mark.skipif(not HAS_FP8_CACHE, reason="vLLM's FP8 cache needs a GPU or AVX-512")
def test_it_holds_over_three_times_the_sequences_and_loses_less_than_fp8(prose, record_property):
    token_ids = AutoTokenizer.from_pretrained(SMOL).encode(prose)
    exact, held, lost = their_logits(transformers_model(SMOL), token_ids), {}, {}
    for name, ours, theirs in (("bfloat16", "", "auto"), ("fp8", "", "fp8"), ("nvfp4", "nvfp4", "auto")):
        options = {"kv_cache_dtype": theirs, "kv_cache_memory_bytes": 2**30, "max_model_len": 4096, "max_num_seqs": 40}
        held[name], logits = in_vllm(SMOL, sequences_and_logits, token_ids, environment={OPTION: ours}, **options)
        lost[name] = kl(exact, logits)
    record_property("sequences and kl", (held, lost))
    assert 3.3 * held["bfloat16"] <= held["nvfp4"] <= 40
    assert lost["nvfp4"] < lost["fp8"]


def parts(llm):
    from vllm.v1.core.sched.scheduler import Scheduler

    (worker,) = llm.collective_rpc(lambda wrapper: wrapper.worker)
    impl = worker.get_model().model.layers[0].self_attn.attn.impl
    is_wrapped = hasattr(Scheduler.__init__, "__wrapped__")
    return {each.__module__.partition(".")[0] for each in (worker, impl)}, is_wrapped


@LONG
def test_without_the_option_vllm_is_untouched(tiny_llama):
    assert in_vllm(tiny_llama, parts, **TINY) == ({"vllm"}, False)
    assert in_vllm(tiny_llama, parts, environment={OPTION: "nvfp4/rotated"}, **TINY) == ({"tensorrt_llm"}, True)


REFUSED = {
    "speculative decoding": {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}},
    "KV connectors": {"kv_transfer_config": {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}},
    "pipeline parallelism": {"pipeline_parallel_size": 2},
    "vLLM's own fp8 cache": {"kv_cache_dtype": "fp8"},
    "LoRA": {"enable_lora": True},
    "pooling models": {"runner": "pooling"},
    "lower --max-num-seqs": {"max_num_seqs": 256, "kv_cache_memory_bytes": 2**20},
}


@LONG
@pytest.mark.parametrize("message", REFUSED)
def test_what_it_cannot_serve_is_refused_at_start_up(tiny_llama, message):
    with pytest.raises(ValueError, match=message):
        in_vllm(tiny_llama, repr, environment={OPTION: "nvfp4"}, **TINY | REFUSED[message])
