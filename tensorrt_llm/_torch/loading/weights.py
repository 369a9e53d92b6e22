"""Loads a checkpoint through transformers, and puts our modules in it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from tensorrt_llm._torch.distributed.ranks import Ranks
from tensorrt_llm._torch.loading.architectures import build_model, refusal
from tensorrt_llm._torch.loading.checkpoint import Checkpoint
from tensorrt_llm._torch.loading.gguf.checkpoint import GgufCheckpoint
from tensorrt_llm._torch.loading.install import Installer
from tensorrt_llm._torch.loading.install_share import ShareInstaller
from tensorrt_llm._torch.loading.probe import PROBE, probe
from tensorrt_llm._torch.loading.quantized import QuantizedSource
from tensorrt_llm._torch.loading.repository import open_repository, reading, source_of
from tensorrt_llm._torch.loading.sources import RoundedSource, Source
from tensorrt_llm._torch.loading.stored import StoredSource
from tensorrt_llm._torch.models.decoder import Decoder
from tensorrt_llm._torch.models.rope import resolve_max_seq_len
from tensorrt_llm._torch.models.text_model import text_config, text_model
from tensorrt_llm.config.llm_args import MODEL_DTYPES, LlmArgs
from tensorrt_llm.quantization.checkpoint.plan import QuantPlan

_TOKENIZER_FILES = (
    *("tokenizer_config.json", "tokenizer.json", "chat_template.jinja"),
    *("special_tokens_map.json", "added_tokens.json"),
)


def model_dtype(args: LlmArgs, config: Any, on_gpu: bool) -> torch.dtype:
    """As upstream does, `auto` runs a float32 checkpoint in float16 on a GPU."""
    stored = config.dtype or text_config(config).dtype
    own = stored if stored in (torch.bfloat16, torch.float16) else None
    return MODEL_DTYPES[args.dtype] or own or (torch.float16 if on_gpu else torch.float32)


def load_tokenizer(args: LlmArgs, checkpoint: Checkpoint) -> Any:
    if args.skip_tokenizer_init:
        return None
    if not isinstance(args.tokenizer, str | Path | None):
        return args.tokenizer
    source = source_of(args.tokenizer or checkpoint.source)
    with reading("tokenizer", source, "pass tokenizer=, or skip_tokenizer_init=True and prompts as token ids"):
        is_own = not args.tokenizer and not args.tokenizer_revision
        if is_own and isinstance(checkpoint, GgufCheckpoint):
            return checkpoint.tokenizer()
        files = checkpoint if is_own else open_repository(source, args.tokenizer_revision, _TOKENIZER_FILES[0])
        for name in _TOKENIZER_FILES:  # transformers takes one that it fails to fetch for one that does not exist.
            files.find(name)
        tokenizer = AutoTokenizer.from_pretrained(
            source, revision=files.revision, trust_remote_code=args.trust_remote_code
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
    text_model(model).warn_if_padding_and_no_attention_mask = lambda *_: None
    return source


def build_decoder(args: LlmArgs, source: Source, device: torch.device, fuses: bool = True) -> Decoder:
    max_seq_len, facts = resolve_max_seq_len(source.model.config, args.max_seq_len), _facts_of(source)
    Installer(source, device, args.quant_config.kv_cache_quant_algo, fuses).install(max_seq_len)
    return replace(probe(source.model, max_seq_len), **facts)


def build_share(args: LlmArgs, source: Source, device: torch.device, plan: QuantPlan | None, ranks: Ranks) -> Decoder:
    """`build_decoder`, for one of several ranks."""
    max_seq_len, facts = resolve_max_seq_len(source.model.config, args.max_seq_len), _facts_of(source)
    installer = ShareInstaller(source, device, args.quant_config.kv_cache_quant_algo, plan, ranks)
    installer.install(max_seq_len)
    ranks.meet()
    fingerprints = ranks.gather(torch.tensor(list(bytes.fromhex(facts["fingerprint"]))))
    if (fingerprints != fingerprints[0]).any():
        raise ValueError(f"the ranks have loaded different weights as {args.model!r}; give every host the same files")
    return replace(installer.complete(probe(source.model, max_seq_len)), **facts)


def _facts_of(source: Source) -> dict[str, Any]:
    """The fields of a `Decoder` that must be taken before the model's modules are replaced."""
    return {
        "fingerprint": source.fingerprint(),
        "sampled_fingerprint": source.sampled_fingerprint(),
        "kv_scales": source.kv_scales,
    }


def _load_weights(args: LlmArgs, checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device) -> Source:
    options: dict[str, Any] = {
        "dtype": dtype,
        "attn_implementation": PROBE,
        "trust_remote_code": args.trust_remote_code,
    }
    config, plan = checkpoint.config, checkpoint.plan
    if args.load_format == "dummy":
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []), device:
            torch.manual_seed(0)
            model = build_model(config, **options)
        return RoundedSource(model, plan) if plan else Source(model)
    with reading("weights", args.model, "check that the checkpoint is whole"):
        if plan and checkpoint.is_packed:
            return QuantizedSource(checkpoint, plan, options)
        return StoredSource(checkpoint, options)
