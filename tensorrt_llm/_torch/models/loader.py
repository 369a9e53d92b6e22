"""Loads a checkpoint through transformers, and puts our modules in it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.moe import ExpertsInterface
from transformers.pytorch_utils import Conv1D
from transformers.utils.hub import cached_file

from tensorrt_llm._torch.models.architectures import check_architecture, refusal
from tensorrt_llm._torch.models.decoder import Decoder
from tensorrt_llm._torch.models.probe import PROBE, probe
from tensorrt_llm._torch.models.rope import FixedRope, depends_on_length, resolve_max_seq_len
from tensorrt_llm._torch.modules.experts import are_experts, experts_forward, prepare_experts
from tensorrt_llm._torch.modules.linear import Linear
from tensorrt_llm.config.llm_args import MODEL_DTYPES, LlmArgs
from tensorrt_llm.errors import UnsupportedError

_EXPERTS = "trtllm"
ExpertsInterface.register(_EXPERTS, experts_forward)


@contextmanager
def _reading(what: str, source: object, remedy: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        raise ValueError(f"cannot load the {what} of {source!r}; {remedy}. The cause: {error}") from error


def _source(name: str | Path) -> str:
    return str(Path(name).expanduser()) if str(name).startswith("~") else str(name)


def load_config(args: LlmArgs) -> Any:
    """The config of a model that we can serve, as far as a config tells. It fetches no weights."""
    source = _source(args.model)
    remedy = "give a Hugging Face model id, or a folder with config.json and the weights"
    if not Path(source).is_dir() and (Path(source).is_absolute() or source.startswith(".") or Path(source).exists()):
        raise ValueError(f"the model {args.model!r} is not a folder; {remedy}")
    with _reading("config", args.model, remedy):
        config = AutoConfig.from_pretrained(source, revision=args.revision, trust_remote_code=args.trust_remote_code)
        modelopt = cached_file(
            source,
            "hf_quant_config.json",
            revision=args.revision,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )
    check_architecture(config, args.trust_remote_code)
    if modelopt or getattr(config, "quantization_config", None):
        raise UnsupportedError(
            f"{args.model} is a quantized checkpoint, which is not supported; use the unquantized one"
        )
    return config


def model_dtype(args: LlmArgs, config: Any, on_gpu: bool) -> torch.dtype:
    """As upstream does, `auto` runs a float32 checkpoint in float16 on a GPU."""
    own = config.dtype if config.dtype in (torch.bfloat16, torch.float16) else None
    return MODEL_DTYPES[args.dtype] or own or (torch.float16 if on_gpu else torch.float32)


def load_tokenizer(args: LlmArgs) -> Any:
    if args.skip_tokenizer_init:
        return None
    if not isinstance(args.tokenizer, str | Path | None):
        return args.tokenizer
    source = _source(args.tokenizer or args.model)
    with _reading("tokenizer", source, "pass tokenizer=, or skip_tokenizer_init=True and prompts as token ids"):
        tokenizer = AutoTokenizer.from_pretrained(
            source,
            revision=args.tokenizer_revision or (None if args.tokenizer else args.revision),
            trust_remote_code=args.trust_remote_code,
        )
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # What transformers makes of missing files.
            raise ValueError("it has no vocabulary")
    return tokenizer


def load_decoder(args: LlmArgs, config: Any, dtype: torch.dtype, device: torch.device) -> Decoder:
    max_seq_len = resolve_max_seq_len(config, args.max_seq_len)
    try:
        model = _load_weights(args, config, dtype, device)
    except KeyError as error:  # Some families look their attention class up in a table of their own.
        if error.args != (PROBE,):
            raise
        raise refusal(config, "it does not run through transformers' attention interface") from error
    model = model.to(device).eval().requires_grad_(False)
    # Packed tokens hold no padding, and looking for some makes the host wait for a GPU.
    model.base_model.warn_if_padding_and_no_attention_mask = lambda *_: None
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            setattr(parent, name, _replacement(child, max_seq_len))
    model.config._experts_implementation = _EXPERTS
    return probe(model, max_seq_len)


def _load_weights(args: LlmArgs, config: Any, dtype: torch.dtype, device: torch.device) -> Any:
    options = {"dtype": dtype, "attn_implementation": PROBE, "trust_remote_code": args.trust_remote_code}
    if args.load_format == "dummy":
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []), device:
            torch.manual_seed(0)
            return AutoModelForCausalLM.from_config(config, **options)
    with _reading("weights", args.model, "check that the checkpoint is whole"):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            _source(args.model), config=config, revision=args.revision, output_loading_info=True, **options
        )
        model, report = loaded
        if missing := sorted(report["missing_keys"]):  # transformers would run with random values there.
            raise ValueError(f"it lacks {len(missing)} tensors, such as {missing[0]}")
    return model


def _replacement(module: nn.Module, max_seq_len: int) -> nn.Module:
    if type(module) is nn.Linear:
        return Linear(module.weight, module.bias)
    if type(module) is Conv1D:
        return Linear(nn.Parameter(module.weight.T.contiguous(), requires_grad=False), module.bias)
    if depends_on_length(module):
        return FixedRope(module, max_seq_len)
    if are_experts(module):
        prepare_experts(module)
    return module
