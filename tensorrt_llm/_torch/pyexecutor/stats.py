"""What the engine reports about itself."""

from typing import Any, NamedTuple

from tensorrt_llm._torch.kv_cache.reuse import ReusingPool
from tensorrt_llm._torch.pyexecutor.scheduler import Batch, Scheduler


class Load(NamedTuple):
    """The engine's state between two steps. The last three count from its start."""

    active_requests: int
    queued_requests: int
    pages: int
    used_pages: int
    reusable_pages: int
    host_pages: int
    used_host_pages: int
    reused_blocks: int
    missed_blocks: int
    preemptions: int

    @classmethod
    def of(cls, scheduler: Scheduler, pool: ReusingPool, requests: int) -> "Load":
        active, host = len({sequence.request for sequence in scheduler.running}), pool.host
        return cls(
            active,
            requests - active,
            pool.num_pages,
            pool.num_pages - pool.free_pages,
            pool.reusable_pages,
            host.num_pages,
            host.num_pages - host.available + host.idle,
            scheduler.reused_blocks,
            scheduler.missed_blocks,
            scheduler.preemptions,
        )

    @property
    def utilization(self) -> float:
        return self.used_pages / self.pages

    @property
    def hit_rate(self) -> float:
        return self.reused_blocks / max(1, self.reused_blocks + self.missed_blocks)


def step_stats(iteration: int, seconds: float, batch: Batch, load: Load, tokens_per_block: int) -> dict[str, Any]:
    """Upstream's dict for one step."""
    return {
        "iter": iteration,
        "iterLatencyMS": seconds * 1e3,
        "numActiveRequests": load.active_requests,
        "numQueuedRequests": load.queued_requests,
        "inflightBatchingStats": {
            "numContextRequests": len(batch.chunks),
            "numGenRequests": len(batch.decodes),
            "numPausedRequests": batch.preempted,
            "numCtxTokens": sum(chunk.span.tokens for chunk in batch.chunks),
        },
        "kvCacheStats": {
            "maxNumBlocks": load.pages,
            "freeNumBlocks": load.pages - load.used_pages,
            "usedNumBlocks": load.used_pages,
            "tokensPerBlock": tokens_per_block,
            "reusedBlocks": load.reused_blocks,
            "missedBlocks": load.missed_blocks,
            "cacheHitRate": load.hit_rate,
        },
    }
