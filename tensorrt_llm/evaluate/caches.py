"""One model's weights under several caches, one at a time."""

from collections.abc import Sequence
from os import PathLike
from typing import Any

import torch

from tensorrt_llm._torch.engine import load_model
from tensorrt_llm._torch.loading.device import choose_device
from tensorrt_llm.config.kv_cache import KvCacheConfig, dtype_name, resolve_format
from tensorrt_llm.config.llm_args import LlmArgs
from tensorrt_llm.evaluate.report import Report
from tensorrt_llm.llmapi.llm import LLM
from tensorrt_llm.quantization.formats import FORMATS
from tensorrt_llm.quantization.recipes import RECIPES

ModelOrLlm = str | PathLike[str] | LLM


def with_cache(base: KvCacheConfig, name: str) -> KvCacheConfig:
    """`name` is DTYPE or DTYPE/RECIPE. The other settings stay."""
    dtype, _, recipe = name.strip().partition("/")
    chosen = KvCacheConfig(dtype=dtype, recipe=recipe or None)
    if chosen.dtype == "auto":
        return base
    resolved = resolve_format(chosen, torch.bfloat16)[1]
    unused = [] if resolved.calibrated else ["calibration_file"]
    unused += [] if resolved.has_ring else ["mixed_precision_first_n", "mixed_precision_last_n"]
    return base.model_copy(update={"dtype": chosen.dtype, "recipe": chosen.recipe, **dict.fromkeys(unused)})


def name_of(llm: LLM) -> str:
    config = llm.args.kv_cache_config
    default = FORMATS[config.dtype].default_recipe(llm.engine.model.relies_on_kv_scales)
    return config.dtype if config.recipe == default else f"{config.dtype}/{config.recipe}"


def every_recipe(dtype: str) -> list[str]:
    return [f"{dtype}/{recipe}" for recipe in RECIPES] if FORMATS[dtype].quant_algo else [dtype]


class Caches:
    def __init__(
        self, source: ModelOrLlm, names: Sequence[str] | None, options: dict[str, Any], *, precise: bool = False
    ) -> None:
        """With `precise`, a CPU computes in float32 unless told otherwise: 16 bits would hide a good cache's loss."""
        if isinstance(source, LLM) and options:
            raise ValueError(f"the LLM is already loaded, so {', '.join(options)} cannot apply; pass its model's name")
        if isinstance(names, str) or (names is not None and not names):
            raise ValueError(f"caches is {names!r} but must be a list of names, such as ['fp8', 'nvfp4/plain']")
        args = source.args if isinstance(source, LLM) else LlmArgs.model_validate(options | {"model": source})
        for name in names or ():
            with_cache(args.kv_cache_config, name)
        chosen = args.kv_cache_config.dtype != "auto" or args.kv_cache_config.recipe
        if names and chosen and "auto" not in names and not isinstance(source, LLM):
            raise ValueError("caches names the formats, so the cache's own dtype and recipe are unused; give only one")
        if precise and args.dtype == "auto" and choose_device(args.device).type == "cpu":
            args = args.model_copy(update={"dtype": "float32"})
        self.config = args.kv_cache_config
        if isinstance(source, LLM):
            self._model = source.engine.model
            # The weights keep their limit. Stated, it would demand room for that length beside the LLM's own pool.
            self._args = args.model_copy(update={"max_seq_len": None})
        else:
            first = with_cache(self.config, names[0]) if names else self.config
            self._model, self._args = load_model(args.model_copy(update={"kv_cache_config": first})), args
        self.tokenizer, self.max_seq_len = self._model.tokenizer, self._model.decoder.max_seq_len
        self.unquantized = dtype_name(self._model.decoder.dtype)
        self.sixteen_bit = "float16" if self.unquantized == "float32" else self.unquantized
        if self.tokenizer is None:
            raise ValueError("evaluating needs a tokenizer; leave out skip_tokenizer_init")

    def open(self, name: str, **options: Any) -> LLM:
        """`auto` is the cache that the model was given."""
        options["kv_cache_config"] = with_cache(self.config, name)
        return LLM.on_model(self._model, self._args.model_copy(update=options))

    def of_original(self, model: str | PathLike[str]) -> "Caches":
        """Of the model that this one was quantized from, loaded in the same way."""
        shared = {"dtype", "device", "tensor_parallel_size", "trust_remote_code", "max_num_tokens", "attn_backend"}
        options = self._args.model_dump(include=shared, exclude_unset=True) | {"tokenizer": self._args.tokenizer}
        original = Caches(model, None, options | {"dtype": self.unquantized, "max_seq_len": self._args.max_seq_len})
        if original.tokenizer.get_vocab() != self.tokenizer.get_vocab() or original._sizes() != self._sizes():
            raise ValueError(
                f"the reference {model} has another tokenizer or shape than {self._args.model}; "
                "give the model that this one was quantized from"
            )
        return original

    def _sizes(self) -> list[int]:
        decoder = self._model.decoder
        return [decoder.vocab_size, *(shape.heads * shape.value_dim for shape in decoder.shapes)]

    def report(self, task: str, settings: dict[str, Any], rows: dict[str, dict[str, Any]]) -> Report:
        plan = self._model.checkpoint.plan
        settings = settings | {"weights": str(algo) if plan and (algo := plan.quant_config.quant_algo) else None}
        return Report(task, self._args.model, str(self._model.decoder.device), self.unquantized, settings, rows)


def bytes_per_token(llm: LLM) -> int:
    return llm.engine.cache_bytes_per_token
