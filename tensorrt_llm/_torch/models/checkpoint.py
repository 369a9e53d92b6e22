"""A model's folder or hub repository: its configs, and the way to its other files."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers import AutoConfig
from transformers.utils.hub import cached_file

from tensorrt_llm._torch.models.architectures import check_architecture
from tensorrt_llm.config.llm_args import LlmArgs
from tensorrt_llm.errors import CheckpointError
from tensorrt_llm.quantization.checkpoint import modelopt
from tensorrt_llm.quantization.checkpoint.configs import read_json, read_plan
from tensorrt_llm.quantization.checkpoint.plan import QuantPlan
from tensorrt_llm.quantization.checkpoint.shards import INDEX_FILE, SINGLE_FILE, Shards

_ADAPTER_FILE = "adapter_config.json"


@contextmanager
def reading(what: str, source: object, remedy: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except (OSError, ValueError, SafetensorError) as error:
        raise ValueError(f"cannot load the {what} of {source!r}; {remedy}. The cause: {error}") from error


def source_of(name: str | Path) -> str:
    return str(Path(name).expanduser()) if str(name).startswith("~") else str(name)


def _find(source: str, revision: str | None, name: str) -> Path | None:
    found = cached_file(
        source,
        name,
        revision=revision,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    return Path(found) if found else None


@dataclass(frozen=True)
class Checkpoint:
    source: str
    revision: str | None
    config_file: Path
    config: Any  # Without its quantization, which transformers must not act on.
    plan: QuantPlan | None

    def find(self, name: str) -> Path | None:
        return _find(self.source, self.revision, name)

    def open_shards(self) -> Shards:
        if single := self.find(SINGLE_FILE):
            return Shards([single])
        index_file = self.find(INDEX_FILE)
        index = read_json(index_file).get("weight_map") if index_file else None
        if not isinstance(index, dict):
            raise CheckpointError(f"{self.source} has neither {SINGLE_FILE} nor an {INDEX_FILE} with a weight_map")
        paths = []
        for file, tensor in {str(file): tensor for tensor, file in index.items()}.items():
            if Path(file).name != file or (path := self.find(file)) is None:
                raise CheckpointError(f"{self.source} lacks the file {file}, which holds the tensor {tensor}")
            paths.append(path)
        return Shards(paths, index)


def open_checkpoint(args: LlmArgs) -> Checkpoint:
    """Of a model that we can serve, as far as its configs tell. It fetches no weights."""
    source = source_of(args.model)
    remedy = "give a Hugging Face model id, or a folder with config.json and the weights"
    if not Path(source).is_dir() and (Path(source).is_absolute() or source.startswith(".") or Path(source).exists()):
        raise ValueError(f"the model {args.model!r} is not a folder; {remedy}")
    with reading("config", args.model, remedy):
        if _find(source, args.revision, _ADAPTER_FILE):
            raise CheckpointError(
                f"{args.model} holds an adapter ({_ADAPTER_FILE}), and adapters are not supported; merge it into its "
                "base model with PEFT's merge_and_unload(), or remove that file to use the base weights alone"
            )
        if not _find(source, args.revision, "config.json") and _find(source, args.revision, "model_index.json"):
            raise ValueError("it is a diffusion model, and only causal language models are supported")
        config = AutoConfig.from_pretrained(source, revision=args.revision, trust_remote_code=args.trust_remote_code)
        config_file, modelopt_file = (_find(source, args.revision, name) for name in ("config.json", modelopt.FILE))
        if config_file is None:
            raise ValueError("it has no config.json")
    check_architecture(config, args.trust_remote_code)
    plan = read_plan(config_file, modelopt_file)
    if plan is not None:
        config = deepcopy(config)
        vars(config).pop("quantization_config", None)
    return Checkpoint(source, args.revision, config_file, config, plan)
