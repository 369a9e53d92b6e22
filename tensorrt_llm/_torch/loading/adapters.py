"""The adapters that an engine's requests name. They are read once, and kept in main memory."""

import os
import threading
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

from tensorrt_llm._torch.loading.checkpoint import ADAPTER_FILE
from tensorrt_llm._torch.loading.model import Model
from tensorrt_llm._torch.loading.peft import WEIGHT_FILES, AdapterReader, read_settings
from tensorrt_llm._torch.loading.repository import Repository, open_repository, reading, source_of
from tensorrt_llm._torch.modules.lora import Adapter
from tensorrt_llm.config.llm_args import LlmArgs
from tensorrt_llm.config.lora import LoraConfig, LoRARequest

_KEPT_FOR_EACH_SLOT = 4


def with_lora_config(args: LlmArgs, model: Model) -> LlmArgs:
    """For `enable_lora`, and for a model that is itself an adapter."""
    if args.lora_config or not (args.enable_lora or model.adapter):
        return args
    rank = read_settings(model.adapter)["largest_rank"] if model.adapter else 0
    config = (
        LoraConfig(max_lora_rank=max(rank, 64)) if args.enable_lora else LoraConfig(max_lora_rank=rank, max_loras=1)
    )
    return args.frozen_copy(lora_config=config)


class Adapters:
    """Any thread may use it."""

    def __init__(self, model: Model, args: LlmArgs, layers: set[str]) -> None:
        """`layers` are those that the runner can adapt."""
        assert args.lora_config
        self._config, self._layers = args.lora_config, layers
        self._reader = AdapterReader(
            model.checkpoint.skeleton(trust_remote_code=args.trust_remote_code), model.decoder.dtype
        )
        self._lock = threading.Lock()
        self._paths: dict[int, str] = {}
        self._on_hub: dict[str, Repository] = {}
        kept = self._config.max_cpu_loras or max(_KEPT_FOR_EACH_SLOT * self._config.slots, len(self._config.lora_dir))
        self._read_once: Callable[[Repository, object], Adapter] = lru_cache(kept)(lambda files, _: self._read(files))
        self.default = self._read(model.adapter) if model.adapter else None
        for path in self._config.lora_dir:
            self.at(path)

    def of(self, request: LoRARequest) -> Adapter:
        path = os.fspath(request.lora_path) or self._paths.get(request.lora_int_id)
        if not path:
            raise ValueError(f"no earlier request has given adapter {request.lora_int_id} a lora_path; give one")
        adapter = self.at(path)
        self._paths[request.lora_int_id] = path
        return adapter

    def at(self, path: str) -> Adapter:
        """A folder whose files have changed is read again."""
        files = self._on_hub.get(source := source_of(path))
        if files is None:
            with reading("adapter", path, f"give a folder with {ADAPTER_FILE}, or a Hugging Face model id"):
                if not Path(source).is_dir() and (Path(source).is_absolute() or source.startswith(".")):
                    raise ValueError("there is no such folder")
                files = open_repository(source, None, ADAPTER_FILE)
            self._on_hub |= {source: files} if files.revision else {}
        own = [] if files.revision else filter(None, map(files.find, (ADAPTER_FILE, *WEIGHT_FILES)))
        with self._lock:
            return self._read_once(files, tuple((x.st_ctime_ns, x.st_size) for x in map(os.stat, own)))

    def _read(self, files: Repository) -> Adapter:
        adapter, most = self._reader.read(files), self._config.max_lora_rank
        if (rank := max(len(a) for a, _ in adapter.matrices.values())) > most:
            raise ValueError(f"the adapter {files.source!r} has rank {rank} but max_lora_rank is {most}; raise that")
        if others := sorted(adapter.matrices.keys() - self._layers):
            remedy = "add it to lora_target_modules, or " * bool(self._config.targets)
            raise ValueError(
                f"the adapter {files.source!r} changes {others[0]}, which this engine cannot adapt; "
                f"{remedy}merge it with PEFT's merge_and_unload()"
            )
        return adapter
