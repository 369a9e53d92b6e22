"""How much each layer's attention output changes under a cache, apart from what earlier layers have done."""

import uuid
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from tensorrt_llm.config.sampling_params import SamplingParams
from tensorrt_llm.llmapi.llm import LLM


def _read(llm: LLM, token_ids: list[int], hook: Callable[[int, Tensor], Tensor]) -> None:
    """`hook` takes a layer's number and its output for a chunk, and returns what goes on in its place."""
    with llm.engine.intercepting_attention(hook):
        llm.generate(token_ids, SamplingParams(max_tokens=1), cache_salt=uuid.uuid4().hex)


def attention_outputs(llm: LLM, token_ids: list[int]) -> list[Tensor]:
    """For each layer, [tokens, heads * value dim]."""
    chunks: dict[int, list[Tensor]] = defaultdict(list)

    def keep(layer: int, output: Tensor) -> Tensor:
        chunks[layer].append(output.to("cpu", copy=True))
        return output

    _read(llm, token_ids, keep)
    return [torch.cat(each) for each in chunks.values()]


def layer_errors(llm: LLM, token_ids: list[int], expected: list[Tensor]) -> list[float]:
    """Relative RMS errors. Each layer hands on the expected output, so the next gets the reference's own inputs."""
    squares, done = [0.0] * len(expected), [0] * len(expected)

    def correct(layer: int, output: Tensor) -> Tensor:
        exact = expected[layer][done[layer] : done[layer] + len(output)].to(output.device, copy=True)
        squares[layer] += float((output.float() - exact.float()).square().sum())
        done[layer] += len(output)
        return exact

    _read(llm, token_ids, correct)
    return [(error / (float(x.float().square().sum()) or 1)) ** 0.5 for error, x in zip(squares, expected, strict=True)]
