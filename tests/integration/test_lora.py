"""LoRA adapters, against PEFT's merged models."""

import json
import shutil
from dataclasses import replace

import openai
import pytest
import torch
from safetensors.torch import load_file, save_file

from tensorrt_llm import LLM, DisaggregatedParams
from tensorrt_llm.errors import CheckpointError, InvalidRequestError, RequestError
from tensorrt_llm.llmapi import LoraConfig, LoRARequest, TorchCompileConfig
from tensorrt_llm.quantize import quantize
from tests.support.adapters import merged, save_adapter
from tests.support.models import kl, load_tiny, random_prompts, save_family, save_tiny, their_logits, with_logits
from tests.support.server import thread_server

SETTINGS = [
    {},
    {"r": 5, "target_modules": ["q_proj", "v_proj"], "use_rslora": True},
    {"r": 8, "rank_pattern": {"k_proj": 2, r"layers\.1\.mlp\..*": 21}, "alpha_pattern": {"down_proj": 3}},
]


@pytest.fixture(scope="module")
def adapters(tiny_llama, tmp_path_factory):
    return [save_adapter(tmp_path_factory.mktemp("lora"), tiny_llama, seed, **x) for seed, x in enumerate(SETTINGS)]


def requests_for(paths):
    return [path and LoRARequest(f"number {index}", index, path) for index, path in enumerate(paths)]


def assert_match_peft(llm, base, paths, **params):
    (prompt,) = random_prompts(100)
    results = llm.generate([prompt] * len(paths), with_logits(4, **params), lora_request=requests_for(paths))
    for path, result in zip(paths, results, strict=True):
        model = merged(base, path)
        for each in result.outputs:
            expected = their_logits(model, prompt + each.token_ids[:-1])[len(prompt) - 1 :]
            torch.testing.assert_close(each.generation_logits, expected, atol=1e-3, rtol=0)
    return results


def test_three_adapters_and_the_base_in_one_batch(tiny_llama, adapters):
    llm = load_tiny(tiny_llama, lora_config=LoraConfig(), enable_iter_perf_stats=True)
    results = assert_match_peft(llm, tiny_llama, [*adapters, None])
    assert llm.engine.runner.capture
    assert max(each["inflightBatchingStats"]["numGenRequests"] for each in llm.get_stats()) == 4
    first = torch.stack([each.outputs[0].generation_logits[0] for each in results])
    assert torch.pdist(first).min() > 0.1


def test_a_prefix_is_shared_only_under_the_same_adapter(tiny_llama, adapters, tmp_path):
    llm, (prompt,) = load_tiny(tiny_llama, enable_lora=True), random_prompts(100)
    copy = shutil.copytree(adapters[0], tmp_path / "copy")

    def cached(path):
        return llm.generate(prompt, with_logits(1), lora_request=path and LoRARequest("same", 1, path)).cached_tokens

    assert [cached(each) for each in (None, *adapters)] == [0] * 4
    assert [cached(each) for each in (None, *adapters, copy)] == [96] * 5
    config = json.loads((copy / "adapter_config.json").read_text())
    (copy / "adapter_config.json").write_text(json.dumps(config | {"lora_alpha": 1}))
    assert cached(copy) == 0
    assert llm.generate(prompt, with_logits(1), lora_request=LoRARequest("by its number", 1)).cached_tokens == 96


def test_more_adapters_than_slots_take_turns_through_forks_and_preemption(tiny_llama, adapters):
    config, cache = LoraConfig(max_loras=2, max_cpu_loras=1), {"max_tokens": 352, "enable_block_reuse": False}
    llm = load_tiny(tiny_llama, cache=cache, lora_config=config, max_num_tokens=48)
    assert_match_peft(llm, tiny_llama, [*adapters, None, *adapters], n=2, temperature=1)


@pytest.mark.parametrize("family", ["phi3", "gpt2", "qwen3_5", "gemma4"])
def test_other_families(family, current_model, tmp_path):
    base = current_model(family) if family in ("qwen3_5", "gemma4") else save_family(tmp_path / "base", family)
    targets = r".*(language_model|model|transformer)\.(layers|h)\..*(_proj\w*|c_attn|c_fc)"
    adapter = save_adapter(
        tmp_path / "lora", base, target_modules=targets, exclude_modules=".*vis.*", fan_in_fan_out=family == "gpt2"
    )
    assert_match_peft(load_tiny(base, enable_lora=True), base, [adapter, None])


@pytest.mark.post_merge
@pytest.mark.parametrize(
    "options", [{"tensor_parallel_size": 2}, {"torch_compile_config": TorchCompileConfig()}], ids=list
)
def test_split_over_ranks_and_compiled(tiny_llama, adapters, options):
    with load_tiny(tiny_llama, lora_config=LoraConfig(max_loras=2), **options) as llm:
        assert_match_peft(llm, tiny_llama, [*adapters, None])


@pytest.mark.post_merge_if_emulated
def test_on_a_gpu_with_cuda_graphs(gpu, tiny_llama, adapters):
    options = {"cuda_graph_config": {"batch_sizes": [4], "enable_padding": True}, "max_batch_size": 4}
    llm = load_tiny(tiny_llama, "float32", {"dtype": "float16"}, lora_config=LoraConfig(max_loras=2), **options)
    (prompt,), paths = random_prompts(20), [*adapters, None]
    for path, result in zip(
        paths, llm.generate([prompt] * 4, with_logits(4), lora_request=requests_for(paths)), strict=True
    ):
        expected = their_logits(merged(tiny_llama, path), prompt + result.outputs[0].token_ids[:-1])[19:]
        assert kl(expected, result.outputs[0].generation_logits) < 1e-3


def test_over_packed_weights_and_an_nvfp4_cache(tiny_llama, adapters, tmp_path):
    packed = quantize(tiny_llama, tmp_path / "out", scheme="W8A16", kv_cache_dtype="nvfp4", nsamples=4, seqlen=64)
    llm, (prompt,) = load_tiny(packed, "float32", enable_lora=True), random_prompts(80)
    result = llm.generate(
        prompt, with_logits(1, return_context_logits=True), lora_request=LoRARequest("a", 1, adapters[0])
    )
    adapted, base = (their_logits(merged(tiny_llama, each), prompt) for each in (adapters[0], None))
    assert kl(adapted, result.context_logits) < kl(adapted, base) / 10


def test_an_adapters_folder_finds_its_base(tiny_llama, adapters):
    (prompt,) = random_prompts(30)
    result = load_tiny(adapters[2]).generate(prompt, with_logits(1))
    expected = their_logits(merged(tiny_llama, adapters[2]), prompt)[-1:]
    torch.testing.assert_close(result.outputs[0].generation_logits, expected, atol=1e-3, rtol=0)


def test_both_phases_of_a_disaggregated_request_need_the_same_adapter(tiny_llama, adapters):
    options = {"enable_lora": True, "cache_transceiver_config": {"backend": "DEFAULT"}}
    with load_tiny(tiny_llama, **options) as context, load_tiny(tiny_llama, **options) as generation:
        (prompt,), (first, second) = random_prompts(40), requests_for(adapters[:2])

        def generate(lora):
            phase = DisaggregatedParams(request_type="context_only")
            ticket = context.generate(prompt, with_logits(1), lora_request=first, disaggregated_params=phase)
            phase = replace(ticket.disaggregated_params, request_type="generation_only")
            return generation.generate(prompt, with_logits(5), lora_request=lora, disaggregated_params=phase)

        alone = context.generate(prompt, with_logits(5), lora_request=first)
        assert generate(first).outputs[0].token_ids == alone.outputs[0].token_ids
        with pytest.raises(RequestError, match="another image or adapter"):
            generate(second)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_dora": True}, "do not support use_dora=True"),
        ({"bias": "all"}, "bias='all'"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"target_parameters": ["experts.down_proj"]}, "target_parameters"),
        ({"of_a_later_version": 1}, "of_a_later_version"),
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"r": 4}, r"is \[16, \d+\] but this model and rank make it \[4,"),
        ({"lora_alpha": "16"}, "malformed"),
    ],
)
def test_what_we_lack_of_peft_is_refused_by_name(tiny_llama, adapters, tmp_path, change, message):
    file = shutil.copytree(adapters[0], tmp_path / "lora") / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        load_tiny(tiny_llama, lora_config=LoraConfig(lora_dir=[file.parent]))


def test_a_bad_request_is_refused_and_harms_no_other(tiny_llama, adapters, tmp_path):
    wider = save_adapter(tmp_path / "wider", save_tiny(tmp_path / "wide-base", "llama", hidden_size=128))
    deeper = save_adapter(
        tmp_path / "deeper",
        save_tiny(tmp_path / "deep-base", "llama", head_dim=32, num_hidden_layers=3),
        r=2,
        target_modules=["q_proj"],
    )
    broken = shutil.copytree(adapters[1], tmp_path / "broken") / "adapter_model.safetensors"
    save_file({name: x * torch.nan for name, x in load_file(broken).items()}, broken)
    llm = load_tiny(tiny_llama, lora_config=LoraConfig(max_lora_rank=16, lora_target_modules=["attn_qkv"]))
    for path, message in [
        (wider, "it was made for .*wide-base"),
        (deeper, r"layers\.2.* is for no linear layer.*deep-base"),
        (broken.parent, "not finite"),
        (adapters[2], "has rank 21 but max_lora_rank is 16"),
        (adapters[0], "changes .*down_proj.*lora_target_modules"),
        (tmp_path / "nowhere", "no such folder"),
        (tiny_llama, "has no adapter_config.json"),
        ("", "no earlier request"),
    ]:
        with pytest.raises(InvalidRequestError, match=message):
            llm.generate([5], lora_request=LoRARequest("bad", 9, path))
    assert_match_peft(llm, tiny_llama, [adapters[1]])
    with pytest.raises(InvalidRequestError, match="lora_config"):
        load_tiny(tiny_llama).generate([5], lora_request=LoRARequest("a", 1, adapters[0]))
    with pytest.raises(CheckpointError, match="holds an adapter"):
        quantize(adapters[0], tmp_path / "out")


def test_a_layer_that_is_folded_into_another_is_refused(current_model, tmp_path):
    adapter = save_adapter(tmp_path, current_model("deepseek_v3"), target_modules=["kv_b_proj"])
    with pytest.raises(ValueError, match="kv_b_proj, which this engine cannot adapt"):
        load_tiny(current_model("deepseek_v3"), lora_config=LoraConfig(lora_dir=[adapter]))


def test_the_server_offers_adapters_as_models_and_takes_no_path(tiny_chat, tmp_path):
    adapter = str(save_adapter(tmp_path / "pirate", tiny_chat))
    llm = LLM(tiny_chat, lora_config=LoraConfig(lora_dir=[adapter]))
    expected = llm.generate("Ahoy", with_logits(9), lora_request=LoRARequest("a", 7, adapter)).outputs[0].text
    with thread_server(llm, lora_modules=(("other", adapter),)) as server:

        def complete(model, **more):
            extra = {"ignore_eos": True} | more
            return server.client.completions.create(
                model=model, prompt="Ahoy", max_tokens=9, temperature=0, extra_body=extra
            )

        assert [each.id for each in server.client.models.list()] == [str(tiny_chat), "other", "pirate"]
        replies = complete("pirate"), complete(server.model, lora_request={"lora_name": "other", "lora_int_id": 0})
        assert [(each.model, each.choices[0].text) for each in replies] == [("pirate", expected), ("other", expected)]
        assert complete(server.model).choices[0].text != expected
        with pytest.raises(openai.NotFoundError, match="'pirate'"):
            complete(adapter)
        with pytest.raises(openai.BadRequestError, match="cannot name a path"):
            complete(server.model, lora_request={"lora_name": "other", "lora_path": adapter})
