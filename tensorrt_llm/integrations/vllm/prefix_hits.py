"""Limits vLLM's scheduler to the prefix hits after which a sequence has a whole ring. It needs no vLLM."""

from typing import Any

from tensorrt_llm.integrations.vllm.rings import NULL_BLOCK, FirstPages
from tensorrt_llm.quantization.recipes import EXACT_RECENT


class PrefixHits:
    """The workers may be in other processes, so this repeats their bookkeeping of first pages on the same steps."""

    def __init__(self, scheduler: Any) -> None:
        manager, sequences = scheduler.kv_cache_manager, scheduler.scheduler_config.max_num_seqs
        self._groups = [FirstPages(sequences) for _ in range(manager.num_kv_cache_groups)]
        self._first_blocks: dict[str, list[int]] = {}  # By request, for each group. As the workers were told them.
        self._pool = manager.block_pool
        self._schedule, self._find = scheduler.schedule, manager.coordinator.find_longest_cache_hit
        scheduler.schedule, manager.coordinator.find_longest_cache_hit = self.schedule, self.find

    def find(self, block_hashes: Any, most_tokens: int) -> Any:
        """A hit leaves the prompt's last 32 tokens to be computed, which refills the ring's tail.

        A first block whose page has gone to another is dropped from the prefix cache, so that it is computed anew.
        """
        while True:
            hit = self._find(block_hashes, max(0, most_tokens + 1 - EXACT_RECENT))
            firsts = [(blocks[0], pages) for blocks, pages in zip(hit[0], self._groups, strict=True) if blocks]
            # A block in use has its page, or gets it in the step that is being scheduled.
            lost = {each.block_id for each, pages in firsts if not each.ref_cnt and pages.get(each.block_id) is None}
            if not (lost := lost - {NULL_BLOCK}):
                return hit
            self._pool.evict_blocks(lost)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        step = self._schedule(*args, **kwargs)
        for request in step.finished_req_ids:
            self._first_blocks.pop(request, None)
        known = step.scheduled_cached_reqs
        pasts = dict(zip(known.req_ids, known.num_computed_tokens, strict=True))
        for request, groups in zip(known.req_ids, known.new_block_ids, strict=True):
            if request in known.resumed_req_ids:
                self._first_blocks[request] = [blocks[0] for blocks in groups]
        for new in step.scheduled_new_reqs:
            pasts[new.req_id] = new.num_computed_tokens
            self._first_blocks[new.req_id] = [blocks[0] for blocks in new.block_ids]
        for group, pages in enumerate(self._groups):
            pages.step([(self._first_blocks[request][group], past) for request, past in pasts.items()])
        return step
