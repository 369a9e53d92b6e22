"""Finds out from its config files whether and how a checkpoint is quantized."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from tensorrt_llm.errors import CheckpointError, choose
from tensorrt_llm.quantization.checkpoint import compressed_tensors, fp8, gptq, modelopt, mxfp4
from tensorrt_llm.quantization.checkpoint.plan import QuantPlan
from tensorrt_llm.quantization.formats import FORMATS

# The key in config.json under which our exports state their version, and a KV format that the tools have no name for.
STAMP = "trtllm_nvfp4_kv"
STAMP_VERSION = 1
STAMP_RECIPE = "calibrated"
CALIBRATION_FILE = "kv_cache/calibration.safetensors"  # Beside the weights, other loaders would take it for some.
_READERS: dict[str, Callable[[Mapping[str, Any], str], QuantPlan]] = {
    **{each.METHOD: each.read_plan for each in (compressed_tensors, fp8, mxfp4)},
    **dict.fromkeys(gptq.METHODS, gptq.read_plan),
}


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        cause = str(error) if isinstance(error, ValueError) else f"it is malformed ({error!r})"
        raise CheckpointError(f"{path} describes no quantized checkpoint that we can load: {cause}") from error


def read_json(path: Path) -> dict[str, Any]:
    with _reading(path):
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict):
            raise ValueError("it holds no JSON object")
        return content


def read_plan(config_file: Path, find: Callable[[str], Path | None]) -> QuantPlan | None:
    """`find` gives the checkpoint's other files."""
    config, modelopt_file = read_json(config_file), find(modelopt.FILE)
    text = config.get("text_config") or config
    inline = config.get("quantization_config") or config.get("compression_config") or text.get("quantization_config")
    layers = text.get("num_hidden_layers") or text.get("n_layer")
    if modelopt_file is not None:
        plan = _modelopt_plan(modelopt_file, inline, config_file, layers)
    elif inline:
        with _reading(config_file):
            plan = _inline_plan(inline, str(config_file), layers)
    elif older := next(filter(None, map(find, gptq.FILES)), None):
        settings = {"quant_method": gptq.FILES[older.name]} | read_json(older)
        with _reading(older):
            plan = _inline_plan(settings, str(older), layers)
    else:
        return None
    with _reading(config_file):
        stamp = config.get(STAMP, {"version": STAMP_VERSION})
        if stamp["version"] != STAMP_VERSION:
            raise ValueError(f"it has version {stamp['version']}, not {STAMP_VERSION}; upgrade this package")
        if (ours := stamp.get("kv_cache_dtype")) is None:
            return plan
        if plan.kv_cache not in (None, choose("kv_cache_dtype", ours, FORMATS).name):
            raise ValueError(f"its {STAMP} makes the KV cache {ours}, but {plan.source} makes it {plan.kv_cache}")
        if (recipe := stamp.get("kv_cache_recipe")) not in (None, STAMP_RECIPE):
            raise ValueError(f"its kv_cache_recipe is {recipe!r}, but must be {STAMP_RECIPE!r} or absent")
    return replace(plan, kv_cache=ours, kv_recipe=recipe)


def _modelopt_plan(file: Path, inline: Any, config_file: Path, layers: int | None) -> QuantPlan:
    content = read_json(file)
    with _reading(file):
        settings = modelopt.settings_in(content)
    with _reading(config_file):
        method = _method(inline or {})
        twin = modelopt.settings_in(inline) if inline and method == "modelopt" else {"quant_method": method}
    for name, value in {"quant_method": "modelopt", **settings}.items():
        if twin.get(name, value) != value:
            raise CheckpointError(
                f"{file} and {config_file} disagree on {name}: {value!r} against {twin[name]!r}; "
                "make them agree with the weights, or remove the one that is wrong"
            )
    with _reading(file):
        return modelopt.read_plan(twin | settings, str(file), layers)


def _method(config: Mapping[str, Any]) -> str:
    method = str(config.get("quant_method", "modelopt"))
    return "modelopt" if method.startswith("modelopt") else method


def _inline_plan(config: Mapping[str, Any], source: str, layers: int | None) -> QuantPlan:
    method = _method(config)
    if method in _READERS:
        return _READERS[method](config, source)
    if method != "modelopt":
        raise ValueError(
            f"quant_method is {method!r} but must be one of: modelopt, {', '.join(_READERS)}; "
            "use the unquantized model, which trtllm-quantize can convert"
        )
    return modelopt.read_plan(modelopt.settings_in(config), source, layers)
