"""Converts models to GGUF with llama.cpp's own converter, on the gguf package that comes with it."""

import json
import runpy
import sys
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from unittest.mock import patch


def run(
    checkout: str, source: str, output: str, dtype: str, is_tiny: bool = False, flags: tuple[str, ...] = ()
) -> None:
    """The converter knows each family's real tokenizer only, so a tiny model's is declared to be of GPT-2's kind."""
    sys.path[:0] = [checkout, f"{checkout}/gguf-py"]
    arguments = ["convert", source, "--outfile", output, "--outtype", dtype, *flags]
    with patch.object(sys, "argv", arguments), ExitStack() as patches:
        if is_tiny:
            conversion = import_module("conversion")
            family = conversion.get_model_class(json.loads(Path(source, "config.json").read_text())["architectures"][0])
            patches.enter_context(patch.object(family, "set_vocab", family._set_vocab_gpt2))
            patches.enter_context(patch.object(family, "get_vocab_base_pre", lambda *_: "gpt-2"))
        runpy.run_path(f"{checkout}/convert_hf_to_gguf.py", run_name="__main__")


if __name__ == "__main__":
    for job in json.load(sys.stdin):
        run(**job)
