"""Loads the model to be quantized with vLLM, and measures its activations while vLLM generates."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from vllm import LLM, EngineArgs, SamplingParams
from vllm.config.model import str_dtype_to_torch_dtype
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.model_executor.layers.attention import Attention

from tensorrt_llm._torch.calibration.samples import Samples, first_tokens
from tensorrt_llm._torch.loading.checkpoint import Checkpoint
from tensorrt_llm._torch.models.matrices import are_experts
from tensorrt_llm._torch.models.rope import resolve_max_seq_len
from tensorrt_llm.errors import UnsupportedError, unknown_name
from tensorrt_llm.exporter.options import QuantizeOptions
from tensorrt_llm.exporter.statistics import Statistics
from tensorrt_llm.exporter.vllm_weights import Twin, mismatch
from tensorrt_llm.integrations.vllm.plain_layers import METHOD

_CACHED_TOKENS = 16384
_TOLERANCE = 0.25  # Relative, of the logits. Rounding gives a tenth of it, and one misplaced matrix four times as much.
_CHECKPOINT_READERS = ("auto", "hf", "safetensors", "pt", "fastsafetensors", "instanttensor", "runai_streamer")
# With one of these, vLLM's weights or activations would not be those of the checkpoint that the export is made from.
_CHANGE_THE_MODEL = (
    "model_weights",
    "ignore_patterns",
    "hf_config_path",
    "hf_overrides",
    "quantization_config",
    "speculative_config",
    "spec_method",
    "spec_model",
)


class VllmModel:
    def __init__(self, llm: Any, checkpoint: Checkpoint, dtype: torch.dtype, trust_remote_code: bool) -> None:
        self._llm, (self._theirs,) = llm, llm.apply_model(lambda model: model)
        self._twin = Twin(self._theirs, checkpoint.config, dtype, trust_remote_code)
        self.model = self._twin.model
        self._check_twin()

    def _generate(self, prompts: list[list[int]], tokens: int, show: bool = True) -> None:
        # The engine's seed makes this repeatable. A request's own would crash vLLM on a CPU, if prefilled in chunks.
        params = SamplingParams(max_tokens=tokens, ignore_eos=True, detokenize=False)
        self._llm.generate([{"prompt_token_ids": each} for each in prompts], params, use_tqdm=show)

    @torch.no_grad()
    def _check_twin(self) -> None:
        """vLLM rearranges some families' weights as it loads them, and their export would be garbage."""
        errors, seen = [], list[Tensor]()
        with self._theirs.logits_processor.register_forward_hook(lambda _, __, logits: seen.append(logits.clone())):
            for prompt in first_tokens(Samples(5 * 8, 1), self.model.config.vocab_size)[0].view(5, -1):
                self._generate([prompt.tolist()], 1, show=False)
                ours = self.model(prompt[None].to(self.model.device)).logits[0, -1]
                ours, theirs = (x.float() - x.float().mean() for x in (ours, seen[-1][0]))
                errors.append((ours - theirs).norm() / theirs.norm())
        if not torch.stack(errors).median() < _TOLERANCE:
            raise mismatch(self.model.config, "its weights give other logits in transformers")

    def measure(self, samples: Samples) -> Statistics:
        statistics = Statistics()
        with ExitStack() as hooks:
            for name, module in self._twin.modules.items():
                taps = {"input_quantizer": name}
                if are_experts(self.model.get_submodule(name)):
                    taps = {"w13_input_quantizer": f"{name}.gate_up_proj", "w2_input_quantizer": f"{name}.down_proj"}
                for tap in filter(partial(hasattr, module), taps):
                    hooks.enter_context(statistics.watch(getattr(module, tap), taps[tap]))
            for name, attention in self._attention_layers():
                # Not a hook: where vLLM wraps transformers' class, it calls `forward` itself.
                watched = partial(_attend, partial(statistics.add_kv, name), attention.forward)
                hooks.enter_context(patch.object(attention, "forward", watched))
            length = min(samples.length, self._llm.model_config.max_model_len - 1)
            if samples.text is None:
                self._generate(first_tokens(samples, self.model.config.vocab_size)[0].tolist(), length)
            else:
                self._generate([list(each[:length]) for each in samples.text], 1)
        return statistics

    def _attention_layers(self) -> Iterator[tuple[str, Any]]:
        """By the name of transformers' attention module, which holds the same projections."""
        owners = {module: name.rpartition(".")[0] for name, module in self._twin.modules.items()}
        for parent in self._theirs.modules():
            for child in parent.children():
                if isinstance(child, Attention):
                    yield next(owners[each] for each in parent.children() if each in owners), child


def _attend(
    watch: Callable[[Tensor, Tensor], None], forward: Callable[..., Tensor], *qkv: Tensor, **rest: Any
) -> Tensor:
    watch(*qkv[1:3])
    return forward(*qkv, **rest)


def _check_keywords(keywords: dict[str, Any], fixed: dict[str, Any]) -> None:
    for name, value in keywords.items():
        if name not in EngineArgs.__dataclass_fields__:
            raise ValueError(unknown_name("vLLM's option", name, EngineArgs.__dataclass_fields__))
        if name == "dtype" and isinstance(value, str):
            value = fixed[name] if value.lower() == "auto" else str_dtype_to_torch_dtype(value.lower())
        if fixed.get(name, value) != value:
            raise ValueError(
                f"vllm_model_kwargs sets {name}, but quantizing needs it to be {fixed[name]!r}; leave it out"
            )
        if name in _CHANGE_THE_MODEL and value:
            raise ValueError(f"vllm_model_kwargs sets {name}, but the export must be the model as stored; leave it out")
        if name == "load_format" and str(value).lower() not in _CHECKPOINT_READERS:
            raise ValueError(
                f"vllm_model_kwargs sets load_format to {value!r}, which does not read the model's own weights; "
                f"it must be one of: {', '.join(_CHECKPOINT_READERS)}"
            )


def _keywords(checkpoint: Checkpoint, options: QuantizeOptions, dtype: torch.dtype) -> dict[str, Any]:
    """For vLLM's `LLM`."""
    config = checkpoint.config
    length = min(options.seqlen + 1, resolve_max_seq_len(config, None))
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    token_bytes = 2 * config.num_hidden_layers * heads * head_dim * dtype.itemsize
    defaults = {"max_model_len": length, "kv_cache_memory_bytes": token_bytes * max(_CACHED_TOKENS, 2 * length)}
    if "gpu_memory_utilization" in options.vllm_model_kwargs:
        del defaults["kv_cache_memory_bytes"]
    fixed = {
        "model": checkpoint.source,
        "revision": checkpoint.revision,
        "trust_remote_code": options.trust_remote_code,
        "dtype": dtype,
        "quantization": METHOD,
        "enforce_eager": True,
        "enable_prefix_caching": False,
        "skip_tokenizer_init": True,
        "distributed_executor_backend": "uni",
    }
    _check_keywords(options.vllm_model_kwargs, fixed)
    return defaults | options.vllm_model_kwargs | fixed


@contextmanager
def loaded_by_vllm(checkpoint: Checkpoint, options: QuantizeOptions, dtype: torch.dtype) -> Iterator[VllmModel]:
    keywords = _keywords(checkpoint, options, dtype)
    if EngineArgs(**keywords).create_model_config().is_diffusion:
        raise UnsupportedError(f"{checkpoint.source} is a diffusion model; only causal language models are quantized")
    with (
        patch.dict(os.environ, VLLM_ENABLE_V1_MULTIPROCESSING="0"),
        # Where vLLM wraps transformers' class, this would change that class for good, so that only vLLM can make one.
        patch("vllm.model_executor.models.transformers.base.Base._decorate_for_torch_compile"),
        # It renders a chat, which fails with a traceback where there is no tokenizer.
        patch("vllm.renderers.base.BaseRenderer.warmup"),
    ):
        llm = LLM(**keywords)
        try:
            yield VllmModel(llm, checkpoint, dtype, options.trust_remote_code)
        finally:
            llm.llm_engine.engine_core.shutdown()
            cleanup_dist_env_and_memory()
