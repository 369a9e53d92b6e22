"""A checkpoint names some tensors otherwise than transformers' model does. This translates both ways."""

import re
from typing import Any, NamedTuple

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key, revert_weight_conversion

from tensorrt_llm._torch.models.text_model import is_wrapper, text_prefixes

# What one expert's gate, up and down projections are called.
_PLAIN_EXPERT = ("gate_proj", "up_proj", "down_proj")
_NUMBERED_EXPERT = ("w1", "w3", "w2")
EXPERT_ROLES = {name: role for names in (_PLAIN_EXPERT, _NUMBERED_EXPERT) for role, name in enumerate(names)}
EXPERT_TENSOR = re.compile(rf"(?P<experts>.+\.experts)\.(?P<index>\d+)\.(?P<projection>{'|'.join(EXPERT_ROLES)})\.\w+")


class Target(NamedTuple):
    parameter: str
    part: str | None  # If transformers joins the tensor with others, the pattern of its name. A * stands for a number.


class Names:
    """Make it before the model's modules are replaced."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._parameters = dict.fromkeys(model.state_dict(), True)
        self._text = text_prefixes(model) if is_wrapper(model.config) else ("",)
        conversions = get_model_conversion_mapping(model)
        self._renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        self._converters = [each for each in conversions if isinstance(each, WeightConverter)]
        merged = [name for each in self._converters for name in each.source_patterns]
        self.expert_projections = _NUMBERED_EXPERT if any(".w1." in name for name in merged) else _PLAIN_EXPERT

    def parameter(self, tensor: str) -> str | None:
        """The model's name for a tensor of the checkpoint, if it has one."""
        target = self._renamed(tensor, [])
        return target.parameter if target else None

    def target(self, tensor: str) -> Target | None:
        """Where transformers loads a tensor of the checkpoint, alone or joined with others."""
        return self._renamed(tensor, self._converters)

    def is_outside_text(self, tensor: str) -> bool:
        """Whether it belongs to a wrapper's towers or projectors."""
        return not self.in_model(tensor).startswith(self._text)

    def in_model(self, tensor: str) -> str:
        """`parameter`, also for a tensor that the model lacks."""
        return rename_source_key(tensor, self._renamings, [], self._model.base_model_prefix, self._parameters)[0]

    def _renamed(self, tensor: str, converters: list[WeightConverter]) -> Target | None:
        for rules in ((self._renamings, converters), ([], [])):
            name, part = rename_source_key(tensor, *rules, self._model.base_model_prefix, self._parameters)
            if name in self._parameters:
                return Target(name, part)
        return None

    def stored(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """The model's tensors as a checkpoint holds them."""
        return dict(revert_weight_conversion(self._model, tensors))

    def stored_module(self, module: str) -> str:
        """The first, if a checkpoint holds it in parts."""
        return next(iter(self.stored({f"{module}.weight": Tensor()}))).removesuffix(".weight")
