"""Follows the scheduler's messages to a worker, so that no step reads its tables back from a GPU. It needs no vLLM."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from tensorrt_llm.integrations.vllm.compatibility import TESTED_VERSION


class Scheduled(NamedTuple):
    """A request in a step, and its blocks in one group of layers."""

    new: int
    past: int
    blocks: Sequence[int]


class Schedule:
    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self._blocks: dict[str, list[list[int]]] = {}  # By request, for each group.
        self._tokens: dict[str, tuple[int, int]] = {}  # New and past, of the step under way.

    @contextmanager
    def running(self, step: Any) -> Iterator[None]:
        """step: a SchedulerOutput."""
        for request in step.finished_req_ids:
            self._blocks.pop(request, None)
        known = step.scheduled_cached_reqs
        pasts = dict(zip(known.req_ids, known.num_computed_tokens, strict=True))
        for request, groups in zip(known.req_ids, known.new_block_ids, strict=True):
            if request in known.resumed_req_ids:
                self._blocks[request] = [[] for _ in groups]
            for held, more in zip(self._blocks[request], groups or (), strict=False):
                held.extend(more)
        for new in step.scheduled_new_reqs:
            pasts[new.req_id], self._blocks[new.req_id] = new.num_computed_tokens, list(map(list, new.block_ids))
        self._tokens = {request: (count, pasts[request]) for request, count in step.num_scheduled_tokens.items()}
        try:
            yield
        finally:
            self._tokens = {}

    def rows(self, layer_name: str, metadata: Any) -> list[Scheduled]:
        """In the batch's order. A dummy run has none, although its tables may be a live request's."""
        if not self._tokens:
            return []
        runner = self._runner
        if metadata.req_idx is None:  # The first of vLLM's two model runners.
            order = runner.input_batch.req_ids
        else:
            order = [runner.req_states.index_to_req_id[index] for index in metadata.req_idx[: len(self._tokens)]]
        group = next(
            i for i, each in enumerate(runner.kv_cache_config.kv_cache_groups) if layer_name in each.layer_names
        )
        rows = [Scheduled(*self._tokens[request], self._blocks[request][group]) for request in order]
        theirs = metadata.query_start_loc_cpu.diff(), metadata.seq_lens_cpu_upper_bound
        if [(new, new + past) for new, past, _ in rows] != list(
            zip(*(x[: len(rows)].tolist() for x in theirs), strict=True)
        ):
            raise RuntimeError(f"vLLM's batch is not what its scheduler has sent; install vLLM {TESTED_VERSION}")
        return rows
