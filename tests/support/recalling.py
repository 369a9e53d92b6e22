"""Trains a tiny model until it recalls codes from far back.

A text lists facts, each a key and a code of two tokens. Filler follows, and then the facts in another order.
"""

import sys
from functools import partial
from typing import NamedTuple

import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy

from tests.support.current_models import CURRENT
from tests.support.models import VOCAB, tiny_config

FACTS, DISTANCE = 16, 1024
_FILLER, _KEYS, _CODES = range(3, 35), range(35, 99), range(99, VOCAB)
_LONG = {"max_position_embeddings": 1280, "tie_word_embeddings": True, "initializer_range": 0.06}
_ROPE = {"rope_type": "default", "rope_theta": 1e6}
_DENSE = {"num_local_experts": 0, "shared_intermediate_size": 96}
_TWO = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
_QWEN = {**_TWO, "head_dim": 64, "rope_parameters": _ROPE | {"partial_rotary_factor": 0.25, "mrope_section": [4, 2, 2]}}
# One of each kind, with heads of a real size and without experts, which train slowly.
RECALLING = {
    "lfm2": {"num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 128, "rope_parameters": _ROPE},
    "qwen3_5": _QWEN,
    "granitemoehybrid": {**_DENSE, "num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 128}
    | {
        "mamba_expand": 1,
        "mamba_chunk_size": 8,
        "mamba_n_heads": 4,
        "mamba_d_head": 32,
        "residual_multiplier": 1.0,
        "attention_multiplier": 0.125,
        "embedding_multiplier": 12.0,
    },
    "kimi_linear": {"kv_lora_rank": 128, "mlp_layer_types": ["dense"] * 2, "linear_num_heads": 2},
    "deepseek_v3": {"kv_lora_rank": 128, "qk_rope_head_dim": 32, "first_k_dense_replace": 2, "q_lora_rank": None}
    | {"rope_parameters": _ROPE},
    "gemma4": {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 2}
    | {"num_kv_shared_layers": 2, "global_head_dim": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    | {"final_logit_softcapping": 30.0},
    "qwen4": _QWEN | {"layer_types": ["linear_attention", "indexed_attention"], "indexer_budget": 256},
}


# Texts in a batch, facts in a text, tokens of filler, the largest gap, the learning rate, and the recall to reach.
_LESSONS = (
    (32, 2, 0, 0, 4e-3, 0.6),
    (16, 6, 0, 0, 4e-3, 0.7),
    (8, FACTS, 16, DISTANCE, 2e-3, 0.9),
    (1, FACTS, DISTANCE, 0, 5e-4, 0.9),
)


class Texts(NamedTuple):
    token_ids: torch.Tensor  # [texts, tokens]
    asking: torch.Tensor  # [2 * FACTS]: the positions after which a code's token is due.
    answers: torch.Tensor  # [texts, 2 * FACTS]: where each of those tokens stood at first.


def texts(count, filler, size=FACTS):
    def distinct(choices, number):
        return torch.rand(count, len(choices)).argsort(1)[:, :number] + choices.start

    facts = torch.cat([distinct(_KEYS, size)[..., None], distinct(_CODES, 2 * size).view(count, size, 2)], 2)
    order, between = distinct(range(size), size), torch.randint(_FILLER.start, _FILLER.stop, (count, filler))
    again = facts.gather(1, order[..., None].expand_as(facts))
    token_ids = torch.cat([torch.ones(count, 1).long(), facts.flatten(1), between, again.flatten(1)], 1)
    asking = 1 + 3 * size + filler + (3 * torch.arange(size)[:, None] + torch.arange(2)).flatten()
    return Texts(token_ids, asking, (2 + 3 * order[..., None] + torch.arange(2)).flatten(1))


def recall(logits, batch):
    """logits: [texts, 2 * FACTS, vocab] -> the share of codes whose two tokens are both right."""
    return float((logits.argmax(-1) == batch.token_ids[:, batch.asking + 1]).view(-1, 2).all(1).float().mean())


def _step(model, optimizer, batch, gap, index_scores):
    """A `gap` in the positions stands in for filler. An indexer has no gradient from the text, so it is told."""
    positions = torch.arange(batch.token_ids.shape[1])
    positions = positions + gap * (positions >= batch.asking[0] - 4)
    inputs = {"attention_mask": torch.ones_like(batch.token_ids), "position_ids": positions.expand_as(batch.token_ids)}
    logits = model(batch.token_ids, **inputs, use_cache=False).logits
    losses = cross_entropy(logits[:, :-1].mT, batch.token_ids[:, 1:], reduction="none")
    loss = losses[:, batch.asking].mean() + losses.mean() / 10
    while index_scores:
        entries = batch.answers // model.config.indexer_compress_ratio
        loss = loss + cross_entropy(index_scores.pop()[:, batch.asking].mT, entries) / 4
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()
    optimizer.zero_grad()
    return recall(logits[:, batch.asking], batch)


@torch.no_grad()
def _prepare(model):
    """Convolutions start out passing on earlier tokens, and attention without a scale starts out even."""
    for name, x in model.named_parameters():
        if name.endswith("mamba.conv1d.weight"):  # Mamba-2 learns only from a plain shift, and a quiet state.
            x.zero_()[:, 0, -2] = 2
        elif name.endswith(("mamba.dt_bias", "mamba.norm.weight")):
            x.fill_(-6 if name.endswith("dt_bias") else 0.5)
        elif "conv" in name and x.ndim == 3:
            x.normal_(0, 0.5)
        elif name.endswith("q_norm.weight") and model.config.model_type == "gemma4_text":
            x.fill_(2 * len(x) ** -0.5)


def save_recalling(folder, name):
    model_type, settings, _ = CURRENT[name]
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(tiny_config(model_type, **settings | _LONG | RECALLING[name]))
    _prepare(model)
    optimizer, index_scores, source = (
        torch.optim.AdamW(model.parameters(), 3e-3),
        [],
        sys.modules[type(model).__module__],
    )
    with pytest.MonkeyPatch.context() as patch:
        if select := getattr(source, "select_compression_indices", None):
            patch.setattr(
                source, "select_compression_indices", lambda x, *a, **k: index_scores.append(x) or select(x, *a, **k)
            )
        if chunked := getattr(source, "chunk_kimi_delta_attention", None):  # Its default pads each text to 64 tokens.
            patch.setattr(source, "chunk_kimi_delta_attention", partial(chunked, chunk_size=8))
        for count, facts, filler, gap, rate, goal in _LESSONS:
            optimizer.param_groups[0]["lr"], shares = rate, []
            while len(shares) < 8 or sum(shares[-8:]) < 8 * goal:
                assert len(shares) < 3000, "the model does not learn to recall"
                batch = texts(count, filler + int(torch.randint(8, ())), facts)
                shares.append(_step(model, optimizer, batch, int(torch.randint(gap + 1, ())), index_scores))
            print(
                f"{name}: {len(shares)} steps with {facts} facts, {filler} tokens of filler, gaps up to {gap}",
                flush=True,
            )
    model.save_pretrained(folder)
    return folder
