"""Where the weights of a model's linear layers and experts come from."""

import hashlib
from typing import Any

from torch import Tensor
from transformers.pytorch_utils import Conv1D

from tensorrt_llm._torch.loading import fingerprint
from tensorrt_llm._torch.loading.names import Names
from tensorrt_llm._torch.models.matrices import expert_matrices, expert_parameters, matrix_of
from tensorrt_llm._torch.modules.linear import Projection
from tensorrt_llm.quantization.checkpoint.kv_scales import KvScales
from tensorrt_llm.quantization.checkpoint.plan import QuantPlan
from tensorrt_llm.quantization.weights.packed import PackedWeight
from tensorrt_llm.quantization.weights.rounding import quantize_weight

Experts = tuple[list[Projection], list[Projection]]  # Each one's gate and up projections together, and its down one.


class Source:
    """The weights that transformers loaded into the model."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.kv_scales: KvScales = {}
        self.embeddings: dict[str, PackedWeight] = {}  # The tables that stay packed, by their modules' names.
        self.tied_embedding: str | None = None  # The one of them that is the head too.

    def fingerprint(self) -> str:
        return fingerprint.of_tensors(self.model.state_dict())

    def sampled_fingerprint(self) -> str:
        turned = {
            f"{name}.weight": matrix_of(each) for name, each in self.model.named_modules() if type(each) is Conv1D
        }
        return fingerprint.sampled(dict(self.model.named_parameters()) | turned)

    def linear(self, name: str, module: Any) -> Projection:
        return Projection(matrix_of(module), module.bias)

    def experts(self, name: str, module: Any) -> Experts:
        def each_expert(parameter: str) -> list[Projection]:
            biases = getattr(module, f"{parameter}_bias") if module.has_bias else None
            weights = expert_matrices(module, parameter)
            return [Projection(weight, None if biases is None else biases[i]) for i, weight in enumerate(weights)]

        up, down = expert_parameters(module)
        return each_expert(up), each_expert(down)


class RoundedSource(Source):
    """Random weights in the formats that a checkpoint's config names, for `load_format="dummy"`."""

    def __init__(self, model: Any, plan: QuantPlan) -> None:
        super().__init__(model)
        self._plan, self._names = plan, Names(model)

    def fingerprint(self) -> str:
        formats = [self._plan.exclude_modules, *(rule.format for rule in self._plan.rules)]
        return hashlib.sha256(f"{super().fingerprint()}{formats}".encode()).hexdigest()

    def _rounded(self, name: str, projections: list[Projection]) -> list[Projection]:
        weight_format = self._plan.format_of(name, self._names.stored_module(name))
        if weight_format is None:
            return projections
        dense = [(each.weight, each.bias) for each in projections if isinstance(each.weight, Tensor)]
        return [
            Projection(quantize_weight(weight, weight_format, float_scales=weight.dtype), bias)
            for weight, bias in dense
        ]

    def linear(self, name: str, module: Any) -> Projection:
        return self._rounded(name, [super().linear(name, module)])[0]

    def experts(self, name: str, module: Any) -> Experts:
        ups, downs = super().experts(name, module)
        return self._rounded(f"{name}.0.up_proj", ups), self._rounded(f"{name}.0.down_proj", downs)
