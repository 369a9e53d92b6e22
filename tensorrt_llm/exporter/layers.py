"""Decides which of a model's tensors become quantized linear layers, and under what names they are stored."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from tensorrt_llm._torch.loading.names import Names
from tensorrt_llm._torch.models.matrices import are_experts, expert_matrices, expert_parameters, is_linear, matrix_of
from tensorrt_llm.logger import logger
from tensorrt_llm.quantization.checkpoint.plan import checked_patterns
from tensorrt_llm.quantization.config import FUSED_PARTS, names_module
from tensorrt_llm.quantization.weights.formats import INT4, WeightFormat

_BLOCK = re.compile(r".*?\.\d+(?=\.)")
_ROUTERS = ("gate", "router", "shared_expert_gate")  # Tiny, and a small error there picks another expert.
# An indexer is a router of tokens, a recurrent layer's gates are as tiny, and engines unpack kv_b_proj to fold it.
_LEFT_ALONE = re.compile(rf"\.({'|'.join(_ROUTERS)}|router\.proj|indexer\..*|in_proj_(a|b|ba)|b_proj|kv_b_proj)$")
_INT4_GROUPS = (128, 64, 32)


@dataclass(frozen=True, eq=False)
class Layer:
    """A linear layer of the export."""

    name: str
    weight: Tensor  # [out_features, in_features]
    module: str  # Ours, whose inputs it reads.
    expert: int | None = None
    bias: Tensor | None = None  # An expert's. Other layers' stay among the unquantized tensors.


@dataclass(frozen=True, eq=False)
class Unit:
    """Layers that are quantized all or none, since engines run them as one."""

    layers: list[Layer]
    parameters: list[str]  # The model's, whose place they take.
    names: list[str]  # What a config's list of ignored modules calls it.


def block_of(name: str) -> str:
    """As in `model.layers.3`. Empty for a tensor outside the blocks."""
    return match[0] if (match := _BLOCK.match(name)) else ""


def _expert_layers(name: str, module: Any, names: Names) -> Iterator[Layer]:
    gate, up, down = names.expert_projections
    stored = names.stored_module(name)
    for parameter, ours in zip(expert_parameters(module), ("gate_up_proj", "down_proj"), strict=True):
        weights = expert_matrices(module, parameter).detach()
        biases = getattr(module, f"{parameter}_bias").detach() if module.has_bias else None
        parts = {down if ours == "down_proj" else up: slice(None)}
        if parameter == "gate_up_proj":
            half = weights.shape[1] // 2
            halves = (
                (slice(half), slice(half, None)) if module.is_concatenated else (slice(0, None, 2), slice(1, None, 2))
            )
            parts = dict(zip((gate, up), halves, strict=True))
        for index, weight in enumerate(weights):
            for part, rows in parts.items():
                bias = None if biases is None else biases[index, rows]
                yield Layer(f"{stored}.{index}.{part}", weight[rows], f"{name}.{ours}", index, bias)


def _units(model: Any, names: Names) -> Iterator[Unit]:
    fused_with = {part: whole for whole, parts in FUSED_PARTS.items() for part in parts}
    groups: dict[str, list[Layer]] = {}
    for name, module in model.named_modules():
        parent, _, leaf = name.rpartition(".")
        if are_experts(module):
            layers = list(_expert_layers(name, module, names))
            parameters = [each for each, _ in module.named_parameters(name, recurse=False)]
            yield Unit(layers, parameters, [name, *(layer.name for layer in layers)])
        elif is_linear(module) and block_of(name) and not _LEFT_ALONE.search(name):
            layer = Layer(names.stored_module(name), matrix_of(module).detach(), name)
            groups.setdefault(f"{parent}.{fused_with.get(leaf, leaf)}", []).append(layer)
    for layers in groups.values():
        called = [each for layer in layers for each in (layer.module, layer.name)]
        yield Unit(layers, [f"{layer.module}.weight" for layer in layers], called)


def _head(model: Any, names: Names, ignore: list[str]) -> Unit:
    """The output layer. One that is tied to the embedding is stored as that."""
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    if not isinstance(head, nn.Linear):
        raise ValueError("quant_lm_head is set, but this model's output layer is no linear layer; leave it out")
    module_names = {module: name for name, module in model.named_modules()}
    name = module_names[embedding if head.weight is embedding.weight else head]
    layer = Layer(names.stored_module(name), head.weight.detach(), name)
    if ignored := [each for each in (module_names[head], name, layer.name) if _matches(ignore, each)]:
        raise ValueError(f"quant_lm_head is set, but ignore names {ignored[0]}; leave out one of them")
    return Unit([layer], [f"{name}.weight"], sorted({name, layer.name}))


class Selection:
    """Make it before the model's modules are replaced."""

    def __init__(
        self,
        model: Any,
        stored: Mapping[str, Tensor],
        weight_format: WeightFormat,
        ignore: list[str],
        packs_row_pairs: bool,
        with_head: bool = False,
    ) -> None:
        """`stored` are the checkpoint's tensors. A wrapper's towers are not in the model, and are copied from there."""
        self.names = Names(model)
        self.towers = {name: x for name, x in stored.items() if self.names.is_outside_text(name)}
        matrices = [name for name, x in self.towers.items() if x.ndim == 2 and name.endswith(".weight")]
        tower_layers = [each.removesuffix(".weight") for name in matrices for each in (name, self.names.in_model(name))]
        everything = list(_units(model, self.names))
        modules = (
            [name for name, _ in model.named_modules()]
            + [name for unit in everything for name in unit.names]
            + tower_layers
        )
        modules += [self.names.stored_module(name) for name, each in model.named_modules() if hasattr(each, "weight")]
        for pattern in checked_patterns(ignore):
            if not any(_matches([pattern], name) for name in modules):
                raise ValueError(
                    f"the ignore pattern {pattern!r} matches no module; a name is like {everything[0].layers[0].name}, "
                    "and * stands for any text"
                )
        wanted = [unit for unit in everything if not any(_matches(ignore, name) for name in unit.names)]
        self.format = _fit_group_size(weight_format, wanted)
        self.units = [unit for unit in wanted if _fits(unit, self.format, packs_row_pairs)]
        if not self.units:
            raise ValueError(
                f"no layer is left to quantize to {weight_format.algo}; ignore fewer, choose a scheme whose groups "
                "divide the layers' widths, or use scheme 'none'"
            )
        self.head = _head(model, self.names, ignore) if with_head else None
        taken = [*self.units, *filter(None, [self.head])]
        quantized = {name for unit in taken for name in unit.names}
        linears = [
            name
            for name, each in model.named_modules()
            if isinstance(each, nn.Linear | Conv1D) or name.rpartition(".")[2] in _ROUTERS
        ]
        left = {
            *linears,
            *tower_layers,
            *map(self.names.stored_module, linears),
            *(name for unit in everything for name in unit.names),
        }
        self.ignored = sorted(left - quantized)
        self.convolutions = [name for name, each in model.named_modules() if type(each) is Conv1D]
        self.unquantized = _unquantized_tensors(model, {name for unit in taken for name in unit.parameters})


def _matches(patterns: list[str], name: str) -> bool:
    """A pattern may also leave out the start of a name, as `down_proj` does."""
    return names_module([*patterns, *(f"*.{each}" for each in patterns if not each.startswith("re:"))], name)


def _unquantized_tensors(model: Any, replaced: set[str]) -> dict[str, Tensor]:
    aliases = dict(model.named_parameters(remove_duplicate=False)).keys() - dict(model.named_parameters()).keys()
    return {name: x for name, x in model.state_dict().items() if name not in replaced | aliases}


def _fit_group_size(weight_format: WeightFormat, units: list[Unit]) -> WeightFormat:
    """One size for the whole model, since not every loader takes several."""
    if weight_format.element is not INT4:
        return weight_format
    widths = {layer.weight.shape[1] for unit in units for layer in unit.layers}
    widths = {width for width in widths if width % _INT4_GROUPS[-1] == 0}
    size = next(size for size in _INT4_GROUPS if not any(width % size for width in widths))
    if size != weight_format.group_size:
        logger.info("Groups hold %d weights, since %d does not divide every layer's width", size, _INT4_GROUPS[0])
    return replace(weight_format, group_size=size)


def _fits(unit: Unit, weight_format: WeightFormat, packs_row_pairs: bool) -> bool:
    size = weight_format.group_size or 1
    for layer in unit.layers:
        rows, columns = layer.weight.shape
        if columns % size or (packs_row_pairs and rows % 2):
            cause = (
                f"{columns} inputs, which groups of {size} do not divide"
                if columns % size
                else "an odd number of outputs"
            )
            others = f", with the {len(unit.layers) - 1} layers that run with it" * (len(unit.layers) > 1)
            logger.warning("%s has %s, and stays unquantized%s", layer.name, cause, others)
            return False
    return True
