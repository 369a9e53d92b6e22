"""A model's checkpoint: its configs, and which of its files hold the weights."""

from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, GenerationConfig
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from tensorrt_llm._torch.loading.architectures import build_model, check_architecture, check_task
from tensorrt_llm._torch.loading.repository import Repository, open_repository, reading, source_of
from tensorrt_llm._torch.models.text_model import text_config
from tensorrt_llm.config.llm_args import LlmArgs
from tensorrt_llm.errors import CheckpointError
from tensorrt_llm.quantization.checkpoint.configs import read_json, read_plan
from tensorrt_llm.quantization.checkpoint.plan import QuantPlan
from tensorrt_llm.quantization.checkpoint.shards import INDEX_FILE, SINGLE_FILE, Shards

ADAPTER_FILE = "adapter_config.json"
_PICKLED_FILE = "pytorch_model.bin"
_INDEX_SUFFIX = ".index.json"
_PARALLEL_DOWNLOADS = 8


class HoldsAdapter(CheckpointError):
    def __init__(self, files: Repository) -> None:
        super().__init__(
            f"{files.source} holds an adapter ({ADAPTER_FILE}), where a whole model is needed; merge it into its "
            "base model with PEFT's merge_and_unload(), or remove that file to use the base weights alone"
        )
        self.files = files


@dataclass(frozen=True, kw_only=True)
class Checkpoint(Repository):
    config_file: Path
    config: Any  # Without its quantization, which transformers must not act on.
    plan: QuantPlan | None

    @property
    def text_config(self) -> Any:
        return text_config(self.config)

    @property
    def is_packed(self) -> bool:
        """Whether we read its matrices ourselves."""
        return bool(self.plan and self.plan.quant_config.quant_algo)

    def skeleton(self, **options: Any) -> Any:
        """The model without weights. `options` are those of `from_config`."""
        try:
            with torch.device("meta"):
                return build_model(deepcopy(self.config), **options)
        except KeyError as error:  # Such as an activation's name, or a type of RoPE.
            if error.args == (options.get("attn_implementation"),):  # That name is the caller's, not the file's.
                raise
            raise CheckpointError(
                f"transformers cannot build the model of {self.config_file}, for the name {error}; check that file"
            ) from error

    def generation_config(self) -> GenerationConfig | None:
        if (file := self.find("generation_config.json")) is None:
            return None
        with reading("generation config", self.source, f"correct {file}"):
            try:
                config: GenerationConfig = GenerationConfig.from_pretrained(file.parent)
            except TypeError as error:
                raise ValueError(f"a value is of the wrong type, such as a number in quotes ({error})") from error
            ends = config.eos_token_id
            if any(isinstance(each, str) for each in (ends if isinstance(ends, list) else [ends])):
                raise ValueError(f"eos_token_id is {ends!r} but must be token ids, without quotes")
        return config

    def open_shards(self) -> Shards:
        named = getattr(self.config, "transformers_weights", None)
        candidates = [named.removesuffix(_INDEX_SUFFIX)] if named else [SINGLE_FILE, _PICKLED_FILE]
        for single in candidates:
            if shards := self._open(single, single + _INDEX_SUFFIX):
                return shards
        raise CheckpointError(f"{self.source} has no weights: neither {named or SINGLE_FILE} nor {INDEX_FILE}")

    def _open(self, single: str, index_name: str) -> Shards | None:
        """Saving into a folder again leaves the earlier single file, or the earlier index, beside the new files."""
        index_file = self.find(index_name)
        index = read_json(index_file).get("weight_map") if index_file else {}
        if not isinstance(index, dict) or not all(isinstance(each, str) for each in index.values()):
            raise CheckpointError(f"{index_file} has no weight_map of tensors to files; download the checkpoint again")
        if not self.has(single):
            return self._indexed(index) if index else None
        if not any(self.has(file) for file in set(index.values()) - {single}):
            return Shards([self._file(single)])
        shards = self._indexed(index)
        if single not in index.values() and not shards.equals(Shards([self._file(single)])):
            raise CheckpointError(
                f"{self.source} holds two sets of weights that differ: {single}, and the shards of {index_name}; "
                "remove the older set"
            )
        return shards

    def _indexed(self, index: dict[str, str]) -> Shards:
        files = {file: tensor for tensor, file in index.items()}
        for file, tensor in files.items():
            if not self.has(file):
                raise CheckpointError(f"{self.source} lacks the file {file}, which holds the tensor {tensor}")
        with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as threads:
            paths = dict(zip(files, threads.map(self._file, files), strict=True))
        return Shards(paths.values(), {tensor: paths[file] for tensor, file in index.items()})

    def _file(self, name: str) -> Path:
        if Path(name).is_absolute() or ".." in Path(name).parts or (path := self.find(name)) is None:
            raise CheckpointError(f"{self.source} names {name} for its weights, which is not a file inside it")
        return path


def open_checkpoint(args: LlmArgs, beside_adapter: bool = False) -> Checkpoint:
    """Of a model that we can serve, as far as its configs tell. It fetches no weights."""
    source = source_of(args.model)
    remedy = "give a Hugging Face model id, a folder with config.json and the weights, or a .gguf file"
    if not Path(source).is_dir() and (Path(source).is_absolute() or source.startswith(".") or Path(source).exists()):
        raise ValueError(f"the model {args.model!r} is not a folder; {remedy}")
    with reading("config", args.model, remedy):
        files = open_repository(source, args.revision, "config.json")
        if files.has(ADAPTER_FILE) and not beside_adapter:
            raise HoldsAdapter(files)
        if (config_file := files.find("config.json")) is None:
            if files.has("model_index.json"):
                raise ValueError("it is a diffusion model, and only causal language models are supported")
            if found := sorted(name for name in files.names() if name.endswith(".gguf")):
                raise ValueError(f"it has GGUF files, such as {found[0]}; add a colon and a type's name, as in :Q4_K_M")
            raise ValueError("it has no config.json")
        config = AutoConfig.from_pretrained(source, revision=files.revision, trust_remote_code=args.trust_remote_code)
        if args.trust_remote_code and (code := getattr(config, "auto_map", {}).get("AutoModelForCausalLM")):
            # `from_config` would fetch the model's code from the newest commit, so point it at this one's files.
            get_class_from_dynamic_module(code, source, revision=files.revision)
            config.name_or_path = str(files.folder)
    check_architecture(config, args.trust_remote_code)
    check_task(config)
    plan = read_plan(config_file, files.find)
    for each in (config, text_config(config)):
        vars(each).pop("quantization_config", None)
    return Checkpoint(**vars(files), config_file=config_file, config=config, plan=plan)
