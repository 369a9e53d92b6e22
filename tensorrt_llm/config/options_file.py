"""The YAML file of `LLM` keywords that the commands take."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from tensorrt_llm.logger import logger

_AMBIGUOUS_NUMBER = re.compile(r"0\d+|[1-9]\d{0,2}\.000")  # YAML reads 0512 as 330, in octal, and 8.000 as 8.


class _Loader(yaml.SafeLoader):
    """Refuses what PyYAML would silently read otherwise than it was meant."""

    def construct_scalar(self, node: yaml.ScalarNode | yaml.MappingNode) -> Any:
        if node.tag.endswith((":int", ":float")) and _AMBIGUOUS_NUMBER.fullmatch(node.value):
            problem = f"{node.value} is ambiguous; write a number with no leading zero or thousands separator"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
        return super().construct_scalar(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """PyYAML keeps the last of two equal keys, and so drops a whole section."""
        names = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in names[:index]:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


def read_options(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            options = yaml.load(file, _Loader)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise ValueError(f"cannot read the options file {path}: {error}") from error
    if not isinstance(options, dict | None):
        raise ValueError(
            f"the options file {path} must hold lines of `name: value`, but holds a {type(options).__name__}"
        )
    options = options or {}
    if options.pop("return_perf_metrics", None) is not None:
        logger.info("return_perf_metrics has no effect here: the server always keeps its Prometheus metrics")
    if options.get("kv_cache_config", {}) is None:  # A heading with nothing under it.
        del options["kv_cache_config"]
    if (fraction := options.pop("kv_cache_free_gpu_memory_fraction", None)) is not None:
        return overlaid({"kv_cache_config": {"free_gpu_memory_fraction": fraction}}, options)
    return dict(options)


def overlaid(options: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A nested config keeps the fields that are not overridden."""
    merged = dict(options)
    for name, value in overrides.items():
        both = isinstance(value, Mapping) and isinstance(merged.get(name), Mapping)
        merged[name] = overlaid(merged[name], value) if both else value
    return merged
