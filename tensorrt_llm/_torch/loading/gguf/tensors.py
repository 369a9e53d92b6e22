"""Gives a GGUF file's tensors the model's names, and undoes the changes of llama.cpp's converter.

A quantized tensor is its rows' bytes, so rows can be reordered without touching a value.
"""

import re
from collections.abc import Iterator, Mapping
from itertools import accumulate, pairwise, starmap
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tensorrt_llm._torch.loading.gguf.config import ROPE_TENSORS
from tensorrt_llm._torch.loading.gguf.files import Entry, mapped
from tensorrt_llm._torch.models.matrices import are_experts
from tensorrt_llm.quantization.checkpoint.shards import Shards

# What the gguf package's own table lacks or has otherwise, by how the model's names end.
_NAMES = {
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "self_attn.sinks": "attn_sinks.weight",
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "mlp.gate_up_proj.weight": "ffn_up.weight",
}
_JOINED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
_EXPERTS = re.compile(r"ffn_(gate|up|gate_up|down)_exps\.(weight|bias)")
_NORMS_PLUS_ONE = ("gemma2", "gemma3_text", "qwen3_5_text", "qwen3_5_moe_text")
_LAYER = re.compile(r"\.layers\.(\d+)\.")


class Target(NamedTuple):
    """Where a tensor of the file belongs. An expert's name has {} for its number."""

    name: str
    shape: torch.Size | None = None


def targets_in(
    model: Any, architecture: str, entries: Mapping[str, Entry]
) -> tuple[dict[str, Entry], dict[str, Target]]:
    """Also returns the entries, with those split that the file has joined and the model has not.

    A tensor that the model has no place for keeps its name, by which loading then refuses it.
    """
    import gguf

    layers = model.config.num_hidden_layers
    table = gguf.get_tensor_name_map(
        next(x for x, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture), layers
    )
    experts = {x[1]: name for name, each in model.named_modules() if are_experts(each) and (x := _LAYER.search(name))}
    known = {}
    for name, x in model.state_dict().items():
        own, layer = next((each for ending, each in _NAMES.items() if name.endswith(ending)), None), _LAYER.search(name)
        theirs = f"blk.{layer[1]}.{own}" if own and layer else table.get_name(name, (".weight", ".bias"))
        known[theirs or name] = Target(name, x.shape)
    entries = dict(part for name, entry in entries.items() for part in _parts(name, entry, known))
    targets = {}
    for name in entries:
        number, _, rest = name.removeprefix("blk.").partition(".")
        if (part := _EXPERTS.fullmatch(rest)) and number in experts:
            targets[name] = Target(f"{experts[number]}.{{}}.{part[1]}_proj.{part[2]}")
        elif name in known or not (name in ROPE_TENSORS or _is_unused(number, rest, model.config)):
            targets[name] = known.get(name, Target(name))
    return entries, targets


def _parts(name: str, entry: Entry, known: Mapping[str, Target]) -> Iterator[tuple[str, Entry]]:
    stem = name.rpartition(".")[0].rpartition(".")[2]
    names = [name.replace(stem, part) for part in _JOINED.get(stem, ())]
    rows = [shape[0] for each in names if each in known and (shape := known[each].shape)]
    if name in known or not rows or (len(rows), sum(rows)) != (len(names), entry.shape[0]):
        return iter([(name, entry)])
    return zip(names, starmap(entry.some_rows, pairwise(accumulate(rows, initial=0))), strict=True)


def _is_unused(layer: str, part: str, config: Any) -> bool:
    """Qwen3.5's draft layer, and the keys and values of Gemma 4's layers that read another's."""
    if not layer.isdigit():
        return False
    layers = config.num_hidden_layers
    shares = layers - getattr(config, "num_kv_shared_layers", 0) <= int(layer) < layers
    is_draft = int(layer) >= layers and config.model_type.startswith("qwen3_5")
    return is_draft or (shares and part.startswith(("attn_k", "attn_v")))


def names_of(target: Target, entry: Entry) -> list[str]:
    """Experts get a tensor for each projection of each of them."""
    if "{}" not in target.name:
        return [target.name]
    names = (
        [target.name.replace("gate_up", each) for each in ("gate", "up")] if "gate_up" in target.name else [target.name]
    )
    return [name.format(expert) for expert in range(entry.shape[0]) for name in names]


def open_tensors(entries: Mapping[str, Entry], targets: Mapping[str, Target], config: Any) -> Shards:
    files = {path: mapped(path) for path in {each.path for each in entries.values()}}
    tensors, paths = {}, {}
    for theirs, target in targets.items():
        entry = entries[theirs]
        x, names = entry.read(files[entry.path]), names_of(target, entry)
        parts = (
            zip(names, x.flatten(0, 1).chunk(len(names)), strict=True)
            if "{}" in target.name
            else _undo(target, x, config)
        )
        for name, part in parts:
            tensors[name], paths[name] = part, entry.path
    return Shards.holding(tensors, paths)


def _undo(target: Target, x: Tensor, config: Any) -> Iterator[tuple[str, Tensor]]:
    name, family = target.name, config.model_type
    module, part = name.split(".")[-2:] if "." in name else ("", name)
    if family in ("llama", "mixtral") and module in ("q_proj", "k_proj"):  # RoPE's pairs are neighbours there.
        x = x.unflatten(0, (-1, config.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
    elif family in _NORMS_PLUS_ONE and module.endswith("norm") and ".linear_attn." not in name:
        x = x.float() - 1
    elif ".linear_attn." in name and module != "norm":
        is_narrow = module in ("in_proj_a", "in_proj_b", "linear_attn")
        order = _tiled_heads(config, 1 if is_narrow else config.linear_value_head_dim)
        if module != "out_proj":  # The values are the last rows.
            x = torch.cat([x[: -len(order)], x[-len(order) :][order.argsort()]])
        elif x.is_floating_point():
            x = x[:, order.argsort()]
        elif config.linear_num_value_heads > config.linear_num_key_heads:
            yield name.replace(".weight", ".input_order"), order
        x = (-x.float()).log() if part == "A_log" else x
    if target.shape and x.is_floating_point() and x.squeeze().shape == tuple(n for n in target.shape if n != 1):
        x = x.reshape(target.shape)
    yield name, x


def _tiled_heads(config: Any, size: int) -> Tensor:
    """The model's place for each of the file's channels. The file lists each key head's first value head first."""
    channels = torch.arange(config.linear_num_value_heads * size)
    return channels.view(config.linear_num_key_heads, -1, size).transpose(0, 1).flatten()
