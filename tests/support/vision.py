"""Tiny multimodal models with their processors, generated pictures, and transformers' own logits for them."""

import base64
import io
import json

import numpy
import tokenizers
import torch
import transformers
from PIL import Image, ImageDraw

from tests.support.current_models import current_config, random_model
from tests.support.models import tiny_config, transformers_model

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
_VOCAB = 320
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_TOKENS = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
_QWEN_TOKENS |= {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}
_QWEN = (
    _QWEN_TOKENS,
    "<|vision_start|><|image_pad|><|vision_end|>",
    {
        "image_processor_type": "Qwen2VLImageProcessor",
        "patch_size": 4,
        "size": {"shortest_edge": 64, "longest_edge": 4096},
    },
    {},
    {"patch_size": 4, "depth": 2, "num_position_embeddings": 16},
)
_GEMMA_TOKENS = {"image_token": "<soft>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
# Its special tokens, how a prompt names an image, and the settings of its image processor, processor and tower.
FAMILIES = {
    "idefics3": (
        {"image_token": "<image>", "fake": "<fake_token_around_image>", "end": "<end_of_utterance>"},
        "<image>",
        {
            "image_processor_type": "Idefics3ImageProcessor",
            "size": {"longest_edge": 32},
            "max_image_size": {"longest_edge": 16},
        },
        {"image_seq_len": 4},
        {"patch_size": 4, "image_size": 16},
    ),
    "qwen3_vl": (*_QWEN[:4], _QWEN[4] | {"deepstack_visual_indexes": [0, 1]}),
    "qwen3_5": _QWEN,
    "gemma3": (
        _GEMMA_TOKENS,
        "<boi>",
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 48, "width": 48}},
        {"image_seq_length": 36},
        {"patch_size": 4, "image_size": 48},
    ),
    "gemma4": (
        _GEMMA_TOKENS | {"audio_token": "<audio>", "boa_token": "<boa>", "eoa_token": "<eoa>"},
        "<soft>",
        {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 2, "max_soft_tokens": 70},
        {},
        {"patch_size": 2, "position_embedding_size": 128},
    ),
    "mistral3": (
        {"image_token": "[IMG]", "line": "[IMG_BREAK]", "end": "[IMG_END]"},
        "[IMG]",
        {"image_processor_type": "PixtralImageProcessor", "patch_size": 4, "size": {"longest_edge": 48}},
        {"patch_size": 4, "spatial_merge_size": 2},
        {"patch_size": 4, "image_size": 48},
    ),
}


def _tokenizer(special, placeholder):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({text: i for i, text in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    template = (
        "{% for m in messages %}{{ m.role }}:{% for part in m.content %}"
        f"{{{{ '{placeholder}' if part.type == 'image' else part.text }}}}{{% endfor %}};{{% endfor %}}"
    )
    return transformers.TokenizersBackend(
        tokenizer_object=core, extra_special_tokens=special, chat_template=template, pad_token="<pad>"
    )


def save_vision(folder, name):
    special, placeholder, images, processor, tower = FAMILIES[name]
    tokenizer = _tokenizer(special, placeholder)
    if name == "idefics3":
        config = transformers.Idefics3Config(
            text_config=tiny_config("llama", vocab_size=_VOCAB), vision_config=_TOWER, pad_token_id=0
        )
    else:
        gemma4 = {"use_bidirectional_attention": "vision", "vocab_size_per_layer_input": _VOCAB, "pad_token_id": 7}
        config = current_config(name, vocab_size=_VOCAB, **(gemma4 if name == "gemma4" else {}))
    for key, value in tower.items():
        setattr(config.vision_config, key, value)
    config.image_token_id = tokenizer.image_token_id
    if name == "gemma3":
        config.mm_tokens_per_image = processor["image_seq_length"]
    random_model(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(images))
    (folder / "processor_config.json").write_text(json.dumps(processor))
    return folder


def noise(width, height, seed=0):
    return Image.fromarray(numpy.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=numpy.uint8))


def shape_picture(shape, colour, size=512):
    picture, box = Image.new("RGB", (size, size), "white"), [size // 4, size // 4, 3 * size // 4, 3 * size // 4]
    getattr(ImageDraw.Draw(picture), {"circle": "ellipse", "square": "rectangle"}[shape])(box, fill=colour)
    return picture


def file_bytes(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(content):
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


def prompt_with(text, *images, **more):
    return {"prompt": text, "multi_modal_data": {"image": list(images)}} | more


@torch.no_grad()
def assert_matches_transformers(folder, processor, prompts, results):
    """The whole prompt goes through the processor at once, and through transformers' own wrapper."""
    model = transformers_model(folder)
    for prompt, result in zip(prompts, results, strict=True):
        images = prompt["multi_modal_data"]["image"] or None
        inputs = processor(
            text=prompt["prompt"], images=images, return_tensors="pt", **prompt.get("mm_processor_kwargs", {})
        )
        assert inputs["input_ids"][0].tolist() == result.prompt_token_ids
        for each in result.outputs:
            answer = torch.tensor([each.token_ids[:-1]], dtype=torch.long)
            later = {"input_ids": answer, "attention_mask": answer * 0 + 1}
            later |= dict.fromkeys(("token_type_ids", "mm_token_type_ids"), answer * 0)
            whole = {name: torch.cat([x, later[name]], 1) if name in later else x for name, x in inputs.items()}
            expected = model(**whole).logits[0]
            torch.testing.assert_close(each.generation_logits, expected[-len(each.token_ids) :], atol=1e-3, rtol=0)
        if result.context_logits is not None:
            torch.testing.assert_close(
                result.context_logits, expected[: len(result.prompt_token_ids)], atol=1e-3, rtol=0
            )
