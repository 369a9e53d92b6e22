"""A small tokenizer of each kind, trained on the spot, and tiny models that use them."""

import json

import transformers
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from tests.support.models import PROSE, save_tiny

KINDS = ["byte_level", "tiktoken", "sentencepiece", "sentencepiece_legacy", "metaspace"]
SPECIAL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
ADDED = ["<think>", "</think>"]  # Not special, as in Qwen 3.
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|> {% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}{# <think> #}"
)
VOCAB = 1024  # The model's, which is larger than any of the tokenizers'.
_TIKTOKEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def _trained(pre_tokenizer, alphabet):
    extra = ["a b red fox " * 50, "你好世界 é " * 50, "a" * 64, " " * 64, "0123456789" * 9] * 20
    core = Tokenizer(models.BPE(unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizer
    trainer = trainers.BpeTrainer(
        vocab_size=700, special_tokens=SPECIAL, initial_alphabet=alphabet, max_token_length=12, show_progress=False
    )
    core.train_from_iterator([PROSE.read_text(encoding="utf-8"), *extra], trainer)
    return core


def _byte_level(kind):
    words = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind == "byte_level")
    if kind == "tiktoken":
        words = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(_TIKTOKEN_WORDS), "isolated"), words])
    core = _trained(words, pre_tokenizers.ByteLevel.alphabet())
    core.model.ignore_merges = kind == "tiktoken"
    core.decoder = decoders.ByteLevel()
    return core


def _sentencepiece(kind):
    core = _trained(pre_tokenizers.Metaspace(), [chr(code) for code in range(0x21, 0x7F)] + ["\n"])
    if kind == "metaspace":
        core.decoder = decoders.Metaspace()
        return core
    model = json.loads(core.to_str())["model"]
    vocab = model["vocab"] | {f"<0x{byte:02X}>": len(model["vocab"]) + byte for byte in range(256)}
    core.model = models.BPE(vocab, list(map(tuple, model["merges"])), unk_token="<unk>", byte_fallback=True)
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    if kind == "sentencepiece_legacy":
        core.pre_tokenizer = None
        core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps)
    return core


def save_with_tokenizer(folder, kind, **settings):
    """All kinds but byte_level begin a prompt with <s>. With sentencepiece, <|im_end|> takes the spaces after it."""
    core = _byte_level(kind) if kind in ("byte_level", "tiktoken") else _sentencepiece(kind)
    core.add_tokens([AddedToken(each, normalized=False) for each in ADDED])
    core.add_special_tokens([AddedToken("<|im_end|>", rstrip=kind == "sentencepiece", normalized=False)])
    if kind != "byte_level":
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    names = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, **names).save_pretrained(folder)
    return save_tiny(folder, "llama", **{"head_dim": 32, "vocab_size": VOCAB, "num_hidden_layers": 1} | settings)


def saying(token_ids, prompt_tokens):
    """A logits processor that makes the model say these tokens where it may, and else the likeliest that it may."""

    def processor(request_id, logits, history, stream, client_id):
        logits[..., token_ids[min(len(history[0]) - prompt_tokens, len(token_ids) - 1)]] += 1e3

    return processor


def random_text(draw, pieces=12):
    """Words, runs of spaces, characters that are split over tokens, and added and special tokens."""
    choices = ["a", " b", " red", "fox", " the", " ", "  ", "\n", ".", "12345", "é", "你好", "😀", "ß🌍", "\ufffd"]
    return "".join(draw.choices(choices + ADDED + SPECIAL[1:], k=draw.randint(1, pieces)))
