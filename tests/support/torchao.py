"""torchao as a reference for values that are rounded to a format and back."""

import torch

from benchmarks.peers import run_peer


def rounded_by_torchao(cases, folder):
    """Each case is a format's name, a matrix, and the amax for its tensor scale."""
    torch.save(cases, folder / "cases.pt")
    run_peer("with_torchao", [{"source": folder / "cases.pt", "output": folder / "rounded.pt", "dequantizes": True}])
    return torch.load(folder / "rounded.pt")
