"""Reads a LoRA adapter as PEFT saves it."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from tensorrt_llm._torch.loading import fingerprint
from tensorrt_llm._torch.loading.checkpoint import ADAPTER_FILE
from tensorrt_llm._torch.loading.names import Names
from tensorrt_llm._torch.loading.repository import Repository, reading
from tensorrt_llm._torch.models.matrices import is_linear, matrix_of
from tensorrt_llm._torch.models.text_model import text_model
from tensorrt_llm._torch.modules.lora import Adapter
from tensorrt_llm.errors import choose
from tensorrt_llm.quantization.checkpoint.shards import FLOATS, Shards

WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_[AB]\.weight")
_USED = """
    peft_type r rank_pattern lora_alpha alpha_pattern use_rslora bias init_lora_weights base_model_name_or_path revision
"""
# The tensors show which layers are adapted. The rest matters only in training, or with an option that is refused.
_HARMLESS = """
    target_modules exclude_modules layers_to_transform layers_pattern fan_in_fan_out task_type auto_mapping
    inference_mode peft_version lora_dropout megatron_core qalora_group_size runtime_config eva_config
    ensure_weight_tying
"""
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # The others change the base's weights too.
_REMEDY = "use a plain LoRA adapter for this model, or merge this one with PEFT's merge_and_unload()"


@contextmanager
def _reading(files: Repository) -> Iterator[None]:
    with reading("adapter", files.source, _REMEDY):
        try:
            yield
        except KeyError as error:
            raise ValueError(f"its {ADAPTER_FILE} lacks the field {error}") from error
        except (TypeError, AttributeError, ArithmeticError, re.error) as error:
            raise ValueError(f"its {ADAPTER_FILE} is malformed ({error!r})") from error


def read_settings(files: Repository) -> dict[str, Any]:
    with _reading(files):
        if (file := files.find(ADAPTER_FILE)) is None:
            raise ValueError(f"it has no {ADAPTER_FILE}")
        settings: dict[str, Any] = json.loads(file.read_bytes())
        choose("peft_type", settings["peft_type"], {"LORA": None})
        lacking = {name: x for name, x in settings.items() if x and name not in (*_USED.split(), *_HARMLESS.split())}
        if settings.get("bias", "none") != "none":
            lacking["bias"] = settings["bias"]
        if settings.get("init_lora_weights", True) not in _PLAIN_STARTS:
            lacking["init_lora_weights"] = settings["init_lora_weights"]
        if lacking:
            raise ValueError(f"we do not support {', '.join(f'{name}={x!r:.60}' for name, x in lacking.items())}")
        return settings | {
            "largest_rank": max(map(int, [settings["r"], *(settings.get("rank_pattern") or {}).values()]))
        }


class AdapterReader:
    """For one model."""

    def __init__(self, skeleton: Any, dtype: torch.dtype) -> None:
        self._names, self._dtype = Names(skeleton), dtype
        modules = dict(skeleton.named_modules())
        self._shapes = {name: matrix_of(each).shape for name, each in modules.items() if is_linear(each)}
        self._text = next(name for name, each in modules.items() if each is text_model(skeleton))

    def read(self, files: Repository) -> Adapter:
        settings = read_settings(files)
        with _reading(files):
            if (file := next(filter(None, map(files.find, WEIGHT_FILES)), None)) is None:
                raise ValueError(f"it has no {WEIGHT_FILES[0]}")
            shards = Shards([file])
            if others := [name for name in shards.tensors if not _TENSOR.fullmatch(name)]:
                raise shards.error(others[0], "is no LoRA matrix of a linear layer", _REMEDY)
            stems = sorted({name.rpartition(".lora_")[0] for name in shards.tensors})
            matrices = dict(self._layer(shards, stem, settings) for stem in stems)
        scaling = [settings.get(name) for name in ("lora_alpha", "alpha_pattern", "use_rslora")]
        return Adapter(hashlib.sha256(f"{fingerprint.of_files(shards.files)}{scaling}".encode()).hexdigest(), matrices)

    def _layer(self, shards: Shards, stem: str, settings: Mapping[str, Any]) -> tuple[str, tuple[Tensor, Tensor]]:
        stored, first = stem.removeprefix("base_model.model."), f"{stem}.lora_A.weight"
        # An adapter for a wrapper may have been trained on its text model alone.
        found = (
            self._names.parameter(f"{x}.weight") for x in (stored, f"{self._text}.{stored.removeprefix('model.')}")
        )
        name = next(filter(None, found), "").removesuffix(".weight")
        other_base = f"it was made for {settings.get('base_model_name_or_path') or 'another base'}, so load that model"
        if name not in self._shapes:
            raise shards.error(first, "is for no linear layer of this text model", f"{other_base}, or {_REMEDY}")
        (outputs, inputs), rank = self._shapes[name], _setting_for(stored, settings, "rank_pattern", "r")
        pair = []
        for side, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
            x = shards.tensors.get(tensor := f"{stem}.lora_{side}.weight")
            if x is not None and x.shape != shape:
                raise shards.error(
                    tensor, f"is {list(x.shape)} but this model and rank make it {list(shape)}", other_base
                )
            pair.append(shards.take(tensor, FLOATS, *shape).float())
        scale = _setting_for(stored, settings, "alpha_pattern", "lora_alpha") / rank ** (
            0.5 if settings.get("use_rslora") else 1
        )
        a, b = pair[0].to(self._dtype, copy=True), (pair[1] * scale).to(self._dtype)
        if not (a.isfinite().all() and b.isfinite().all()):
            raise shards.error(first, f"or its lora_B is not finite in {self._dtype}", "train the adapter again")
        return name, (a, b)


def _setting_for(module: str, settings: Mapping[str, Any], patterns: str, general: str) -> Any:
    """A pattern matches the end of a module's name."""
    own = (x for pattern, x in (settings.get(patterns) or {}).items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
    return next(own, settings[general])
