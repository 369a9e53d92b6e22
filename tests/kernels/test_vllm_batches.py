"""Rings beside another engine's pages, under a small scheduler that behaves as vLLM's does."""

from collections import Counter, deque
from dataclasses import dataclass, field, replace
from functools import cache
from random import Random
from types import SimpleNamespace as Fields

import pytest
import torch

from tensorrt_llm._torch.kernels.attention import AttentionOptions, LayerCache
from tensorrt_llm.integrations.vllm.batches import Batches
from tensorrt_llm.integrations.vllm.rings import FirstPages, RingTable, Row, ring_pages_for
from tensorrt_llm.integrations.vllm.schedule import Schedule, Scheduled
from tests.support import reference, targets
from tests.support.cache import Cache, joined, make_spec, on_device, tolerance

BLOCK, DIM, SEQUENCES, BLOCKS = 16, 32, 3, 26


@cache
def key_and_value(prefix):
    return torch.randn(2, 1, DIM, generator=torch.Generator().manual_seed(hash(prefix) % 2**31))


def keys_and_values(tokens, start, end):
    return torch.stack([key_and_value(tuple(tokens[: i + 1])) for i in range(start, end)]).unbind(1)


@dataclass(eq=False)
class Request:
    tokens: list
    length: int  # When it ends.
    past: int = 0
    hit: int = 0
    blocks: list = field(default_factory=list)
    alone: Cache = None  # The same tokens, in a cache of their own.


class Engine:
    def __init__(self, kind):
        self.kind, self.spec = kind, make_spec(kind, 1, DIM, tokens_per_block=BLOCK)
        spec = Cache(self.spec, [1]).layer.spec
        shapes = (BLOCKS, spec.page_bytes), (ring_pages_for(SEQUENCES), 4 * spec.ring_row_bytes)
        self.layer = LayerCache(spec, *(on_device(torch.full(shape, 0xFF, dtype=torch.uint8)) for shape in shapes))
        self.batches = Batches(RingTable(SEQUENCES), BLOCK, SEQUENCES + 1, torch.device(targets.active.device))
        self.free, self.users, self.cached = list(range(1, BLOCKS)), Counter(), {}
        self.random, self.running, self.seen = Random(0), [], Counter()

    def admit(self, request):
        self.running.append(request)
        while (end := request.past + BLOCK) <= len(request.tokens) - 32:
            if (block := self.cached.get(tuple(request.tokens[:end]))) is None:
                break
            self.hold(request, block)
            request.past = end
        request.hit, request.alone = request.past, Cache(self.spec, [request.length])
        self.seen["hits"] += request.hit > 0
        if request.hit:
            request.alone.append(*([x] for x in keys_and_values(request.tokens, 0, request.hit)))

    def hold(self, request, block):
        self.free = [each for each in self.free if each != block]
        self.users[block] += 1
        request.blocks.append(block)

    def release(self, request):
        self.running.remove(request)
        self.users.subtract(request.blocks)
        self.free += [block for block in reversed(request.blocks) if not self.users[block]]
        return replace(request, past=0, blocks=[])

    def schedule(self, request, most):
        """Its blocks can be hit from now on, before they are written."""
        end = min(len(request.tokens), request.past + most)
        while len(request.blocks) * BLOCK < end:
            self.cached = {prefix: block for prefix, block in self.cached.items() if block != self.free[0]}
            self.hold(request, self.free[0])
        for index in range(end // BLOCK):
            self.cached.setdefault(tuple(request.tokens[: (index + 1) * BLOCK]), request.blocks[index])
        return request, end

    def attend(self, rows, q, k, v, is_dummy=False):
        """The last row is padding."""
        blocks = torch.tensor([[*each, *[0] * BLOCKS][:BLOCKS] for each in (*(r.blocks for r, _ in rows), [])])
        scheduled = [Scheduled(end - request.past, request.past, request.blocks) for request, end in rows]
        new = [each.new for each in scheduled]
        batch = self.batches.make([] if is_dummy else scheduled, on_device(blocks.int()), sum(new), max(new) == 1)
        self.seen.update(early=batch.early is not None, copies=batch.copies is not None)
        out = batch.attend(joined(q), joined(k), joined(v), self.layer, AttentionOptions(DIM**-0.5))
        return out.cpu().split(list(map(len, q))), batch.tables.sequences[:, 3].tolist()

    def step(self, rows):
        """Returns the worst error of the tokens that should have a whole ring."""
        self.random.shuffle(rows)
        k, v = zip(*(keys_and_values(request.tokens, request.past, end) for request, end in rows), strict=True)
        q, errors = [torch.randn(len(each), 2, DIM) for each in k], [0.0]
        if self.random.random() < 0.1:
            self.attend(rows, q, v, k, is_dummy=True)
        outputs, firsts = self.attend(rows, q, k, v)
        for (request, end), queries, keys, values, out, first in zip(rows, q, k, v, outputs, firsts, strict=False):
            self.seen["lost firsts"] += not first and request.past == request.hit
            request.alone.append([keys], [values])
            expected = request.alone.expected(0, queries, held=(first, 32))
            assert reference.relative_rms(out, expected) < 0.3
            if (whole := max(0, request.hit + 31 - request.past) if request.hit else 0) < len(out):
                errors.append(reference.relative_rms(out[whole:], expected[whole:]))
            request.past = end
            if end == request.length:
                self.release(request)
            elif end == len(request.tokens):
                request.tokens.append(self.random.randrange(1000))
        return max(errors)

    def serve(self, requests):
        waiting, errors = deque(requests), []
        while waiting or self.running:
            if self.running and self.random.random() < 0.08:
                self.seen["preemptions"] += 1
                waiting.appendleft(self.release(self.running[-1]))
            rows, budget = [], self.random.choice([2, 35, 100, 200])
            while budget and (len(rows) < len(self.running) or (waiting and len(rows) < SEQUENCES)):
                if len(rows) == len(self.running):
                    self.admit(waiting.popleft())
                request, end = self.schedule(self.running[len(rows)], budget)
                rows.append((request, end))
                budget -= end - request.past
            errors.append(self.step(rows))
        return max(errors)


def conversations(count):
    """Pairs that begin alike."""
    random = Random(1)
    starts = [[index // 2] * 64 for index in range(count)]
    prompts = [
        start[: random.choice([3, 40, 64, 64])] + random.choices(range(1000), k=i % 2 * 20)
        for i, start in enumerate(starts)
    ]
    return [Request(prompt, len(prompt) + random.randrange(1, 7)) for prompt in prompts]


@pytest.mark.parametrize("kind", ["nvfp4/calibrated", "fp8_dynamic/rotated"])
def test_rings_survive_chunks_hits_preemption_and_reordering(in_process, kind):
    engine = Engine(kind)
    assert engine.serve(conversations(40)) < tolerance(kind)
    assert min(engine.seen[each] for each in ("hits", "preemptions", "early")) > 0, engine.seen
    assert engine.batches.rings.lost_firsts == engine.seen["lost firsts"]


def test_a_hit_that_ends_where_another_sequence_stands(kernels):
    engine, start = Engine("nvfp4/calibrated"), list(range(48))
    first, second = Request([*start, *[1] * 8], 60), Request([*start, *[2] * 40], 90)
    engine.admit(first)
    engine.step([engine.schedule(first, 48)])
    engine.admit(second)
    second.hit = 0  # So that all its tokens are checked.
    assert engine.serve([]) < tolerance(engine.kind)
    assert engine.seen["copies"] == 1


def test_a_forgotten_tail_would_show(in_process, monkeypatch):
    engine, step = Engine("nvfp4/calibrated"), RingTable.step
    monkeypatch.setattr(RingTable, "step", lambda self, rows, _: step(self, rows, list(self._tails)))
    assert engine.serve(conversations(2)) > 2 * tolerance(engine.kind)
    assert engine.batches.rings.lost_tails


def test_a_block_that_is_written_again_loses_its_tail(in_process):
    rings = RingTable(2)
    rings.step([Row(32, 0, 1, 16, 47)], range(16, 48))
    assert rings.step([Row(1, 32, 1, 47, 48)], [48]).exact == [(4, 32)]
    rings.step([Row(16, 0, 3, 48, 63)], range(48, 64))
    assert rings.step([Row(5, 33, 1, 48, 53)], range(49, 54)).exact == [(4, 0)]


def test_the_first_pages_that_are_kept_do_not_depend_on_a_steps_order_or_on_a_warm_up(in_process):
    random, in_scheduler, in_worker = Random(0), FirstPages(3), FirstPages(3)
    in_worker.step([(1, 0), (2, 0)])
    for _ in range(200):
        step = [
            (block, random.choice([0, 16]) if in_scheduler.get(block) else 0)
            for block in random.sample(range(1, 12), 3)
        ]
        in_scheduler.step(step)
        in_worker.step(step[::-1])
        pages = [in_worker.get(block) for block in range(1, 12) if in_scheduler.get(block)]
        assert None not in pages
        assert 3 <= len(set(pages)) == len(pages)


@pytest.mark.parametrize("second_runner", [False, True])
def test_the_schedule_follows_new_grown_and_resumed_requests(second_runner):
    groups = [Fields(layer_names=["full"]), Fields(layer_names=["window"])]
    order = (
        {"req_states": Fields(index_to_req_id={7: "b", 2: "a"})}
        if second_runner
        else {"input_batch": Fields(req_ids=["b", "a"])}
    )
    schedule = Schedule(Fields(kv_cache_config=Fields(kv_cache_groups=groups), **order))

    def rows(tokens, lengths, new=(), resumed=(), **known):
        fields = {"req_ids": [], "num_computed_tokens": [], "new_block_ids": [], "resumed_req_ids": resumed} | known
        step = Fields(
            finished_req_ids=[],
            scheduled_new_reqs=new,
            scheduled_cached_reqs=Fields(**fields),
            num_scheduled_tokens=tokens,
        )
        metadata = Fields(
            req_idx=[7, 2] if second_runner else None,
            query_start_loc_cpu=torch.tensor([0, tokens["b"], tokens["a"], 0]).cumsum(0),
            seq_lens_cpu_upper_bound=torch.tensor([*lengths, 0]),
        )
        assert schedule.rows("window", metadata) == []  # As in a dummy run.
        with schedule.running(step):
            return schedule.rows("window", metadata)

    new = [Fields(req_id=x, num_computed_tokens=0, block_ids=([n], [n + 1])) for x, n in (("a", 1), ("b", 3))]
    assert rows({"a": 16, "b": 5}, [5, 16], new) == [(5, 0, [4]), (16, 0, [2])]
    known = {"req_ids": ["a", "b"], "num_computed_tokens": [16, 5], "new_block_ids": [([5], [6]), None]}
    assert rows({"a": 1, "b": 1}, [6, 17], **known) == [(1, 5, [4]), (1, 16, [2, 6])]
    known |= {"num_computed_tokens": [17, 0], "new_block_ids": [None, ([8], [9])], "resumed": {"b"}}
    assert rows({"a": 1, "b": 7}, [7, 18], **known) == [(7, 0, [9]), (1, 17, [2, 6])]
    with pytest.raises(RuntimeError, match="not what its scheduler has sent"):
        rows({"a": 1, "b": 7}, [7, 19], **known)
