"""Rounds a tensor to a format and back. It needs no vLLM."""

from functools import cache

import torch
from torch import Tensor, nn

from tensorrt_llm.integrations.vllm.fakequant.presets import Rule
from tensorrt_llm.quantization.formats import FORMATS
from tensorrt_llm.quantization.recipes import flat_orthogonal
from tensorrt_llm.quantization.weights.formats import E4M3_SCALES, E8M0_SCALES, WeightFormat, scale_values
from tensorrt_llm.quantization.weights.packed import in_groups
from tensorrt_llm.quantization.weights.rounding import nearest_scales, tensor_scale


class Quantizer(nn.Module):
    """It watches what passes until `finish` gives it an amax, and then rounds, in blocks along the last axis."""

    def __init__(self, rule: Rule) -> None:
        super().__init__()
        self.rule = rule
        self.amax: float | None = None
        self.mean: Tensor | None = None
        self._calibrating = True
        self._count = 0
        self._low, self._high, self._sum = torch.tensor(torch.inf), torch.tensor(-torch.inf), torch.tensor(0.0)

    @property
    def needs_amax(self) -> bool:
        return self.rule.format is not None and self.rule.format.scale_dtype != E8M0_SCALES

    def forward(self, x: Tensor, *_: Tensor) -> Tensor:
        """x: [tokens, ...]. An affine quantizer has a mean for each place in the other axes."""
        if not x.numel() or self.rule == Rule():
            return x
        y = x.float() @ _hadamard(x.shape[-1], x.device) if self.rule.rotates else x.float()
        if self._calibrating:
            self._watch(y)
        elif self.mean is not None:
            y = self._round(y - self.mean) + self.mean
        else:
            y = self._round(y)
        return y.to(x.dtype)

    def _watch(self, x: Tensor) -> None:
        low, high = x.aminmax(dim=0) if self.rule.affine else x.aminmax()
        self._low, self._high, self._count = low.minimum(self._low), high.maximum(self._high), self._count + len(x)
        if self.rule.affine:
            self._sum = self._sum + x.sum(0)

    def seen_amax(self) -> float:
        """Negative if nothing has passed, and infinite if a NaN has."""
        mean = self._sum / max(self._count, 1)
        return float(torch.maximum(self._high - mean, mean - self._low).max().nan_to_num(torch.inf, torch.inf))

    def finish(self, amax: float) -> None:
        self._calibrating, self.amax = False, amax if self.needs_amax else None
        self.mean = self._sum / self._count if self.rule.affine else None

    def _round(self, x: Tensor) -> Tensor:
        if (form := self.rule.format) is None:
            return x
        scale = tensor_scale(form, self.amax or 0.0)
        groups = in_groups(x, form.group_size or x.shape[-1])
        if self.rule.is_cached:
            stored = FORMATS[form.algo.lower()]
            rounded = stored.decode(stored.encode(groups, scale, False, None), scale)
        else:
            rounded = _round_groups(groups, form, scale)
        return rounded.flatten(-2)[..., : x.shape[-1]]

    def describe(self) -> str:
        form, notes = self.rule.format, " rotated" * self.rule.rotates + " affine" * self.rule.affine
        if form is None:
            return f"disabled{notes}"
        amax, calibrator = ("none", "none") if self.amax is None else (f"{self.amax:.6g}", "max")
        return f"format={form.algo} block_size={form.group_size or 'tensor'} amax={amax} calibrator={calibrator}{notes}"


@cache
def _hadamard(dim: int, device: torch.device) -> Tensor:
    """As in ModelOpt, a size that is no power of two is turned in blocks of the largest one that divides it."""
    block = dim & -dim
    return torch.kron(torch.eye(dim // block), flat_orthogonal(block).float()).to(device)


def _round_groups(groups: Tensor, form: WeightFormat, scale: float) -> Tensor:
    if form.scale_dtype is None:
        return form.element.round(groups / scale) * scale
    amax = groups.abs().amax(-1, keepdim=True)
    if form.scale_dtype == E4M3_SCALES:
        scales = scale_values(nearest_scales(amax, form, scale))
        return form.element.round(groups * (torch.tensor(scale).reciprocal() / scales)) * (scales * scale)
    # ModelOpt rounds an MX scale up, so that no value is clipped.
    scales = (amax / form.element.largest).log2().ceil().clamp(min=-126).exp2()
    return form.element.round(groups / scales) * scales
