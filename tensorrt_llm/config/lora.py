"""LoRA adapters: what an engine makes room for, and what a request asks for."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from pydantic import Field, PositiveInt, field_validator, model_validator

from tensorrt_llm.config.without_effect import LoraTuning
from tensorrt_llm.errors import UnsupportedError, choose

# Upstream's names for layers, and how those are called in transformers' models.
_MODULES = {
    "attn_q": ("q_proj",),
    "attn_k": ("k_proj",),
    "attn_v": ("v_proj",),
    "attn_qkv": ("qkv_proj", "q_proj", "k_proj", "v_proj"),
    "attn_dense": ("o_proj",),
    "mlp_h_to_4h": ("gate_proj",),
    "mlp_gate": ("up_proj",),
    "mlp_up": ("up_proj",),
    "mlp_gate_up": ("gate_up_proj", "gate_proj", "up_proj"),
    "mlp_4h_to_h": ("down_proj",),
}


class LoraConfig(LoraTuning):
    """docs/lora.md describes each."""

    lora_dir: list[str] = Field(default_factory=list)
    max_lora_rank: PositiveInt = 64
    lora_target_modules: list[str] = Field(default_factory=list)
    trtllm_modules_to_hf_modules: dict[str, str] = Field(default_factory=dict)
    max_loras: PositiveInt | None = None
    max_cpu_loras: PositiveInt | None = None

    lora_ckpt_source: str = "hf"
    swap_gate_up_proj_lora_b_weight: bool = True
    _unsupported: ClassVar[Mapping[str, str]] = {
        "lora_ckpt_source": "NeMo's format",
        "swap_gate_up_proj_lora_b_weight": "another order of gate and up than PEFT's",
    }

    @property
    def slots(self) -> int:
        return self.max_loras or 4

    @property
    def targets(self) -> set[str]:
        """By transformers' names. None at all stands for every layer."""
        known = _MODULES | {name: (theirs,) for name, theirs in self.trtllm_modules_to_hf_modules.items()}
        return {x for name in self.lora_target_modules for x in choose("a name in lora_target_modules", name, known)}

    @field_validator("lora_dir", mode="before")
    @classmethod
    def _paths_as_text(cls, paths: object) -> object:
        return [os.fspath(x) if isinstance(x, os.PathLike) else x for x in paths] if isinstance(paths, list) else paths

    @model_validator(mode="after")
    def _knows_its_targets(self) -> "LoraConfig":
        _ = self.targets
        return self


@dataclass(frozen=True)
class LoRARequest:
    """`lora_path` is a PEFT adapter's folder or its id on the hub. It may be left out once the number has had one."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str] = ""
    lora_ckpt_source: str = "hf"

    def __post_init__(self) -> None:
        if self.lora_ckpt_source != "hf":
            raise UnsupportedError(
                f"lora_ckpt_source is {self.lora_ckpt_source!r} but only PEFT's format, 'hf', is supported"
            )
