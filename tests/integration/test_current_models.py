"""Wrappers, shared keys, recurrent layers, latents and indexers, each through everything that touches its state."""

import logging
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from tensorrt_llm import DisaggregatedParams
from tensorrt_llm._torch.models.families import CAPTURABLE, FAMILIES
from tensorrt_llm.errors import CheckpointError, UnsupportedError
from tensorrt_llm.evaluate import KvLoss
from tensorrt_llm.llmapi import TorchCompileConfig
from tensorrt_llm.quantize import quantize
from tests.support.checkpoints import copy_of, editing
from tests.support.current_models import CURRENT, KINDS, current_config
from tests.support.models import (
    assert_matches_transformers,
    joined,
    kl,
    largest_difference,
    load_tiny,
    our_logits,
    random_prompts,
    their_logits,
    transformers_model,
    with_logits,
)

each_kind = pytest.mark.parametrize("name", KINDS)
each_family = pytest.mark.parametrize(
    "name",
    [x if x in ("gemma4", "kimi_linear", "qwen4") else pytest.param(x, marks=pytest.mark.post_merge) for x in CURRENT],
)


@pytest.mark.parametrize("name", CURRENT)
def test_it_matches_transformers_in_chunks_after_a_prefix_hit_and_after_a_preemption(current_model, name, caplog):
    folder = current_model(name)
    with caplog.at_level(logging.INFO, "tensorrt_llm"):
        llm = load_tiny(folder, "float32", {"max_tokens": 256}, max_num_tokens=64)
    assert ("runs as lowered" in caplog.text) == (CURRENT[name][0] in FAMILIES)
    assert largest_difference(folder, llm) < 1e-3
    (prompt,) = random_prompts(130)
    llm.generate(prompt, with_logits(2))
    hit = llm.generate([*prompt, 5, 6], with_logits(2))
    assert hit.cached_tokens >= 96
    before, results = (
        llm.engine.load.preemptions,
        llm.generate(random_prompts(*[90] * 2), with_logits(45, n=2, temperature=1)),
    )
    assert llm.engine.load.preemptions > before
    assert_matches_transformers(folder, hit, *results)


@each_family
def test_nvfp4_kernels_match_the_torch_backend_and_calibrating_helps(current_model, name):
    folder, prompts, cache = current_model(name), random_prompts(150, 33), {"dtype": "nvfp4", "max_tokens": 1024}
    options = [
        {"cache": cache},
        {"cache": cache, "attn_backend": "VANILLA"},
        {"cache": cache | {"recipe": "plain"}},
        {},
    ]
    ours, reference, plain, exact = (
        joined(our_logits(load_tiny(folder, max_num_tokens=64, **x), prompts)) for x in options
    )
    assert kl(reference, ours) < kl(exact, ours) / 5
    assert kl(exact, ours) < kl(exact, plain)


@each_kind
def test_its_state_travels_to_the_host_tier_and_to_another_engine(current_model, name):
    cache = {"dtype": "nvfp4", "recipe": "rotated", "max_tokens": 256, "host_cache_size": 2**22}
    options = {"cache": cache, "cache_transceiver_config": {"backend": "DEFAULT"}}
    with load_tiny(current_model(name), **options) as context, load_tiny(current_model(name), **options) as generation:
        (prompt,), first = random_prompts(102), DisaggregatedParams(request_type="context_only")
        ticket = context.generate(prompt, with_logits(1), disaggregated_params=first).disaggregated_params
        second = replace(ticket, request_type="generation_only")
        moved = generation.generate(prompt, with_logits(9), disaggregated_params=second)
        alone = context.generate(prompt, with_logits(9), cache_salt="another")
        for each in random_prompts(*[200] * 5):  # These push it out.
            context.generate(each, with_logits(1))
        recalled = context.generate(prompt, with_logits(9), cache_salt="another")
    assert recalled.cached_tokens == 64
    for each in (moved, recalled):
        assert torch.equal(each.outputs[0].generation_logits, alone.outputs[0].generation_logits)


@pytest.mark.post_merge
@pytest.mark.parametrize("name", CURRENT)
def test_two_ranks(current_model, name):
    folder, cache, prompts = current_model(name), {"dtype": "nvfp4", "max_tokens": 512}, random_prompts(*[100] * 8)
    with load_tiny(folder, tensor_parallel_size=2, max_num_tokens=64) as llm:
        assert largest_difference(folder, llm) < 1e-3
    if name in KINDS:
        with load_tiny(folder, cache=cache, tensor_parallel_size=2, max_seq_len=500) as llm:
            split = joined(our_logits(llm, prompts))
        whole = joined(our_logits(load_tiny(folder, cache=cache, max_seq_len=499), prompts))
        exact = joined(our_logits(load_tiny(folder), prompts))
        assert kl(exact, split) < 2 * kl(exact, whole)


@pytest.mark.post_merge
@each_kind
def test_compiled(current_model, name):
    llm = load_tiny(current_model(name), torch_compile_config=TorchCompileConfig())
    assert largest_difference(current_model(name), llm) < 1e-3


@pytest.mark.post_merge_if_emulated
@pytest.mark.parametrize(
    "name", [x for x, (text, _, wrapper) in CURRENT.items() if x in KINDS or (wrapper or text) in CAPTURABLE]
)
def test_on_a_gpu_with_cuda_graphs(gpu, current_model, name):
    folder, graphs = current_model(name), {"batch_sizes": [3], "enable_padding": True}
    llm = load_tiny(
        folder, "float32", {"dtype": "float16"}, max_num_tokens=32, max_batch_size=3, cuda_graph_config=graphs
    )
    assert llm.engine.runner.capture
    for token_ids, logits in our_logits(llm, random_prompts(46, 3), 4):
        assert kl(their_logits(transformers_model(folder), token_ids), logits) < 1e-3


@each_family
@pytest.mark.parametrize("layout", ["llm_compressor", pytest.param("modelopt", marks=pytest.mark.post_merge)])
def test_an_export_loads_with_its_calibration_and_keeps_the_towers(current_model, name, layout, tmp_path):
    source, prompts = current_model(name), random_prompts(60)
    folder = quantize(
        source, tmp_path / "out", scheme="FP8", format=layout, kv_cache_dtype="nvfp4", nsamples=2, seqlen=48
    )
    llm = load_tiny(folder, "float32")
    assert llm.args.kv_cache_config.dtype == "nvfp4"
    exact, packed = (joined(our_logits(each, prompts)) for each in (load_tiny(source), llm))
    assert 0 < kl(exact, packed) < kl(exact, exact.roll(1, 0)) / 4
    before, after = (
        {k: x for file in each.glob("model*.safetensors") for k, x in load_file(file).items()}
        for each in (source, folder)
    )
    towers = [each for each in before if "visual" in each or "vision" in each or "projector" in each]
    assert bool(towers) == bool(CURRENT[name][2])
    assert all(torch.equal(before[each], after[each]) for each in towers)


@pytest.mark.parametrize("name", ["qwen3_5", "mistral3", "llama4"])
def test_a_wrappers_towers_are_not_loaded_but_its_text_tensors_are_accounted_for(current_model, name, tmp_path):
    model = load_tiny(current_model(name)).engine.model.decoder.model
    assert not [each for each, _ in model.named_modules() if "vis" in each or "projector" in each]

    folder = copy_of(current_model(name), tmp_path)
    with editing(folder / "model.safetensors") as tensors:
        first = next(each for each in tensors if "language_model" in each and ".layers.0." in each)
        tensors[first.replace(".layers.0.", ".layers.9.")] = tensors[first].clone()

    with pytest.raises(CheckpointError, match=r"layers\.9\..* has no meaning"):
        load_tiny(folder)


@pytest.mark.parametrize(
    ("name", "unused"),
    [("qwen3_5_moe", "mtp.fc.weight"), ("gemma4", "model.language_model.layers.5.self_attn.k_proj.weight")],
)
def test_released_checkpoints_have_stacked_experts_and_tensors_that_text_never_reads(
    current_model, name, unused, tmp_path
):
    folder, model = copy_of(current_model(name), tmp_path), transformers_model(current_model(name))
    tensors = {key: x for key, x in model.state_dict().items() if key not in model.all_tied_weights_keys}
    save_file(tensors | {unused: torch.zeros(4, 4)}, folder / "model.safetensors")
    ((token_ids, logits),) = our_logits(load_tiny(folder), random_prompts(20))
    torch.testing.assert_close(logits, their_logits(model, token_ids), atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4", "deepseek_v32"])
def test_the_evaluation_compares_its_caches_layer_by_layer(current_model, name, tiny_chat, users_folder):
    model = current_model(name, vocab_size=len(AutoTokenizer.from_pretrained(tiny_chat)))
    task = KvLoss(users_folder / "my-text.txt", 1, 128, by_layer=True)
    rows = task.compare(model, ["nvfp4/plain", "fp8/plain"], tokenizer=str(tiny_chat)).caches
    assert rows["nvfp4/plain"]["kl"].value > rows["fp8/plain"]["kl"].value > 0
    assert min(rows["nvfp4/plain"]["error_by_layer"]) > 0


def test_a_latent_takes_under_a_third_of_bf16s_and_a_sharing_layer_nothing(tmp_path):
    def bytes_per_token(config, dtype):
        config.save_pretrained(tmp_path)
        cache = {"dtype": dtype, "recipe": "rotated" if dtype == "nvfp4" else None, "max_tokens": 512}
        return load_tiny(tmp_path, cache=cache, load_format="dummy").engine.cache_bytes_per_token

    deepseek = current_config("deepseek_v3", kv_lora_rank=512, qk_rope_head_dim=64)
    assert [bytes_per_token(deepseek, each) for each in ("bfloat16", "nvfp4")] == [2 * 2 * 576, 2 * 360]
    sharing, whole = (current_config("gemma4", num_kv_shared_layers=count) for count in (4, 0))
    assert 3 * bytes_per_token(sharing, "nvfp4") <= bytes_per_token(whole, "nvfp4")


def test_an_indexer_refuses_a_window(current_model):
    with pytest.raises(UnsupportedError, match="leave out max_attention_window"):
        load_tiny(current_model("qwen4"), cache={"max_attention_window": [64]})
