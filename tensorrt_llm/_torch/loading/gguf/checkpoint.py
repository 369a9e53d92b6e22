"""A GGUF file, with the config and the tokenizer in it."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

from tokenizers import pre_tokenizers
from transformers import GenerationConfig, TokenizersBackend
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

from tensorrt_llm._torch.loading.checkpoint import Checkpoint
from tensorrt_llm._torch.loading.gguf.config import read_config
from tensorrt_llm._torch.loading.gguf.files import Entry, find_files, read_header
from tensorrt_llm._torch.loading.gguf.tensors import Target, names_of, open_tensors, targets_in
from tensorrt_llm._torch.loading.repository import reading
from tensorrt_llm.config.llm_args import LlmArgs
from tensorrt_llm.config.sampling_params import as_list
from tensorrt_llm.quantization.checkpoint import ggml
from tensorrt_llm.quantization.checkpoint.plan import QuantPlan, Rule
from tensorrt_llm.quantization.checkpoint.shards import Shards
from tensorrt_llm.quantization.weights.formats import WeightFormat

# Before a byte-level vocabulary's merges, these split text as GPT-2 does. That is transformers' choice for any name.
_LIKE_GPT2 = ("default", "gpt-2", "phi-2", "mpt", "olmo")
_DIGITS_FIRST = ("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone")
# Most files name one end token. These end a turn too, where the vocabulary has them.
_END_TOKENS = (
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<end_of_turn>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|call|>",
)


@dataclass(frozen=True, kw_only=True)
class GgufCheckpoint(Checkpoint):
    metadata: dict[str, Any]
    entries: dict[str, Entry]
    targets: dict[str, Target]

    @property
    def is_packed(self) -> bool:
        return True

    def open_shards(self) -> Shards:
        return open_tensors(self.entries, self.targets, self.config)

    def generation_config(self) -> GenerationConfig:
        named = [self.metadata.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("eos", "eot", "eom")]
        wanted = [*_END_TOKENS, *["<|end|>"] * (self.config.model_type == "phi3")]
        found = map(self.metadata["control_tokens"].get, wanted)
        ends = {*as_list(self.config.eos_token_id), *named, *found} - {None}
        return GenerationConfig(bos_token_id=self.config.bos_token_id, eos_token_id=sorted(ends) or None)

    def tokenizer(self) -> Any:
        file, splitting = self.config_file, self.metadata.get("tokenizer.ggml.pre", "default")
        is_byte_level = self.metadata.get("tokenizer.ggml.model") == "gpt2"
        if is_byte_level and splitting not in (*GGUF_PRE_TOKENIZER_SPLITS, *_LIKE_GPT2, *_DIGITS_FIRST):
            raise ValueError(f"it splits text in a way that we do not know ({splitting!r})")
        tokenizer = TokenizersBackend.from_pretrained(str(file.parent), gguf_file=file.name)
        if is_byte_level and splitting in _DIGITS_FIRST:
            backend = tokenizer.backend_tokenizer
            backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), backend.pre_tokenizer])
        return tokenizer


def open_gguf(args: LlmArgs) -> GgufCheckpoint:
    """It fetches the weights too, since they are in the same file."""
    repository, paths = find_files(args.model, args.revision)
    headers = list(map(read_header, paths))
    metadata, entries = headers[0][0], {name: each for _, some in headers for name, each in some.items()}
    with reading("config", str(paths[0]), "use the model's safetensors checkpoint instead"):
        config = read_config(metadata, entries)
    checkpoint = GgufCheckpoint(
        **vars(repository),
        config_file=paths[0],
        config=config,
        plan=None,
        metadata=metadata,
        entries=entries,
        targets={},
    )
    entries, targets = targets_in(checkpoint.skeleton(), metadata["general.architecture"], entries)
    modules: dict[WeightFormat, set[str]] = defaultdict(set)
    for name, target in targets.items():
        if kind := ggml.TYPES.get(entries[name].type):
            modules[kind.format] |= {each.removesuffix(".weight") for each in names_of(target, entries[name])}
    rules = [Rule(names.__contains__, weight_format) for weight_format, names in modules.items()]
    return replace(
        checkpoint, entries=entries, targets=targets, plan=QuantPlan(str(paths[0]), ggml.read_weight, rules, [], None)
    )
