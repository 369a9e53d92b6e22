"""The weights of a model that vLLM has loaded, unfused, under transformers' names and in its model."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from tensorrt_llm._torch.loading.names import Names
from tensorrt_llm._torch.models.matrices import are_experts, expert_parameters
from tensorrt_llm.errors import UnsupportedError
from tensorrt_llm.exporter.layers import block_of
from tensorrt_llm.integrations.vllm.decoder import matrix_of_linear
from tensorrt_llm.quantization.config import FUSED_PARTS


def mismatch(config: Any, cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"vLLM's {config.model_type} cannot be turned back into a checkpoint: {cause}; leave out enable_vllm_loading"
    )


class Twin:
    """transformers' model on the same memory as vLLM's."""

    def __init__(self, theirs: Any, config: Any, dtype: torch.dtype, trust_remote_code: bool) -> None:
        with torch.device("meta"):
            self.model = AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=trust_remote_code)
        self.modules: dict[str, Any] = {}  # vLLM's module for each of this model's that has parameters.
        self._names, self._state = Names(self.model), dict[str, Tensor]()
        self._wanted = dict(self.model.named_parameters(remove_duplicate=False))
        unnamed = [each for each in self._tensors(theirs) if not self._take(self._names.parameter(each[0]), *each[1:])]
        for name, tensor, module in unnamed:  # Such as routers. The block and the shape tell which each is.
            alike = [each for each in self._missing() if _block(each) == _block(name) and self._fits(each, tensor)]
            self._take(alike[0] if len(alike) == 1 else None, tensor, module)
        if missing := self._missing():
            raise mismatch(config, f"nothing in it stands for {missing[0]}")
        self.model.load_state_dict(self._state, strict=False, assign=True)
        self.model.tie_weights()
        self._make_buffers(next(theirs.parameters()).device)
        self.model.eval().requires_grad_(False)

    def _missing(self) -> list[str]:
        return [name for name, _ in self.model.named_parameters() if name not in self._state]

    def _fits(self, name: str, tensor: Tensor) -> bool:
        return bool(self._wanted[name].shape == tensor.shape)

    def _take(self, name: str | None, tensor: Tensor, module: Any) -> bool:
        if name is None or name not in self._wanted:
            return False
        owner = name.rpartition(".")[0]
        ours = self.model.get_submodule(owner)
        is_turned = (type(ours) is Conv1D and tensor.ndim == 2) or (are_experts(ours) and ours.is_transposed)
        tensor = tensor.mT if is_turned else tensor
        if self._fits(name, tensor):
            self._state[name], self.modules[owner] = tensor.as_subclass(Tensor).to(self._wanted[name].dtype), module
        return name in self._state

    def _tensors(self, theirs: Any) -> Iterator[tuple[str, Tensor, Any]]:
        experts = {_block(name): name for name, each in self.model.named_modules() if are_experts(each)}
        for their_name, module in theirs.named_modules():
            # Where vLLM wraps transformers' class, it calls the base model "model", whatever the family calls it.
            name = re.sub(r"^model\b", self.model.base_model_prefix, their_name)
            if isinstance(module, RoutedExperts) and (ours := experts.get(_block(name))):
                parameters = expert_parameters(self.model.get_submodule(ours))
                for parameter, tensor in zip(parameters, (module.w13_weight, module.w2_weight), strict=True):
                    self._take(f"{ours}.{parameter}", tensor.data, module)
                continue
            tensors = {part: each.data for part, each in module.named_parameters(recurse=False)}
            if isinstance(module, VocabParallelEmbedding):
                tensors = {part: each[: module.org_vocab_size] for part, each in tensors.items()}
            if isinstance(module, LinearBase) and not module.weight.numel():
                tensors["weight"] = matrix_of_linear(module).contiguous()
            parent, _, leaf = name.rpartition(".")
            for part, tensor in tensors.items():
                if leaf in FUSED_PARTS and not self._names.parameter(f"{name}.{part}"):
                    for own, rows in zip(FUSED_PARTS[leaf], tensor.split(module.output_sizes), strict=True):
                        yield f"{parent}.{own}.{part}", rows, module
                else:
                    yield f"{name}.{part}", tensor, module

    def _make_buffers(self, device: torch.device) -> None:
        """Those that no checkpoint holds, such as RoPE's frequencies. transformers' loader fills them this way too."""
        for module in self.model.modules():
            if module._non_persistent_buffers_set:
                for name in module._non_persistent_buffers_set:
                    module._buffers[name] = torch.zeros_like(module._buffers[name], device=device)
                for parameter in module.parameters():
                    parameter._is_hf_initialized = True
                self.model._init_weights(module)


def _block(name: str) -> str:
    return block_of(f"{name}.").rpartition(".")[2]
