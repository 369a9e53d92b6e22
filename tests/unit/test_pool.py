"""The page pool under any order of operations, with the pages standing in for the kernels' own writes."""

import hashlib
import itertools
from collections import Counter
from dataclasses import dataclass, replace

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tensorrt_llm._torch.kv_cache.geometry import PageGeometry
from tensorrt_llm._torch.kv_cache.prefix import BlockNames
from tensorrt_llm._torch.kv_cache.reuse import ReusingPool
from tests.support.cache import make_spec

BLOCK, LOOKAHEAD = 16, 24
seen = Counter()  # What all runs of the machine together have reached.


def specs_of(kind, windows, heads=None):
    heads = heads or [1] * len(windows)
    return [replace(make_spec(kind, n, 16, 16, BLOCK), window=w) for n, w in zip(heads, windows, strict=True)]


@dataclass
class Modelled:
    tokens: list
    salt: str | None
    cached: int = 0
    state: str = "waiting"

    def __post_init__(self):
        self.names = BlockNames(self.tokens, BLOCK, self.salt)

    def stamp(self, layer, position):
        """Stands for the keys and values, which follow from the layer, the salt and all tokens so far."""
        text = repr((self.salt, layer, self.tokens[: position + 1]))
        return int.from_bytes(hashlib.sha256(text.encode()).digest()[:7])


class PoolMachine(RuleBasedStateMachine):
    pick = st.integers(0, 99)

    @initialize(
        kind=st.sampled_from(["bfloat16", "fp8/rotated"]),
        windows=st.sampled_from([(None,), (20,), (None, 20, 40), (None, 9, 9, None, 9)]),
        sequences=st.sampled_from([1, 2, 3]),
        host_pages=st.sampled_from([0, 7, 150]),
    )
    def make(self, kind, windows, sequences, host_pages):
        specs = specs_of(kind, windows, [1, 2, 1, 1, 1][: len(windows)])
        geometry = PageGeometry.of(specs, LOOKAHEAD)
        self.pool = ReusingPool(specs, sequences * geometry.pages_for(120), "cpu", 0, geometry, host_pages)
        self.sequences, self.ids = {}, itertools.count()

    def of(self, *states):
        return [number for number, each in self.sequences.items() if each.state in states]

    def choose(self, pick, *states):
        number = self.of(*states)[pick % len(self.of(*states))]
        return number, self.sequences[number]

    def places(self, number, layer, positions):
        """The 64-bit words that stand for these tokens: in the blocks, and in the ring as far as it holds them."""
        pool, sequence = self.pool, self.sequences[number]
        row, blocks, ring = (x[0].tolist() for x in pool.tables([number], [sequence.cached], [0], pool.group_of[layer]))
        words = pool.layers[layer].pages.view(torch.int64).numpy()
        for position in positions:
            assert blocks[position // BLOCK] >= 0
            yield position, words[blocks[position // BLOCK]], position % BLOCK
            if ring and (position < row[3] or position >= sequence.cached - row[4]):
                slot = position if position < 4 else 4 + position % 32
                yield position, words[ring[slot // 8]], slot % 8

    @rule(stem=st.integers(0, 2), shared=st.sampled_from([1, 50, 81]), own=st.integers(0, 20), salt=st.booleans())
    def add(self, stem, shared, own, salt):
        number = next(self.ids)
        self.sequences[number] = Modelled([stem] * shared + [number] * own, "tenant" if salt else None)
        self.start(self.of("waiting", "swapped").index(number))

    @precondition(lambda self: self.of("waiting", "swapped"))
    @rule(pick=pick)
    def start(self, pick):
        number, sequence = self.choose(pick, "waiting", "swapped")
        free, on_host = self.pool.free_pages, self.pool.host.idle
        cached = self.pool.start(number, len(sequence.tokens), sequence.names, len(sequence.tokens))
        if cached is None:
            assert self.of("running")  # Alone it must fit.
            assert self.pool.free_pages == free
            return
        if sequence.state == "swapped":
            assert cached == sequence.cached
            seen["swap in"] += 1
        elif cached:
            assert cached % BLOCK == 0
            assert cached <= len(sequence.tokens) - (32 if self.pool.geometry.ring_pages else 1)
            seen["hit beside the host" if on_host else "hit"] += 1
        sequence.cached, sequence.state = cached, "running"

    @precondition(lambda self: self.of("running"))
    @rule(pick=pick, sizes=st.lists(st.sampled_from([1, 7, LOOKAHEAD, LOOKAHEAD]), min_size=1, max_size=6))
    def step(self, pick, sizes):
        number, sequence = self.choose(pick, "running")
        for size in sizes:
            if len(sequence.tokens) >= 120:
                return
            if not self.pool.reserve(number, len(sequence.tokens)):
                assert len(self.of("running")) > 1
                return
            end = min(sequence.cached + size, len(sequence.tokens))
            for layer in range(len(self.pool.layers)):
                for position, page, at in self.places(number, layer, range(sequence.cached, end)):
                    page[at] = sequence.stamp(layer, position)
            self.pool.advance(number, end)
            sequence.cached = end
            if end == len(sequence.tokens):
                sequence.tokens.append(number)

    @precondition(lambda self: self.of("running"))
    @rule(pick=pick)
    def fork(self, pick):
        number, parent = self.choose(pick, "running")
        own = next(self.ids)
        child = Modelled([*parent.tokens[: parent.cached], own], parent.salt, parent.cached, "running")
        if self.pool.fork(number, own, child.names):
            self.sequences[own] = child
            seen["fork within a page"] += parent.cached % BLOCK > 0

    @precondition(lambda self: self.of("running"))
    @rule(pick=pick)
    def preempt(self, pick):
        number, sequence = self.choose(pick, "running")
        sequence.state = "swapped" if self.pool.swap_out(number) else "waiting"
        if sequence.state == "waiting":
            self.pool.release(number)

    @precondition(lambda self: self.sequences)
    @rule(pick=pick)
    def abort(self, pick):
        number, _ = self.choose(pick, "running", "waiting", "swapped")
        self.pool.release(number)
        del self.sequences[number]

    @rule(count=st.integers(1, 60))
    def evict(self, count):
        seen["eviction"] += self.pool.reusable_pages > self.pool.free_pages - count
        for page in self.pool._take(min(count, self.pool.free_pages)):
            for layer in self.pool.layers:
                layer.pages[page] = 0xFF
            self.pool._tier.drop(page)

    @invariant()
    def each_sequence_reads_its_own_tokens(self):
        for number in self.of("running"):
            sequence = self.sequences[number]
            for layer, cache in enumerate(self.pool.layers):
                visible = range(max(0, sequence.cached + 1 - (cache.spec.window or 999)), sequence.cached)
                for position, page, at in self.places(number, layer, visible):
                    assert page[at] == sequence.stamp(layer, position)

    @invariant()
    def each_page_is_in_exactly_one_state(self):
        for tier, holdings in ((self.pool._tier, self.pool._holdings), (self.pool.host, self.pool._swapped)):
            assert tier._holders == Counter(page for holding in holdings.values() for page in holding.pages())
            assert sorted([*tier._holders, *tier._idle, *tier._emptied]) == list(range(tier._never_used))
            assert {page: key for key, page in tier._pages.items()} == tier._keys
            assert tier._idle.keys() <= tier._keys.keys() <= tier._idle.keys() | tier._holders.keys()

    def teardown(self):
        for number in getattr(self, "sequences", ()):
            self.pool.release(number)
        if hasattr(self, "pool"):
            assert (self.pool.free_pages, self.pool.host.available) == (self.pool.num_pages, self.pool.host.num_pages)
            assert not self.pool._names


def test_no_order_of_operations_leaks_a_page_frees_one_twice_or_shows_anothers():
    case = PoolMachine.TestCase
    case.settings = settings(max_examples=150, stateful_step_count=50, deadline=None, derandomize=True, database=None)
    case().runTest()
    assert (+seen).keys() == {"hit", "hit beside the host", "swap in", "fork within a page", "eviction"}


def run_through(pool, number, tokens):
    """Returns how many of them were cached."""
    cached = pool.start(number, len(tokens), BlockNames(tokens, BLOCK), len(tokens))
    pool.advance(number, len(tokens))
    pool.release(number)
    return cached


def test_the_least_recently_used_prefix_goes_first_and_from_its_end():
    pool = ReusingPool(specs_of("bfloat16", [None]), 9)
    a, b, c = ([token] * 65 for token in range(3))
    assert [run_through(pool, i, tokens) for i, tokens in enumerate((a, b, a, c[:33], a, b))] == [0, 0, 64, 0, 64, 32]


@pytest.mark.parametrize(
    ("windows", "sizes"),
    [
        ([None] * 30, [30]),
        ([128, None] * 12, [12, 12]),
        ([512, 512, 512, 512, 512, None] * 8, [8] * 6),
        (([1024] * 5 + [None]) * 10 + [1024] * 2, [13, 13, 13, 13, 10]),
    ],
)
def test_layers_form_groups_that_waste_few_slots(windows, sizes):
    groups = PageGeometry.of(specs_of("nvfp4", windows)).groups
    assert [len(group.layers) for group in groups] == sizes
    assert all(windows[layer] == group.window for group in groups for layer in group.layers)
