"""The models of the comparison, in each engine's files. What is made here is kept in build/bench."""

from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from pydoc_data.topics import topics

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, LlamaConfig, PreTrainedConfig

from benchmarks.engines import shapes
from benchmarks.peers import llama_cpp, openvino_environment
from benchmarks.serving import local_copy
from tensorrt_llm.quantize import quantize

FOLDER = Path(__file__).parents[2] / "build" / "bench"
_HUB = {"135M": "HuggingFaceTB/SmolLM2-135M-Instruct", "360M": "HuggingFaceTB/SmolLM2-360M-Instruct"}
_LLAMA_3_2_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": True,
}
NAMES = [*_HUB, "1B"]


@cache
def token_file() -> Path:
    """Python's own manual, as SmolLM2's tokens."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    token_ids = AutoTokenizer.from_pretrained(_HUB["135M"]).encode("\n".join(topics.values())[:150_000], verbose=False)
    (file := FOLDER / "tokens.txt").write_text(" ".join(map(str, token_ids)))
    return file


@dataclass(frozen=True)
class Model:
    name: str

    @property
    def is_random(self) -> bool:
        return self.name not in _HUB

    @cached_property
    def folder(self) -> Path:
        if not self.is_random:
            return Path(local_copy(_HUB[self.name]))
        if not (FOLDER / self.name / "model.safetensors").exists():
            torch.manual_seed(0)
            config = shapes.SHAPES.get(self.name) or LlamaConfig(**_LLAMA_3_2_1B)
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
            model.save_pretrained(FOLDER / self.name, save_original_format=False)
        return FOLDER / self.name

    @cached_property
    def config(self) -> PreTrainedConfig:
        return AutoConfig.from_pretrained(self.folder)

    @property
    def weight_bytes(self) -> int:
        return (self.folder / "model.safetensors").stat().st_size

    def cache_bytes(self, tokens: int, bits: float) -> float:
        config = self.config
        return tokens * 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * bits / 8

    def checkpoint(self, scheme: str | None) -> Path:
        """Ours. A scheme rounds to nearest, as the peers do, and has an INT8 output layer."""
        folder = FOLDER / f"{self.name}-{scheme}" if scheme else self.folder
        if not folder.exists():
            quantize(self.folder, folder, scheme=scheme, disable_opt_rtn=True, quant_lm_head=True)
        return folder

    def calibration(self, scheme: str | None = None) -> Path:
        """As `LLM` would make it. The largest model gets a short one, which would be too few tokens for a latent."""
        folder = FOLDER / "-".join(filter(None, [self.name, scheme, "calibration"]))
        if not folder.exists():
            samples = {"nsamples": 4, "seqlen": 64} if self.name == "1B" else {}
            quantize(self.checkpoint(scheme), folder, scheme="none", **samples)
        return folder / "calibration.safetensors"

    def gguf(self, dtype: str) -> Path:
        file = FOLDER / f"{self.name}-{dtype}.gguf"
        if not file.exists():
            partial = file.with_suffix(".partial")
            if dtype in ("f16", "bf16"):
                _write_gguf(self, partial, dtype)
            else:
                llama_cpp.quantize(self.gguf("f16"), partial, dtype.upper())
            partial.rename(file)
        return file

    def openvino(self) -> Path:
        folder = FOLDER / f"{self.name}-openvino"
        if not folder.exists():
            openvino_environment.export(self.folder, partial := folder.with_suffix(".partial"))
            partial.rename(folder)
        return folder


def _write_gguf(model: Model, file: Path, dtype: str) -> None:
    import gguf

    config, writer = model.config, gguf.GGUFWriter(file, shapes.ARCHITECTURES[model.config.model_type])
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(1 if hasattr(config, "kv_lora_rank") else config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    shapes.describe(writer, config)
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == writer.arch)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, stored in load_file(model.folder / "model.safetensors").items():
        for theirs, x in shapes.gguf_tensors(config, name, stored, names.get_name(name, [".weight"])):
            is_matrix = x.ndim > 1 and x.dtype == torch.bfloat16
            if is_matrix and dtype == "bf16":
                writer.add_tensor(theirs, x.view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16)
            else:
                writer.add_tensor(theirs, (x.half() if is_matrix else x.float()).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
