"""The user's calibration text, cut into samples."""

from pathlib import Path
from typing import Any

from tensorrt_llm._torch.models.samples import Samples
from tensorrt_llm.documents import cut_windows
from tensorrt_llm.logger import logger
from tensorrt_llm.quantize.options import SHORTEST_SAMPLE


def cut_samples(documents: list[str], tokenizer: Any, count: int, length: int, source: Path) -> Samples:
    windows = [each for each in cut_windows(documents, tokenizer, count, length) if len(each) >= SHORTEST_SAMPLE]
    if not windows:
        raise ValueError(f"the dataset {source} has fewer than {SHORTEST_SAMPLE} tokens; give more text, or none")
    if (tokens := sum(map(len, windows))) < 0.9 * count * length:
        logger.warning(
            f"{source} gives only {tokens:,} of the {count * length:,} tokens asked for; calibrating on those"
        )
    return Samples(len(windows), length, windows)
