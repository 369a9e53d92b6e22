"""Clients that send a dataset to an `LLM`, and time what comes back."""

import asyncio
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tqdm import tqdm

from tensorrt_llm.config.sampling_params import SamplingParams
from tensorrt_llm.errors import InvalidRequestError
from tensorrt_llm.llmapi.llm import LLM
from tensorrt_llm.loadgen.dataset import Task

_WARMUP_PROMPT, _WARMUP_ANSWER = 64, 4


class Load(NamedTuple):
    tasks: list[Task]
    clients: int
    warmup: int


class Timing(NamedTuple):
    """Of one request. The times are in seconds from when it was sent."""

    input_tokens: int
    cached_tokens: int
    output_tokens: int
    first_token: float
    last_token: float


@dataclass
class Run:
    seconds: float = 0
    timings: list[Timing] = field(default_factory=list)
    peak_concurrency: int = 0
    preemptions: int = 0


class _Turn(NamedTuple):
    token_ids: list[int]
    output_tokens: int


def run_load(llm: LLM, load: Load) -> Run:
    """The `LLM` must keep statistics."""
    conversations = _conversations(llm, load.tasks)
    for _ in range(load.warmup):  # Under a salt of their own, so that no timed request finds their pages.
        turn = conversations[0][0]
        llm.generate(
            turn.token_ids[:_WARMUP_PROMPT], _params(min(turn.output_tokens, _WARMUP_ANSWER)), cache_salt="warmup"
        )
    llm.get_stats(0)
    run = Run()

    async def client(unstarted: Iterator[list[_Turn]]) -> None:
        for conversation in unstarted:
            history: list[int] = []
            for turn in conversation:
                history += turn.token_ids
                history += await _ask(llm, history, turn.output_tokens, run)
                bar.update()

    async def all_clients() -> None:
        unstarted = iter(conversations)
        await asyncio.gather(*(client(unstarted) for _ in range(min(load.clients, len(conversations)))))

    with tqdm(total=len(load.tasks), desc="Requests", leave=False, disable=None) as bar:
        started = time.perf_counter()
        asyncio.run(all_clients())
        run.seconds = time.perf_counter() - started
    return run


def _params(output_tokens: int) -> SamplingParams:
    return SamplingParams(max_tokens=output_tokens, ignore_eos=True, detokenize=False)


def _conversations(llm: LLM, tasks: list[Task]) -> list[list[_Turn]]:
    """Tokenized, and checked before anything is timed."""
    conversations: dict[object, list[_Turn]] = {}
    for number, task in enumerate(tasks, 1):
        turns = conversations.setdefault((number,) if task.conversation is None else task.conversation, [])
        params = _params(task.output_tokens)
        params.add_special_tokens = not turns
        try:
            (result,), _ = llm.prepare_requests([task.input_ids or task.prompt or ""], [params], [None], False)
            turns.append(_Turn(result.prompt_token_ids, task.output_tokens))
            length = sum(len(turn.token_ids) + turn.output_tokens for turn in turns)
            if length > (limit := llm.args.max_seq_len or length):
                raise InvalidRequestError(f"it ends at {length:,} tokens but max_seq_len is {limit:,}; shorten it")
        except InvalidRequestError as error:
            raise ValueError(f"request {number} of the dataset: {error}") from error
    return list(conversations.values())


async def _ask(llm: LLM, prompt: list[int], output_tokens: int, run: Run) -> list[int]:
    sent, times = time.perf_counter(), []
    result = llm.generate_async(prompt, _params(output_tokens), streaming=True)
    async for _ in result:
        times.append(time.perf_counter() - sent)
        for step in llm.get_stats(0):
            run.peak_concurrency = max(run.peak_concurrency, step["numActiveRequests"])
            run.preemptions += step["inflightBatchingStats"]["numPausedRequests"]
    answer = result.outputs[0].token_ids
    run.timings.append(Timing(len(prompt), result.cached_tokens, len(answer), times[0], times[-1]))
    return answer
