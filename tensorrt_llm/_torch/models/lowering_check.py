"""Compares a lowered model with transformers on a few tokens, at load.

Each block gets transformers' own input, and each token mixes only with itself. So rounding does not add up over the
layers, and a token whose experts are nearly tied does not disturb the others.
"""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tensorrt_llm._torch.kernels.cpu.packed_linear import ROUNDS_INPUTS
from tensorrt_llm._torch.kernels.cuda.linear import ScaledGemm
from tensorrt_llm._torch.models.blocks import LoweredModel
from tensorrt_llm._torch.models.decoder import Decoder
from tensorrt_llm._torch.models.text_model import text_model
from tensorrt_llm._torch.modules.fused_moe import ExpertLinear
from tensorrt_llm._torch.modules.linear import Linear
from tensorrt_llm._torch.modules.mixers.interface import Mixers, running_with

_TOKENS = 7
# Relative errors. Where activations are quantized, the smallest difference in an input tips codes.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_QUANTIZED_TOLERANCE = 0.3


@torch.no_grad()
def first_mismatch(lowered: LoweredModel, decoder: Decoder) -> str | None:
    """All ranks run all of it, since it contains collectives."""
    numbers = torch.arange(_TOKENS, device=decoder.device)
    token_ids = (2 * numbers + 1) * decoder.vocab_size // (2 * _TOKENS)
    positions = (numbers + 1) ** 2 * (decoder.max_seq_len - 2) // _TOKENS**2
    our_qkv: list[Tensor] = []
    their_qkv: list[Tensor] = []
    streams, logits = _run_transformers(decoder, token_ids, positions, _isolating(decoder, their_qkv))
    tolerance, rounding = _tolerance(decoder), 2 * torch.finfo(decoder.dtype).eps

    def differs(ours: Tensor, theirs: Tensor, before: Tensor | float = 0) -> bool:
        """For most tokens. A block's error counts against what it adds to the stream."""
        limit = tolerance * (theirs - before).norm(dim=1) + rounding * theirs.norm(dim=1)
        return int(((ours - theirs).norm(dim=1) > limit).sum()) > _TOKENS // 2

    embeddings, step = lowered.begin(token_ids, positions)
    wrong = {"the embedding": differs(embeddings, streams[0])}
    with running_with(_isolating(decoder, our_qkv)):
        for index, block in enumerate(lowered.blocks):
            after, _ = lowered.run([block], streams[index], step)
            wrong[f"layer {index}"] = differs(after, streams[index + 1], streams[index])
    for index, pair in enumerate(zip(our_qkv, their_qkv, strict=True)):
        wrong[f"{'qkv'[index % 3]} of attention layer {index // 3}"] = differs(*pair)
    wrong["the head"] = differs(lowered.logits(lowered.run([], streams[-1], step)[1], numbers), logits)
    return next((f"{part} differs from transformers'" for part, is_wrong in wrong.items() if is_wrong), None)


def _isolating(decoder: Decoder, seen: list[Tensor]) -> Mixers:
    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, index: Tensor | None) -> Tensor:
        seen.extend(x.float() for x in (q, k, v))
        return decoder.shapes[layer].attend_to_self(v)

    return Mixers(attend, lambda layer, *inputs: decoder.recurrent_layers[layer].mix_each_token_alone(*inputs))


def _run_transformers(
    decoder: Decoder, token_ids: Tensor, positions: Tensor, mixers: Mixers
) -> tuple[list[Tensor], Tensor]:
    """The residual stream before the first layer and after each, and the logits."""
    streams: list[Tensor] = []

    def note(index: int, _: object, args: Any, kwargs: Any, out: Any) -> None:
        if index == 0:
            streams.append((args[0] if args else kwargs["hidden_states"])[0].float())
        streams.append((out[0] if isinstance(out, tuple) else out)[0].float())

    with ExitStack() as hooks:
        for index, layer in enumerate(text_model(decoder.model).layers):
            hooks.enter_context(layer.register_forward_hook(partial(note, index), with_kwargs=True))
        return streams, decoder.logits(token_ids, positions, torch.arange(_TOKENS, device=decoder.device), mixers)


def _tolerance(decoder: Decoder) -> float:
    layers = (each for each in decoder.model.modules() if isinstance(each, Linear | ExpertLinear))
    ways = {each.quant_method.description for each in layers}
    if ScaledGemm.description in ways:
        return _QUANTIZED_TOLERANCE
    is_rounded = ROUNDS_INPUTS in ways and decoder.dtype != torch.float32  # int8 is about as fine as bfloat16.
    return _TOLERANCES[torch.bfloat16 if is_rounded else decoder.dtype]
