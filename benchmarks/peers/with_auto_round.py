"""Quantizes models with auto-round, to nearest. `run_peer` runs this."""

import json
import shutil
import sys
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from auto_round import AutoRound
from transformers import AutoModelForCausalLM, AutoTokenizer


def run(source: str, output: str, floats: str, layout: str, **scheme: Any) -> None:
    """`floats` is a folder for the same weights, as auto-round itself has dequantized them."""
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")  # It wants one, but reads no text.

    def rounding() -> Any:
        model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        return AutoRound(
            model, tokenizer, iters=0, disable_opt_rtn=True, amp=False, device_map="cpu", **deepcopy(scheme)
        )

    rounding().quantize()[0].float().save_pretrained(floats)
    with TemporaryDirectory() as folder:
        rounding().quantize_and_save(folder, format=layout)
        shutil.copytree(next(Path(folder).rglob("config.json")).parent, output)


if __name__ == "__main__":
    for job in json.load(sys.stdin):
        run(**job)
