"""A random model so small that the server's own work shows, with a real model's context and kind of tokenizer."""

import random
import string
from pathlib import Path

import tokenizers
import torch
import transformers

CONTEXT = 2**17
VOCAB = 2048
_DRAW = random.Random(0)
WORDS = ["".join(_DRAW.choices(string.ascii_lowercase, k=_DRAW.randint(2, 7))) for _ in range(400)]
# It has the costly habits of real ones: tools are indented, each turn writes a variable, and a call looks ahead.
_TEMPLATE = (
    "{% if tools %}{{ tools | tojson(indent=4) }} Answer in <tool_call>.{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}:{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.arguments | tojson }}"
    "{% for later in messages if later.tool_call_id == c.id %} (answered){% endfor %}{% endfor %}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}<|start|>assistant:{% endif %}"
)


def text(draw: random.Random, words: int) -> str:
    """Each word is about one token."""
    return " ".join(draw.choices(WORDS, k=words))


def save(folder: Path) -> Path:
    """Its attention has a window, so a prompt's cost grows only with its length."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer, core.decoder = byte_level(add_prefix_space=False), tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCAB,
        initial_alphabet=byte_level.alphabet(),
        special_tokens=["<|start|>", "<|end|>"],
        show_progress=False,
    )
    core.train_from_iterator([text(random.Random(0), 10_000)], trainer)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|end|>", chat_template=_TEMPLATE
    )
    tokenizer.save_pretrained(folder)
    config = transformers.MistralConfig(
        vocab_size=VOCAB,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=32,
        sliding_window=128,
        max_position_embeddings=CONTEXT,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    transformers.MistralForCausalLM(config).save_pretrained(folder)
    return folder
