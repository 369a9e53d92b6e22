"""The YAML file of `LLM` keywords that the commands take."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from tensorrt_llm.logger import logger


class _Loader(yaml.SafeLoader):
    """By itself PyYAML keeps the last of two equal keys, and so drops a whole section without a word."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in names[:index]:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


def read_options(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            options = yaml.load(file, _Loader)
    except (OSError, yaml.YAMLError) as error:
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
    return options


def overlaid(options: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A nested config keeps the fields that are not overridden."""
    merged = dict(options)
    for name, value in overrides.items():
        both = isinstance(value, Mapping) and isinstance(merged.get(name), Mapping)
        merged[name] = overlaid(merged[name], value) if both else value
    return merged
