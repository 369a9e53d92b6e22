"""The adapters that are on the device, in every layer that one may change."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from tensorrt_llm._torch.models.decoder import Decoder
from tensorrt_llm._torch.modules.lora import LoraSite, Matrices, linears_of
from tensorrt_llm._torch.modules.mixers.interface import Adapt
from tensorrt_llm.config.lora import LoraConfig

_PROBE_TOKENS = 5


class LoraSlots:
    def __init__(self, decoder: Decoder, config: LoraConfig, run_probe: Callable[[int, Adapt], object]) -> None:
        """`run_probe` runs so many tokens, and wants no logits for most.

        An adapter may change the layers that it shows to run on every token. Others are folded into something else.
        """
        linears, targets = linears_of(decoder.model), config.targets
        for site, linear in enumerate(linears):
            linear.lora_site = site
        inputs: dict[int, Tensor] = {}
        run_probe(_PROBE_TOKENS, lambda site, _, x: inputs.__setitem__(site, x))
        self._cuts, self._sites = decoder.cuts, {}
        self.layers: set[str] = set()
        for site, (linear, parts) in enumerate(linears.items()):
            names = {x for x in parts if ".experts." not in x and (not targets or x.rpartition(".")[2] in targets)}
            if names and (x := inputs.get(site, torch.empty(0))).numel() == _PROBE_TOKENS * linear.in_features:
                self._sites[site] = LoraSite(linear.in_features, parts, config.slots, config.max_lora_rank, x)
                self.layers |= names

    def load(self, slot: int, matrices: Matrices) -> None:
        for site in self._sites.values():
            site.load(slot, matrices, self._cuts)

    def for_tokens(self, slots: Tensor) -> Adapt:
        return partial(self._add, slots)

    def _add(self, slots: Tensor, site: int, out: Tensor, x: Tensor) -> None:
        if site in self._sites:
            self._sites[site].add(out, x, slots)
