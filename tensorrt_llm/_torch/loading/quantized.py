"""Loads a quantized checkpoint. transformers gets the unquantized tensors, and the others stay packed."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from tensorrt_llm._torch.loading.accounting import doubled, unknown_tensors
from tensorrt_llm._torch.loading.checkpoint import Checkpoint
from tensorrt_llm._torch.loading.names import EXPERT_ROLES, EXPERT_TENSOR
from tensorrt_llm._torch.loading.sources import Experts
from tensorrt_llm._torch.loading.stored import StoredSource
from tensorrt_llm._torch.models.matrices import are_experts, expert_matrices, expert_parameters, is_linear, matrix_of
from tensorrt_llm._torch.modules.linear import Projection, can_fuse, fuse
from tensorrt_llm.logger import logger
from tensorrt_llm.quantization.checkpoint import modelopt, mxfp4
from tensorrt_llm.quantization.checkpoint.plan import QuantPlan
from tensorrt_llm.quantization.checkpoint.shards import FLOATS
from tensorrt_llm.quantization.weights.packed import PackedWeight
from tensorrt_llm.quantization.weights.reordering import sorted_by_group

_SIGNS_OF_QUANTIZATION = ("weight_packed", "weight_scale", "weight_scale_inv", "qweight")
_GROUP_INDICES = ("g_idx", "weight_g_idx")


class QuantizedSource(StoredSource):
    def __init__(self, checkpoint: Checkpoint, plan: QuantPlan, options: dict[str, Any]) -> None:
        self._plan, self._dtype = plan, options["dtype"]
        self._linears: dict[str, str] = {}  # The checkpoint's names of the quantized layers, by the model's.
        self._experts: dict[str, dict[tuple[int, int], str]] = defaultdict(dict)  # And by expert and role.
        self._unpacked: dict[str, str] = {}  # And of the quantized tensors that are no linear layers.
        self._tables: dict[str, PackedWeight] = {}
        super().__init__(checkpoint, options)
        self.embeddings = self._tables
        self._head = next(
            (x for x, each in self.model.named_modules() if each is self.model.get_output_embeddings()), ""
        )
        tied = self._skeleton.all_tied_weights_keys.get(f"{self._head}.weight", "").removesuffix(".weight")
        if tied in self._tables and not any(
            self._names.parameter(x) == f"{self._head}.weight" for x in self._shards.files
        ):
            self.tied_embedding = tied

    def _take_state(self) -> dict[str, Tensor]:
        self._embeddings = {name for name, each in self._skeleton.named_modules() if isinstance(each, nn.Embedding)}
        self._split_stacked_experts()
        state = self._sort_tensors()
        self._turn_convolutions(state)
        return state

    def _is_packed(self, parameter: str) -> bool:
        return parameter.rpartition(".")[0] in self._linears | self._unpacked

    def _note(self, known: dict[Any, str], key: object, stored: str) -> None:
        if known.setdefault(key, stored) != stored:
            raise doubled(self._shards, self._parts[stored][0], self._parts[known[key]][0])

    def _split_stacked_experts(self) -> None:
        """gpt-oss keeps its experts in one tensor, which ModelOpt transposes. This gives each expert its own."""
        tensors = self._shards.tensors
        for first in [name for name in tensors if f"{name}_weight_scale" in tensors or name.endswith("proj_blocks")]:
            stacked, count = first.removesuffix("_blocks"), len(tensors[first])
            experts, _, projection = stacked.rpartition(".")
            for name in [name for name in tensors if name == stacked or name.startswith(f"{stacked}_")]:
                whole, ending = tensors.pop(name), name.removeprefix(stacked)
                part = mxfp4.STACKED_PARTS.get(ending) or ending.removeprefix("_") or "weight"
                for index in range(count):
                    own = whole[index] if whole.shape[:1] == (count,) else whole
                    role = "down_proj" if projection == "down_proj" else "up_proj"
                    self._shards.add(f"{experts}.{index}.{role}.{part}", own.t() if first == stacked else own, name)

    def _is_quantized(self, stored: str) -> bool:
        tensors = self._shards.tensors
        weight = tensors.get(f"{stored}.weight")
        is_narrow = weight is not None and weight.dtype not in FLOATS
        return is_narrow or any(f"{stored}.{part}" in tensors for part in _SIGNS_OF_QUANTIZATION)

    def _sort_tensors(self) -> dict[str, Tensor]:
        """Notes which tensors we read ourselves. Returns the others, with stand-ins that take no memory for ours."""
        tensors, self._parts = self._shards.tensors, defaultdict(list)
        for name in tensors:
            self._parts[name.rpartition(".")[0]].append(name)
        state: dict[str, Tensor] = {}
        ours: dict[str, Tensor] = {}
        for stored, names in self._parts.items():
            expert = EXPERT_TENSOR.fullmatch(names[0])
            down = expert and self._names.parameter(f"{expert['experts']}.down_proj")
            weight = self._names.parameter(f"{stored}.weight") if self._is_quantized(stored) else None
            if expert and down and are_experts(self._skeleton.get_submodule(owner := down.rpartition(".")[0])):
                self._note(self._experts[owner], (int(expert["index"]), EXPERT_ROLES[expert["projection"]]), stored)
            elif weight and is_linear(self._skeleton.get_submodule(owner := weight.rpartition(".")[0])):
                self._note(self._linears, owner, stored)
            elif weight:  # An embedding or a router, which the family's own code reads.
                self._note(self._unpacked, owner, stored)
                projection = self._read(stored, owner, *self._skeleton.get_parameter(weight).shape)
                if projection.input_factors is not None or not isinstance(projection.weight, PackedWeight):
                    raise unknown_tensors(self._shards, [f"{stored}.pre_quant_scale"])
                if projection.input_order is not None:
                    raise self._shards.error(names[0], "has reordered groups, but is no linear layer")
                ours[weight] = self._table_or_floats(owner, projection.weight)
                ours |= {} if projection.bias is None else {f"{owner}.bias": projection.bias}
            else:
                state |= {name: tensors.pop(name) for name in names}
        if unpacked := [stored for name, stored in self._unpacked.items() if name not in self._tables]:
            logger.info(
                "%d tensors that are no linear layers, such as %s, are kept unpacked", len(unpacked), unpacked[0]
            )
        for owner in (*self._linears, *self._experts):
            for name, parameter in self._skeleton.get_submodule(owner).named_parameters(owner, recurse=False):
                ours[name] = torch.zeros((), dtype=self._dtype).expand(parameter.shape)
        if both := state.keys() & ours.keys():
            raise doubled(self._shards, min(both), "quantized tensors under another name")
        return state | ours

    def _table_or_floats(self, name: str, weight: PackedWeight) -> Tensor:
        """What transformers gets for it. A token embedding stays packed, unless its family does more than scale it."""
        module = self._skeleton.get_submodule(name)
        is_for_tokens = module is self._skeleton.get_input_embeddings() or name.endswith("embed_tokens_per_layer")
        if not (is_for_tokens and (type(module) is nn.Embedding or hasattr(module, "embed_scale"))):
            return weight.unpack(self._dtype)
        self._tables[name] = replace(weight, format=replace(weight.format, quantizes_inputs=False))
        return torch.zeros((), dtype=self._dtype).expand(weight.shape)

    def _turn_convolutions(self, state: dict[str, Tensor]) -> None:
        """ModelOpt stores GPT-2's unquantized layers as [out, in] too. A square one goes as the others do."""
        convolutions = {f"{name}.weight" for name, each in self._skeleton.named_modules() if type(each) is Conv1D}
        convolutions -= {f"{name}.weight" for name in self._linears}
        shapes = {
            name: self._skeleton.get_parameter(ours).shape
            for name in (state if convolutions else ())
            if (ours := self._names.parameter(name)) in convolutions
        }
        evidence = (state[name].shape != shape for name, shape in shapes.items() if shape[0] != shape[1])
        if next(evidence, self._plan.read_weight is modelopt.read_weight):
            state |= {name: state[name].T for name in shapes}

    def _read(self, stored: str, name: str, rows: int, columns: int, has_bias: bool = False) -> Projection:
        shards = self._shards
        weight: Tensor | PackedWeight
        order = None
        if not self._is_quantized(stored):
            weight = shards.take(f"{stored}.weight", FLOATS, rows, columns).to(self._dtype)
        elif weight_format := self._plan.format_of(stored, name, is_embedding=name in self._embeddings):
            weight, order = self._ordered(stored, self._plan.read_weight(shards, stored, weight_format, rows, columns))
        else:
            raise shards.error(
                next(each for each in self._parts[stored] if "weight" in each.rpartition(".")[2]),
                f"is quantized, but {self._plan.source} leaves its layer unquantized",
                "check that the quantization config belongs to these weights",
            )
        bias, input_factors = f"{stored}.bias", f"{stored}.pre_quant_scale"
        projection = Projection(
            weight,
            shards.take(bias, FLOATS, rows).to(self._dtype) if has_bias or bias in shards.tensors else None,
            shards.take_scales(input_factors, FLOATS, columns).to(self._dtype)
            if input_factors in shards.tensors
            else None,
            order,
        )
        if left := [each for each in self._parts[stored] if each in shards.tensors]:
            raise unknown_tensors(shards, left)
        return projection

    def _ordered(self, stored: str, weight: PackedWeight) -> tuple[PackedWeight, Tensor | None]:
        shards = self._shards
        if f"{stored}.input_order" in shards.tensors:  # No file has these. They come from undoing GGUF's changes.
            return weight, shards.take(f"{stored}.input_order", [torch.long], weight.columns)
        name = next((name for part in _GROUP_INDICES if (name := f"{stored}.{part}") in shards.tensors), None)
        if name is None:
            return weight, None
        groups = shards.take(name, [torch.int32, torch.long], weight.columns).long()
        if not 0 <= int(groups.min()) <= int(groups.max()) < weight.scales.shape[1]:
            raise shards.error(name, f"names groups outside the {weight.scales.shape[1]} that have scales")
        return sorted_by_group(weight, groups)

    def linear(self, name: str, module: Any) -> Projection:
        if name == self._head and self.tied_embedding:
            return Projection(self._tables[self.tied_embedding], module.bias)
        if name not in self._linears:
            return super().linear(name, module)
        rows, columns = matrix_of(module).shape
        projection = self._read(self._linears[name], name, rows, columns, module.bias is not None)
        if projection.bias is not None and module.bias is None:
            if projection.bias.any():
                raise unknown_tensors(self._shards, [f"{self._linears[name]}.bias"])
            return projection._replace(bias=None)  # AutoGPTQ gives every layer one.
        return projection

    def experts(self, name: str, module: Any) -> Experts:
        if name not in self._experts:
            return super().experts(name, module)
        stored = self._experts[name]
        (count, width, hidden), (_, _, inner) = (
            expert_matrices(module, each).shape for each in expert_parameters(module)
        )
        roles = sorted({role for _, role in stored} | {1, 2})
        if module.has_gate and 0 not in roles and not module.is_transposed:
            roles.insert(0, 0)
        first = next(iter(stored.values())).rsplit(".", 2)[0]

        def read(index: int, role: int) -> Projection:
            projection = self._names.expert_projections[role]
            shape = (hidden, inner) if role == 2 else (width // (len(roles) - 1), hidden)
            found = stored.get((index, role), f"{first}.{index}.{projection}")
            return self._read(found, f"{name}.{index}.{projection}", *shape, module.has_bias)

        ups, downs = ([[read(index, role) for role in group] for index in range(count)] for group in (roles[:-1], [2]))
        if extra := [each for one in stored.values() for each in self._parts[one] if each in self._shards.tensors]:
            raise unknown_tensors(self._shards, extra)
        for group, role in ((ups, 1), (downs, 2)):
            for index, parts in enumerate(group):
                if not (can_fuse(parts) and can_fuse([Projection(group[0][0].weight), Projection(parts[0].weight)])):
                    raise self._shards.error(
                        f"{stored[index, role]}.weight",
                        "is not in the format of the layer's other experts and projections",
                        "quantize all of a layer's experts alike",
                    )
        joined = [parts[0] if len(parts) == 1 else fuse(parts, not module.is_concatenated) for parts in ups]
        return joined, [parts[0] for parts in downs]
