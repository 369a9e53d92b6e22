"""Holds a checkpoint's tensors against its model: each is used once, or is known to change nothing."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from tensorrt_llm._torch.loading.names import Names
from tensorrt_llm._torch.models.text_model import text_config
from tensorrt_llm.errors import CheckpointError
from tensorrt_llm.quantization.checkpoint.shards import FLOATS, Shards

# Tensors that real checkpoints hold, and that the next token's logits do not depend on.
_HARMLESS = (
    r"\.(attn|attention)\.(masked_)?bias$",  # Causal masks that older versions of transformers saved,
    r"(^|\.)(\w*inv_freq|position_ids|cos_cached|sin_cached)$",  # and tables that follow from the config.
    r"(^|\.)(mtp\w*|medusa_head)\.",  # Draft layers for speculative decoding.
    r"^v_head\.",  # TRL's value head.
    r"\._extra_state$",  # Transformer Engine's state for training.
)
_SHOWN = 3
_OF_ANOTHER_MODEL = "check that config.json belongs to these weights"


def drop_harmless(shards: Shards, model: Any, names: Names) -> None:
    """Also refuses what is left if the index does not list it."""
    config, patterns = text_config(model.config), [*_HARMLESS, *(model._keys_to_ignore_on_load_unexpected or ())]
    drafts = getattr(config, "num_nextn_predict_layers", None) or 0  # Stored as layers after the last.
    patterns += [rf"(^|\.)layers\.{config.num_hidden_layers + each}\." for each in range(drafts)]
    harmless, computed = re.compile("|".join(patterns)), dict(model.named_buffers())
    for name in list(shards.tensors):
        if (name in computed or harmless.search(name) or names.is_outside_text(name)) and names.target(name) is None:
            del shards.tensors[name]
    if unlisted := sorted(shards.unlisted & shards.tensors.keys()):
        raise shards.error(unlisted[0], f"is not in the index{_others(unlisted)}", "remove it there, or list it")


def check_state(state: Mapping[str, Tensor], shards: Shards, model: Any, names: Names) -> None:
    """Before transformers gets `state`: it would cast codes to floats, skip unknown tensors and keep one of two."""
    parameters, unknown = model.state_dict(), []
    sources: dict[str, dict[str | None, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, tensor in state.items():
        if (target := names.target(name)) is None:
            unknown.append(name)
        elif tensor.dtype not in FLOATS and parameters[target.parameter].is_floating_point():
            raise unexplained_codes(shards, name, f"is {tensor.dtype}")
        else:
            sources[target.parameter][target.part].append(name)
    if unknown:
        raise unknown_tensors(shards, unknown)
    for parameter, parts in sources.items():
        everything = [name for each in parts.values() for name in each]
        if None in parts and len(everything) > 1:
            raise doubled(shards, parts[None][0], next(each for each in everything if each != parts[None][0]))
        for part, stored in parts.items():
            if part and "*" in part:
                _check_numbering(shards, stored, len(parameters[parameter]))
            elif len(stored) > 1:
                raise doubled(shards, *stored[:2])


def _check_numbering(shards: Shards, stored: list[str], count: int) -> None:
    """transformers stacks one projection of a layer's experts in order, whatever their numbers are."""
    before, _, after = re.split(r"\.(\d+)\.(?!.*\.\d+\.)", stored[0])
    expected = {f"{before}.{index}.{after}" for index in range(count)}
    if missing := sorted(expected - set(stored)):
        raise shards.error(missing[0], f"is missing{_others(missing)}", _OF_ANOTHER_MODEL)
    if extra := sorted(set(stored) - expected):
        raise unknown_tensors(shards, extra)


def check_report(report: Mapping[str, Any], shards: Shards) -> None:
    """Of `from_pretrained`, which has filled these parameters with random values."""
    if missing := sorted(report["missing_keys"]):
        raise shards.error(missing[0], f"is missing{_others(missing)}")
    if mismatched := report["mismatched_keys"]:
        name, stored, expected = min(mismatched)
        raise shards.error(name, f"is {list(stored)} but config.json makes it {list(expected)}", _OF_ANOTHER_MODEL)
    if unexpected := report["unexpected_keys"]:
        raise unknown_tensors(shards, list(unexpected))


def unknown_tensors(shards: Shards, names: list[str]) -> CheckpointError:
    names = sorted(names)
    return shards.error(
        names[0],
        f"has no meaning that we know in this model{_others(names)}",
        f"{_OF_ANOTHER_MODEL}; docs/models.md lists the tensors that may be left over",
    )


def unexplained_codes(shards: Shards, name: str, problem: str) -> CheckpointError:
    return shards.error(
        name,
        f"{problem}, but no config says how it is quantized",
        "restore the checkpoint's hf_quant_config.json, or the quantization_config in its config.json",
    )


def doubled(shards: Shards, name: str, other: str) -> CheckpointError:
    return shards.error(name, f"is stored a second time, as {other}", "remove the older of the two")


def _others(names: list[str]) -> str:
    """Of all but the first."""
    more = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
    return f" (also {', '.join(names[1:_SHOWN])}{more})" if len(names) > 1 else ""
