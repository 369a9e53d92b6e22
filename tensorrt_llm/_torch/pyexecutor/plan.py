"""One step, as the scheduler describes it to the runner."""

from array import array
from collections.abc import Sequence
from itertools import repeat
from typing import Protocol

import torch
from safetensors.torch import load, save
from torch import Tensor

from tensorrt_llm._torch.kv_cache.allocation import UP_TO_DATE, Allocation
from tensorrt_llm._torch.modules.lora import Matrices
from tensorrt_llm._torch.pyexecutor.images import PromptImages
from tensorrt_llm.quantization.recipes import EXACT_FIRST, EXACT_RECENT

_HEADER = 3  # Numbers before the arrays' lengths in a packed plan.


def sampled_token(table_row: int) -> int:
    """Stands in `token_ids` for the token last sampled for that row's sequence, which is still on the device."""
    return -1 - table_row


class StepPlan:
    """It is refilled for each step. The runner keeps the block tables, so a plan carries only their changes.

    A running sequence has one row of those tables for each group of layers: its ring's pages, and then its blocks.
    """

    def __init__(self, exact_first: int = EXACT_FIRST, exact_recent: int = EXACT_RECENT) -> None:
        self._exact_first, self._exact_recent = exact_first, exact_recent
        # For each token.
        self.token_ids, self.positions = array("i"), array("i")
        self.logit_rows = array("i")  # The tokens whose logits are wanted.
        self.adapter_slots = array("i")  # If the engine has any.
        # For each token of an image: its row, and with mRoPE its positions on the other two axes.
        self.image_rows, self.heights, self.widths = array("i"), array("i"), array("i")
        self.features: list[Tensor] = []  # Of those rows, in pieces.
        self.new_adapters: dict[int, Matrices] = {}  # To be put in these slots first.
        self.bidirectional = array("i")  # The sequences whose new tokens see each other.
        # For each sequence.
        self.table_rows = array("i")
        self.sequences = array("i")  # Five numbers, as in `BatchTables.sequences`.
        # If the model has recurrent layers: first token, new tokens, past, state slot, accepted drafts, new drafts.
        self.recurrent = array("i")
        # For each changed entry of the tables.
        self.groups, self.rows, self.columns, self.pages = array("i"), array("i"), array("i"), array("i")
        self.arrays = (
            *(self.token_ids, self.positions, self.logit_rows, self.table_rows, self.sequences, self.recurrent),
            *(self.groups, self.rows, self.columns, self.pages),
            *(self.adapter_slots, self.image_rows, self.heights, self.widths, self.bidirectional),
        )
        self.clear()

    def clear(self) -> None:
        for each in self.arrays:
            del each[:]
        self.features, self.new_adapters = [], {}
        self.longest = 0  # Of the sequences, with their new tokens.
        self.is_decode = True  # Only `add_decode` has been called.
        self.has_sampled_tokens = False

    def add(
        self, allocation: Allocation, table_row: int, token_ids: Sequence[int], logits: int, shift: int = 0
    ) -> None:
        """The tokens that the sequence has just reserved. Those of its last `logits` tokens are wanted."""
        self._add_sequence(allocation, table_row, len(token_ids))
        self.token_ids.extend(token_ids)
        self.positions.extend(range(allocation.scheduled - len(token_ids) + shift, allocation.scheduled + shift))
        self.logit_rows.extend(range(len(self.token_ids) - logits, len(self.token_ids)))
        self.is_decode = False

    def add_decode(self, allocation: Allocation, table_row: int, token_id: int, shift: int = 0) -> None:
        """`add`, for one token and its logits. Its position is `shift` beyond its index."""
        self._add_sequence(allocation, table_row, 1)
        self.logit_rows.append(len(self.token_ids))
        self.token_ids.append(token_id)
        self.positions.append(allocation.scheduled - 1 + shift)
        if token_id < 0:
            self.has_sampled_tokens = True

    def add_images(self, images: PromptImages, start: int, tokens: int) -> None:
        """For the tokens that `add` has just taken, which begin at that index of their sequence."""
        offset, axes = len(self.token_ids) - tokens - start, images.positions
        if axes is not None:
            own = axes[0, start : start + tokens].tolist()
            own += range(start + len(own) + images.shift, start + tokens + images.shift)
            self.positions[-tokens:] = array("i", own)
        for first, features in images.within(start, start + tokens):
            rows = range(offset + first, offset + first + len(features))
            self.token_ids[rows.start : rows.stop] = array("i", [images.filler]) * len(rows)
            self.image_rows.extend(rows)
            self.features.append(features)
            if axes is not None:
                self.heights.extend(axes[1, first : first + len(rows)].tolist())
                self.widths.extend(axes[2, first : first + len(rows)].tolist())
        if images.next_cut(start)[1]:
            self.bidirectional.append(len(self.table_rows) - 1)

    def _add_sequence(self, allocation: Allocation, table_row: int, tokens: int) -> None:
        start, end = len(self.token_ids), allocation.scheduled
        exact, most = end - tokens - allocation.exact_from, self._exact_recent
        self.table_rows.append(table_row)
        self.sequences.fromlist([start, tokens, end - tokens, self._exact_first, exact if exact < most else most])
        if end > self.longest:
            self.longest = end
        if allocation.state:
            accepted = allocation.accepted_drafts if len(allocation.steps) == 1 else 0  # Or an earlier step took them.
            self.recurrent.fromlist([start, tokens, end - tokens, allocation.state[0], accepted, allocation.drafts])
        if allocation.stale_from != UP_TO_DATE:
            self._add_table_changes(allocation, table_row)

    def _add_table_changes(self, allocation: Allocation, table_row: int) -> None:
        first, allocation.stale_from = allocation.stale_from, UP_TO_DATE
        for group, (ring, blocks) in enumerate(zip(allocation.rings, allocation.blocks, strict=True)):
            pages = blocks[first:] if first else ring + blocks
            self.groups.extend(repeat(group, len(pages)))
            self.rows.extend(repeat(table_row, len(pages)))
            self.columns.extend(range(len(ring) + len(blocks) - len(pages), len(ring) + len(blocks)))
            self.pages.extend(pages)

    def pack(self) -> Tensor:
        """All of it as one int32 tensor, for the device and the other ranks. `split` gives the arrays' parts."""
        packed = array("i", (self.longest, self.is_decode, self.has_sampled_tokens, *map(len, self.arrays)))
        for each in self.arrays:
            packed += each
        return torch.frombuffer(packed, dtype=torch.int32)

    def split(self, packed: Tensor) -> Sequence[Tensor]:
        parts: Sequence[Tensor] = packed.split_with_sizes([_HEADER + len(self.arrays), *map(len, self.arrays)])
        return parts[1:]

    def unpack(self, packed: Tensor) -> None:
        numbers, at = packed.tolist(), _HEADER + len(self.arrays)
        self.longest, self.is_decode, self.has_sampled_tokens = numbers[0], bool(numbers[1]), bool(numbers[2])
        for each, length in zip(self.arrays, numbers[_HEADER:at], strict=True):
            each[:] = array("i", numbers[at : at + length])
            at += length

    def pack_floats(self) -> bytes:
        """The features and the new adapters, for the other ranks. Most steps have none."""
        tensors = {"features": torch.cat(self.features)} if self.features else {}
        for slot, matrices in self.new_adapters.items():
            tensors |= {f"{slot} {name} {side}": pair[side] for name, pair in matrices.items() for side in range(2)}
        return save({name: x.contiguous() for name, x in tensors.items()}) if tensors else b""

    def unpack_floats(self, packed: bytes) -> None:
        tensors = load(packed) if packed else {}
        self.features = [tensors.pop("features")] if "features" in tensors else []
        layers = {tuple(key.split()[:2]) for key in tensors}
        self.new_adapters = {
            int(slot): {x: (tensors[f"{slot} {x} 0"], tensors[f"{slot} {x} 1"]) for own, x in layers if own == slot}
            for slot in {slot for slot, _ in layers}
        }


class Runner(Protocol):
    """What the executor needs of the device."""

    @property
    def failure(self) -> str | None:
        """Why it can run no more steps. With several ranks, that can come about between two."""

    def run(self, plan: StepPlan) -> Tensor:
        """Launches the step. Returns float32 logits [logit_rows, vocab], which the next step may overwrite."""

    def keep_sampled(self, table_rows: list[int], token_ids: Tensor) -> None:
        """For the next plan's `sampled_token`s."""

    def release_capture(self) -> None:
        """Later steps run eagerly. NCCL can neither abort nor shut down while a CUDA graph that uses it is alive."""
