"""Loads a checkpoint through transformers, and puts our modules in it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tensorrt_llm._torch.distributed.ranks import Ranks
from tensorrt_llm._torch.models.architectures import refusal
from tensorrt_llm._torch.models.checkpoint import Checkpoint, reading, source_of
from tensorrt_llm._torch.models.decoder import Decoder
from tensorrt_llm._torch.models.install import Installer
from tensorrt_llm._torch.models.install_share import ShareInstaller
from tensorrt_llm._torch.models.probe import PROBE, probe
from tensorrt_llm._torch.models.quantized import QuantizedSource
from tensorrt_llm._torch.models.rope import resolve_max_seq_len
from tensorrt_llm._torch.models.sources import RoundedSource, Source
from tensorrt_llm.config.llm_args import MODEL_DTYPES, LlmArgs
from tensorrt_llm.quantization.checkpoint.kv_scales import is_kv_scale, take_kv_scales
from tensorrt_llm.quantization.checkpoint.plan import QuantPlan


def model_dtype(args: LlmArgs, config: Any, on_gpu: bool) -> torch.dtype:
    """As upstream does, `auto` runs a float32 checkpoint in float16 on a GPU."""
    own = config.dtype if config.dtype in (torch.bfloat16, torch.float16) else None
    return MODEL_DTYPES[args.dtype] or own or (torch.float16 if on_gpu else torch.float32)


def load_tokenizer(args: LlmArgs) -> Any:
    if args.skip_tokenizer_init:
        return None
    if not isinstance(args.tokenizer, str | Path | None):
        return args.tokenizer
    source = source_of(args.tokenizer or args.model)
    with reading("tokenizer", source, "pass tokenizer=, or skip_tokenizer_init=True and prompts as token ids"):
        tokenizer = AutoTokenizer.from_pretrained(
            source,
            revision=args.tokenizer_revision or (None if args.tokenizer else args.revision),
            trust_remote_code=args.trust_remote_code,
        )
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # What transformers makes of missing files.
            raise ValueError("it has no vocabulary")
    return tokenizer


def load_source(args: LlmArgs, checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device) -> Source:
    """The model as transformers builds it, and where its weights are."""
    resolve_max_seq_len(checkpoint.config, args.max_seq_len)  # So that a bad one shows before weights are fetched.
    try:
        source = _load_weights(args, checkpoint, dtype, device)
    except KeyError as error:  # Some families look their attention class up in a table of their own.
        if error.args != (PROBE,):
            raise
        raise refusal(checkpoint.config, "it does not run through transformers' attention interface") from error
    model = source.model.eval().requires_grad_(False)
    # Packed tokens hold no padding, and looking for some makes the host wait for a GPU.
    model.base_model.warn_if_padding_and_no_attention_mask = lambda *_: None
    return source


def build_decoder(args: LlmArgs, source: Source, device: torch.device, fuses: bool = True) -> Decoder:
    max_seq_len, fingerprint = resolve_max_seq_len(source.model.config, args.max_seq_len), source.fingerprint()
    Installer(source, device, args.quant_config.kv_cache_quant_algo, fuses).install(max_seq_len)
    return replace(probe(source.model, max_seq_len), fingerprint=fingerprint, kv_scales=source.kv_scales)


def build_share(args: LlmArgs, source: Source, device: torch.device, plan: QuantPlan | None, ranks: Ranks) -> Decoder:
    """`build_decoder`, for one of several ranks."""
    max_seq_len, fingerprint = resolve_max_seq_len(source.model.config, args.max_seq_len), source.fingerprint()
    installer = ShareInstaller(source, device, args.quant_config.kv_cache_quant_algo, plan, ranks)
    installer.install(max_seq_len)
    ranks.meet()
    fingerprints = ranks.gather(torch.tensor(list(bytes.fromhex(fingerprint))))
    if (fingerprints != fingerprints[0]).any():
        raise ValueError(f"the ranks have loaded different weights as {args.model!r}; give every host the same files")
    decoder = installer.complete(probe(source.model, max_seq_len))
    return replace(decoder, fingerprint=fingerprint, kv_scales=source.kv_scales)


def _load_weights(args: LlmArgs, checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device) -> Source:
    options = {"dtype": dtype, "attn_implementation": PROBE, "trust_remote_code": args.trust_remote_code}
    config, plan = checkpoint.config, checkpoint.plan
    if args.load_format == "dummy":
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []), device:
            torch.manual_seed(0)
            model = AutoModelForCausalLM.from_config(config, **options)
        return RoundedSource(model, plan) if plan else Source(model)
    with reading("weights", args.model, "check that the checkpoint is whole"):
        if plan:
            quantized = QuantizedSource(checkpoint, plan, options)
            source: Source = quantized
            report = quantized.report
        else:
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                checkpoint.source, config=config, revision=args.revision, output_loading_info=True, **options
            )
            source, report = Source(loaded[0]), loaded[1]
            if any(map(is_kv_scale, report["unexpected_keys"])):
                source.kv_scales = take_kv_scales(checkpoint.open_shards(), config.num_hidden_layers)
        if missing := sorted(report["missing_keys"]):  # transformers would run with random values there.
            raise ValueError(f"it lacks {len(missing)} tensors, such as {missing[0]}")
    return source
