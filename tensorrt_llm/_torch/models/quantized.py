"""Loads a quantized checkpoint. transformers gets the unquantized tensors, and the others stay packed."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, GenerationConfig
from transformers.pytorch_utils import Conv1D

from tensorrt_llm._torch.models.checkpoint import Checkpoint
from tensorrt_llm._torch.models.names import EXPERT_ROLES, EXPERT_TENSOR, Names
from tensorrt_llm._torch.models.sources import (
    Experts,
    Source,
    are_experts,
    expert_matrices,
    expert_parameters,
    fingerprint,
    is_linear,
    matrix_of,
)
from tensorrt_llm._torch.modules.linear import Projection, can_fuse, fuse
from tensorrt_llm.logger import logger
from tensorrt_llm.quantization.checkpoint import modelopt
from tensorrt_llm.quantization.checkpoint.kv_scales import take_kv_scales
from tensorrt_llm.quantization.checkpoint.plan import QuantPlan
from tensorrt_llm.quantization.checkpoint.shards import FLOATS
from tensorrt_llm.quantization.weights.packed import PackedWeight

_SIGNS_OF_QUANTIZATION = ("weight_packed", "weight_scale", "weight_scale_inv")


class QuantizedSource(Source):
    def __init__(self, checkpoint: Checkpoint, plan: QuantPlan, options: dict[str, Any]) -> None:
        """`options` are those of `from_pretrained`."""
        self._plan, self._dtype, self._shards = plan, options["dtype"], checkpoint.open_shards()
        self._fingerprint = fingerprint(self._shards.tensors)
        kv_scales = take_kv_scales(self._shards, checkpoint.config.num_hidden_layers)
        with torch.device("meta"):
            self._skeleton = AutoModelForCausalLM.from_config(checkpoint.config, **options)
        self._names = Names(self._skeleton)
        self._linears: dict[str, str] = {}  # The checkpoint's names of the quantized layers, by the model's.
        self._experts: dict[str, dict[tuple[int, int], str]] = defaultdict(dict)  # And by expert and role.
        self._split_stacked_experts()
        state = self._sort_tensors()
        self._turn_convolutions(state)
        loaded = type(self._skeleton).from_pretrained(
            None, config=checkpoint.config, state_dict=state, output_loading_info=True, **options
        )
        model, self.report = loaded
        for name in self.report["unexpected_keys"]:
            if "scale" in name.rpartition(".")[2]:
                raise self._unknown(name)
        if file := checkpoint.find("generation_config.json"):
            model.generation_config = GenerationConfig.from_pretrained(file.parent)
        super().__init__(model)
        self.kv_scales = kv_scales

    def _unknown(self, name: str) -> Exception:
        return self._shards.error(name, "has no meaning that we know", "docs/weights.md lists the tensors that we read")

    def _split_stacked_experts(self) -> None:
        """ModelOpt keeps gpt-oss's experts in one transposed tensor. This gives each expert its own."""
        tensors = self._shards.tensors
        for stacked in [name for name in tensors if f"{name}_weight_scale" in tensors]:
            experts, _, projection = stacked.rpartition(".")
            count = len(tensors[stacked])
            for name in [name for name in tensors if name == stacked or name.startswith(f"{stacked}_")]:
                whole, part = tensors.pop(name), name.removeprefix(stacked).removeprefix("_") or "weight"
                for index in range(count):
                    own = whole[index].t() if whole.shape[:1] == (count,) else whole
                    role = "down_proj" if projection == "down_proj" else "up_proj"
                    self._shards.add(f"{experts}.{index}.{role}.{part}", own, name)

    def _is_quantized(self, stored: str) -> bool:
        tensors = self._shards.tensors
        weight = tensors.get(f"{stored}.weight")
        is_narrow = weight is not None and weight.dtype not in FLOATS
        return is_narrow or any(f"{stored}.{part}" in tensors for part in _SIGNS_OF_QUANTIZATION)

    def _sort_tensors(self) -> dict[str, Tensor]:
        """Notes which tensors we read ourselves. Returns the others, with stand-ins that take no memory for ours."""
        tensors, state, self._parts = self._shards.tensors, {}, defaultdict(list)
        for name in tensors:
            self._parts[name.rpartition(".")[0]].append(name)
        unpacked = []
        for stored, names in self._parts.items():
            expert = EXPERT_TENSOR.fullmatch(names[0])
            down = expert and self._names.parameter(f"{expert['experts']}.down_proj")
            weight = self._names.parameter(f"{stored}.weight") if self._is_quantized(stored) else None
            if expert and down and are_experts(self._skeleton.get_submodule(owner := down.rpartition(".")[0])):
                self._experts[owner][int(expert["index"]), EXPERT_ROLES[expert["projection"]]] = stored
            elif weight and is_linear(self._skeleton.get_submodule(owner := weight.rpartition(".")[0])):
                self._linears[owner] = stored
            elif weight:  # An embedding or a router, which the family's own code reads.
                projection = self._read(stored, stored, *self._skeleton.get_parameter(weight).shape)
                if projection.input_factors is not None or not isinstance(projection.weight, PackedWeight):
                    raise self._unknown(f"{stored}.pre_quant_scale")
                state[weight] = projection.weight.unpack(self._dtype)
                state |= {} if projection.bias is None else {f"{stored}.bias": projection.bias}
                unpacked.append(stored)
            else:
                state |= {name: tensors.pop(name) for name in names}
        if unpacked:
            logger.info(
                "%d tensors that are no linear layers, such as %s, are kept unpacked", len(unpacked), unpacked[0]
            )
        for owner in (*self._linears, *self._experts):
            for name, parameter in self._skeleton.get_submodule(owner).named_parameters(owner, recurse=False):
                state[name] = torch.zeros((), dtype=self._dtype).expand(parameter.shape)
        return state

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
        if not self._is_quantized(stored):
            weight = shards.take(f"{stored}.weight", FLOATS, rows, columns).to(self._dtype)
        elif weight_format := self._plan.format_of(stored, name):
            weight = self._plan.read_weight(shards, stored, weight_format, rows, columns)
        else:
            raise shards.error(
                next(each for each in self._parts[stored] if ".weight" in each),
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
        )
        if left := [each for each in self._parts[stored] if each in shards.tensors]:
            raise self._unknown(left[0])
        return projection

    def fingerprint(self) -> str:
        return self._fingerprint

    def linear(self, name: str, module: Any) -> Projection:
        if name not in self._linears:
            return super().linear(name, module)
        rows, columns = matrix_of(module).shape
        return self._read(self._linears[name], name, rows, columns, module.bias is not None)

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
