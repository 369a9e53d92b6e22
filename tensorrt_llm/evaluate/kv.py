"""What each cache does to a model's predictions on the user's text."""

import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field, PositiveInt
from pydantic.dataclasses import dataclass
from torch import Tensor
from tqdm import tqdm

from tensorrt_llm.config.sampling_params import SamplingParams
from tensorrt_llm.documents import cut_windows, read_documents
from tensorrt_llm.errors import UnsupportedError
from tensorrt_llm.evaluate.caches import Caches, ModelOrLlm, bytes_per_token, every_recipe, name_of
from tensorrt_llm.evaluate.layer_errors import attention_outputs, layer_errors
from tensorrt_llm.evaluate.report import Report
from tensorrt_llm.evaluate.statistics import bootstrap_mean, divergence
from tensorrt_llm.llmapi.llm import LLM
from tensorrt_llm.logger import logger
from tensorrt_llm.quantization.formats import FORMATS

BLOCK = 32  # Neighbouring positions lose alike, so intervals and plots take this many together.
_DEFAULT_TOKENS = 1024
_ORIGINAL = "original"  # The row of a reference model.
_SHORTEST_WINDOW = 4 * BLOCK  # In less, most tokens would be among the exact ones.


@dataclass(frozen=True, config={"extra": "forbid"})
class KvLoss:
    dataset_path: Path
    windows: PositiveInt = 4
    tokens: Annotated[int, Field(ge=_SHORTEST_WINDOW)] | None = None  # Of a window: 1,024, or the model's limit.
    by_layer: bool = False
    reference: str | Path | None = None  # The model to compare with, so that quantized weights' loss counts too.
    brief: bool = False  # By default, measure only three caches.

    def evaluate(self, llm: LLM) -> float:
        """The mean KL divergence from `reference`, or else from this LLM's weights, on an unquantized cache."""
        caches = Caches(llm, None, {})
        with self._reference(caches) as reference:
            return float(reference.measure(llm)["kl"].value)

    def compare(self, model: ModelOrLlm, caches: Sequence[str] | None = None, **llm_options: Any) -> Report:
        """By default, every recipe of the cache format that is chosen, or if none is, of every format."""
        if self.brief and caches:
            raise ValueError("brief chooses the caches itself; give only one of brief and caches")
        if not self.dataset_path.is_file():
            raise ValueError(f"the text {self.dataset_path} is not a file")
        ranks = (
            model.args.tensor_parallel_size if isinstance(model, LLM) else llm_options.get("tensor_parallel_size", 1)
        )
        if self.by_layer and ranks != 1:
            raise UnsupportedError(
                "errors by layer are measured on one rank; leave out the plot or tensor_parallel_size"
            )
        loaded = Caches(model, caches, llm_options, precise=True)
        with self._reference(loaded) as reference:
            rows = {_ORIGINAL if self.reference else loaded.unquantized: reference.row}
            weights_alone = [loaded.unquantized] if self.reference else []
            for name in (*weights_alone, *(caches or _default_caches(loaded, self.brief))):
                with loaded.open(name) as llm:
                    if name_of(llm) not in rows:
                        rows[name_of(llm)] = reference.measure(llm)
        lengths = [len(each) for each in reference.windows]
        settings = {"text": str(self.dataset_path), "windows": lengths, "block": BLOCK}
        if self.reference:
            settings |= {"reference": str(self.reference), "reference_dtype": loaded.unquantized}
        return loaded.report("kv", settings, rows)

    def _windows(self, caches: Caches) -> list[list[int]]:
        tokens = self.tokens or min(_DEFAULT_TOKENS, caches.max_seq_len)
        if tokens > caches.max_seq_len:
            raise ValueError(f"tokens is {tokens:,} but max_seq_len is {caches.max_seq_len:,}; ask for shorter windows")
        windows = cut_windows(
            read_documents(self.dataset_path, caches.tokenizer), caches.tokenizer, self.windows, tokens
        )
        found = sum(map(len, windows))
        windows = [each for each in windows if len(each) >= _SHORTEST_WINDOW]
        if not windows:
            raise ValueError(
                f"{self.dataset_path} gives {found} tokens but a window needs {_SHORTEST_WINDOW}; give more text"
            )
        if found < 0.9 * self.windows * tokens:
            logger.warning(
                f"{self.dataset_path} gives only {found:,} of the {self.windows * tokens:,} tokens asked for"
            )
        return windows

    @contextmanager
    def _reference(self, caches: Caches) -> Iterator["_Reference"]:
        windows = self._windows(caches)
        with tempfile.TemporaryDirectory() as folder:
            original = caches.of_original(self.reference) if self.reference else caches
            with original.open(original.unquantized, torch_compile_config=None) as llm:
                reference = _Reference(llm, windows, Path(folder), self.by_layer)
            del original
            yield reference


def _default_caches(caches: Caches, brief: bool) -> list[str]:
    if brief:
        return ["fp8/plain", "fp8", "nvfp4" if caches.config.dtype == "auto" else "auto"]
    if caches.config.dtype != "auto":
        return ["auto"] if caches.config.recipe else every_recipe(caches.config.dtype)
    return [name for dtype in FORMATS if dtype != "float32" for name in every_recipe(dtype)]


def _predict(llm: LLM, windows: list[list[int]], take: Callable[[int, Tensor], None]) -> None:
    """`take` gets the log probabilities after each token but a window's last, a few rows at a time, and the number of
    the first among those of all windows."""

    def take_chunk(before: int, start: int, logits: Tensor) -> None:
        for at in range(0, len(logits), BLOCK):
            take(before + start + at, logits[at : at + BLOCK].log_softmax(-1))

    before = 0
    for window in tqdm(windows, name_of(llm), unit="window", leave=False):
        taker = partial(take_chunk, before)
        llm.generate(window[:-1], SamplingParams(max_tokens=1, return_context_logits=True, _takes_context_logits=taker))
        before += len(window) - 1


class _Reference:
    """The unquantized cache's predictions. They wait on disk, being a row of the vocabulary for each token."""

    def __init__(self, llm: LLM, windows: list[list[int]], folder: Path, by_layer: bool) -> None:
        self.windows, self._file = windows, folder / "logprobs"
        self._targets = torch.tensor([token for window in windows for token in window[1:]])[:, None]
        surprises = []
        with self._file.open("wb") as file:

            def keep(at: int, logprobs: Tensor) -> None:
                file.write(logprobs.numpy().data)
                surprises.append(-logprobs.gather(1, self._targets[at : at + len(logprobs)]))

            _predict(llm, windows, keep)
        self.row = {"bytes_per_token": bytes_per_token(llm), "perplexity": float(torch.cat(surprises).mean().exp())}
        self._probe = windows[0][: _DEFAULT_TOKENS - 1][: len(windows[0]) - 1]
        self._outputs = attention_outputs(llm, self._probe) if by_layer else None

    def measure(self, llm: LLM) -> dict[str, Any]:
        figures = []

        def compare(at: int, ours: Tensor) -> None:
            read = np.fromfile(self._file, np.float32, ours.numel(), offset=at * ours[0].nbytes)
            exact, wanted = torch.from_numpy(read).view_as(ours), self._targets[at : at + len(ours)]
            agreement = 100.0 * (exact.argmax(-1) == ours.argmax(-1))
            surprise = (exact.gather(1, wanted) - ours.gather(1, wanted))[:, 0]
            figures.append(torch.stack([divergence(exact, ours), agreement, surprise]))

        _predict(llm, self.windows, compare)
        windows = torch.cat(figures, 1).split([len(each) - 1 for each in self.windows], 1)
        losses, agreements, surprises = zip(*(x for window in windows for x in window.split(BLOCK, 1)), strict=True)
        by_position = zip_longest(*(window[0].split(BLOCK) for window in windows), fillvalue=torch.empty(0))
        row = {
            "bytes_per_token": bytes_per_token(llm),
            "kl": bootstrap_mean(losses),
            "top1_agreement": bootstrap_mean(agreements),
            "perplexity_change": bootstrap_mean(surprises).mapped(lambda nats: 100 * math.expm1(nats)),
            "kl_by_position": [float(torch.cat(each).mean()) for each in by_position],
        }
        return row | ({"error_by_layer": layer_errors(llm, self._probe, self._outputs)} if self._outputs else {})
