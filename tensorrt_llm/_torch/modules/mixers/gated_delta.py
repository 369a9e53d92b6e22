"""Gated DeltaNet on packed tokens, in place of Qwen3-Next's own module."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from tensorrt_llm._torch.kernels.reference.gated_delta import DeltaShape, gated_delta
from tensorrt_llm._torch.modules.mixers.interface import recur


class GatedDeltaNet(nn.Module):
    """It keeps the names of the original's projections and parameters, by which checkpoints know them."""

    def __init__(self, original: Any, layer: int) -> None:
        super().__init__()
        self.layer = layer  # Among the recurrent ones.
        heads, dims = (original.num_k_heads, original.num_v_heads), (original.head_k_dim, original.head_v_dim)
        self.shape = DeltaShape(*heads, *dims, original.conv_kernel_size)
        self.in_proj_qkvz, self.in_proj_ba = original.in_proj_qkvz, original.in_proj_ba
        self.conv1d, self.norm, self.out_proj = original.conv1d, original.norm, original.out_proj
        self.A_log, self.dt_bias = original.A_log, original.dt_bias

    def state_bytes(self, max_drafts: int) -> int:
        return self.shape.state_bytes(max_drafts)

    def forward(self, hidden_states: Tensor, **_: object) -> Tensor:
        """[..., tokens, hidden] -> the same."""
        shape, x = self.shape, hidden_states.flatten(0, -2)
        values = shape.value_heads // shape.key_heads * shape.value_dim
        # Both projections give their outputs key head by key head.
        by_head = self.in_proj_qkvz(x).unflatten(1, (shape.key_heads, -1))
        q, k, v, z = (each.flatten(1) for each in by_head.split([shape.key_dim, shape.key_dim, values, values], 2))
        b, a = (each.flatten(1) for each in self.in_proj_ba(x).float().unflatten(1, (shape.key_heads, -1)).chunk(2, 2))
        log_decay = -self.A_log.float().exp() * functional.softplus(a + self.dt_bias)
        mixed = recur(torch.cat([q, k, v, log_decay, b.sigmoid()], 1), self.layer, z.shape[1]).to(x.dtype)
        gated = self.norm(mixed.view(-1, shape.value_dim), z.reshape(-1, shape.value_dim))
        out: Tensor = self.out_proj(gated.view(mixed.shape))
        return out.view(hidden_states.shape)

    def scan(self, x: Tensor, states: Tensor, table: Tensor, max_drafts: int = 0) -> Tensor:
        """The part that keeps state, which `Mixers.recur` runs. The arguments are those of `gated_delta`."""
        return gated_delta(x, self.conv1d.weight[:, 0].T.float(), self.shape, states, table, max_drafts)

    def scan_each_token_alone(self, x: Tensor) -> Tensor:
        return self.scan(x, self.new_states(len(x)), table_of_equal_sequences(len(x), 1, 0))

    def new_states(self, sequences: int) -> Tensor:
        """For a caller that has no cache."""
        return torch.empty(sequences, self.state_bytes(0), dtype=torch.uint8, device=self.A_log.device)


def table_of_equal_sequences(sequences: int, tokens: int, past: int) -> Tensor:
    """For `scan`, when each sequence has that many new tokens and sequence i has slot i."""
    return torch.tensor([[index * tokens, tokens, past, index, 0, 0] for index in range(sequences)], device="cpu")


# The recurrent layers that we serve, by the name of transformers' class.
RECURRENT_LAYERS = {"Qwen3NextGatedDeltaNet": GatedDeltaNet}
