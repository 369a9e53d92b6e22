"""Images through `LLM`, against transformers' own processors and wrappers."""

import io
import logging

import numpy
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from tensorrt_llm import LLM, KvCacheConfig, SamplingParams
from tensorrt_llm._torch.models import families
from tensorrt_llm.errors import InvalidRequestError
from tensorrt_llm.llmapi import TorchCompileConfig
from tensorrt_llm.quantize import quantize
from tests.support.models import kl, with_logits
from tests.support.vision import FAMILIES, assert_matches_transformers, file_bytes, noise, prompt_with

WORDS = "What can be seen in this picture, and what is it made of? Answer in full."


def load(folder, cache=None, **options):
    return LLM(folder, kv_cache_config=KvCacheConfig(**{"max_tokens": 2048} | (cache or {})), **options)


def mixed_prompts(name):
    image = FAMILIES[name][1]
    return [
        prompt_with("Only text."),
        prompt_with(f"Look: {image}\n{WORDS}", noise(64, 40)),
        prompt_with(f"{image}{image} or {image}", noise(30, 50, 1), noise(64, 40), noise(48, 48, 2)),
        prompt_with(WORDS),
    ]


def check(folder, llm, prompts, params):
    results = llm.generate(prompts, params)
    assert_matches_transformers(folder, llm.engine.model.vision.processor, prompts, results)
    return results


@pytest.mark.parametrize("name", FAMILIES)
def test_chunked_beside_text_and_after_a_prefix_hit(vision_model, name):
    folder, image = vision_model(name), FAMILIES[name][1]
    llm = load(folder, max_num_tokens=80 if name == "gemma4" else 43)
    check(folder, llm, mixed_prompts(name), with_logits(5, return_context_logits=True))

    def cached(picture, question):
        prompt = prompt_with(f"{'Some words come first. ' * 2}{image}{question}", picture)
        return check(folder, llm, [prompt], with_logits(2))[0].cached_tokens

    assert cached(noise(64, 64, 3), WORDS) == 0
    assert cached(noise(64, 64, 3), f"Another question. {WORDS}") >= 64
    assert cached(noise(64, 64, 4), WORDS) <= 32


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4"])
def test_through_transformers_forward_pass_with_forks_and_preemption(vision_model, name, monkeypatch):
    monkeypatch.delitem(families.FAMILIES, f"{name}_text")
    llm = load(vision_model(name), {"max_tokens": 320, "enable_block_reuse": False}, max_num_tokens=80)
    assert llm.engine.model.forward == llm.engine.model.decoder.forward
    check(
        vision_model(name),
        llm,
        mixed_prompts(name)[1:3],
        with_logits(50, n=3, temperature=1, bad_token_ids=list(range(256, 320))),
    )
    assert llm.engine.load.preemptions


@pytest.mark.post_merge
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
@pytest.mark.parametrize(
    "options", [{"tensor_parallel_size": 2}, {"torch_compile_config": TorchCompileConfig()}], ids=list
)
def test_split_over_ranks_and_compiled(vision_model, name, options):
    with load(vision_model(name), max_num_tokens=64, **options) as llm:
        check(vision_model(name), llm, mixed_prompts(name), with_logits(3))


@pytest.mark.post_merge_if_emulated
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_nvfp4_kernels_match_the_torch_backend(in_process, vision_model, name):
    def logits(backend, **cache):
        llm = load(vision_model(name), cache, dtype="float32", attn_backend=backend, cuda_graph_config=None)
        results = llm.generate(mixed_prompts(name)[:3], with_logits(1, return_context_logits=True))
        return torch.cat([each.context_logits for each in results])

    ours, reference = (logits(each, dtype="nvfp4", recipe="rotated") for each in (in_process, "VANILLA"))
    assert kl(reference, ours) < kl(logits("VANILLA", dtype="float16"), ours) / 5


def test_the_tower_is_loaded_for_the_first_image_and_runs_once_for_each(vision_model, caplog):
    with caplog.at_level(logging.INFO, "tensorrt_llm"):
        llm = load(vision_model("idefics3"))
        llm.generate("Only text.", with_logits(1))
        assert "vision tower" not in caplog.text
        llm.generate(prompt_with("<image>", noise(9, 9)), with_logits(1))
        assert "vision tower" in caplog.text
    runs = []
    llm.engine.model.vision._towers.vision_model.register_forward_hook(lambda *_: runs.append(1))
    for seed, salt, total in [(0, None, 0), (1, None, 1), (1, None, 1), (1, "another user", 2)]:
        llm.generate(prompt_with("<image>", noise(9, 9, seed)), with_logits(1), cache_salt=salt)
        assert len(runs) == total


def test_every_form_of_an_image_and_of_a_prompt_gives_the_same(vision_model):
    llm, image = load(vision_model("gemma3")), noise(20, 30)
    pixels, exif = numpy.array(image), Image.Exif()
    exif[0x0112] = 6  # As a phone marks a photo that was taken upright.
    turned = Image.open(io.BytesIO(file_bytes(image.rotate(90, expand=True), exif=exif)))
    forms = [image, pixels, torch.from_numpy(pixels).permute(2, 0, 1) / 255, image.convert("RGBA"), turned]
    first, *others = llm.generate([prompt_with("A <boi>?", each) for each in forms], with_logits(2))
    for token_ids in (llm.tokenizer.encode("A <boi>?"), first.prompt_token_ids):
        others.append(
            llm.generate({"prompt_token_ids": token_ids, "multi_modal_data": {"image": image}}, with_logits(2))
        )
    for each in others:
        torch.testing.assert_close(
            each.outputs[0].generation_logits, first.outputs[0].generation_logits, atol=1e-4, rtol=0
        )


def test_a_quantized_checkpoint_keeps_its_tower(vision_model, tmp_path):
    source = vision_model("qwen3_vl")
    folder = quantize(source, tmp_path / "out", scheme="W8A16", nsamples=2, seqlen=32)
    assert any("weight_packed" in name for file in folder.glob("model*.safetensors") for name in load_file(file))
    prompt, params = mixed_prompts("qwen3_vl")[1], with_logits(1, return_context_logits=True)
    exact, packed = (
        load(each, {"dtype": "float32"}, dtype="float32").generate(prompt, params).context_logits
        for each in (source, folder)
    )
    assert 0 < kl(exact, packed) < kl(exact, exact.roll(1, 0)) / 20


def test_bad_input_is_refused_with_its_cause(vision_model, tiny_chat):
    llm, image = load(vision_model("gemma3"), max_num_tokens=32), noise(40, 40)
    for prompt, message in [
        (prompt_with("<boi><boi>", image), "has <boi> 2 times for 1 images"),
        (prompt_with("<boi><soft>", image), "outside its images"),
        (prompt_with("<boi>", "photo.png"), "it is a str"),
        (prompt_with("<boi>", Image.open(io.BytesIO(file_bytes(image)[:500]))), "truncated"),
        (prompt_with("<boi>", Image.new("1", (30_000, 30_000))), "30,000 x 30,000 pixels"),
        (prompt_with("<boi>", torch.randn(3, 8, 8)), "from 0 to 1"),
        ({"prompt": "Listen", "multi_modal_data": {"audio": [1], "video": [1]}}, "has audio, video, but only images"),
        (prompt_with("<boi>", image), "36 tokens must be read in one step.*max_num_tokens"),
    ]:
        with pytest.raises(InvalidRequestError, match=message):
            llm.generate(prompt)
    with pytest.raises(InvalidRequestError, match="could cut an image"):
        llm.generate(prompt_with("<boi>", image), SamplingParams(truncate_prompt_tokens=5))
    with pytest.raises(InvalidRequestError, match="llama model takes no images"):
        load(tiny_chat).generate(prompt_with("<boi>", image))
