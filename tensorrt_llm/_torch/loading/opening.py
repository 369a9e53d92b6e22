"""What the `model` argument names: a checkpoint, a GGUF file, or an adapter and its base."""

from tensorrt_llm._torch.loading.checkpoint import ADAPTER_FILE, Checkpoint, HoldsAdapter, open_checkpoint
from tensorrt_llm._torch.loading.gguf.checkpoint import open_gguf
from tensorrt_llm._torch.loading.gguf.files import names_gguf
from tensorrt_llm._torch.loading.peft import read_settings
from tensorrt_llm._torch.loading.repository import Repository, reading
from tensorrt_llm.config.llm_args import LlmArgs


def open_model(args: LlmArgs) -> tuple[Checkpoint, Repository | None]:
    if names_gguf(args.model):
        return open_gguf(args), None
    try:
        return open_checkpoint(args), None
    except HoldsAdapter as found:
        adapter = found.files
    settings = read_settings(adapter)
    if adapter.has("config.json") and any(name.startswith(("model", "pytorch_model")) for name in adapter.names()):
        return open_checkpoint(args, beside_adapter=True), adapter
    with reading("base model", args.model, f"correct base_model_name_or_path in its {ADAPTER_FILE}"):
        if not isinstance(base := settings.get("base_model_name_or_path"), str) or not base:
            raise ValueError("it names none")
        return open_checkpoint(args.frozen_copy(model=base, revision=settings.get("revision"))), adapter
