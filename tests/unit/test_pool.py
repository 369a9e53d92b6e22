"""The page pool under any order of operations, with stamps standing in for the kernels' own writes."""

import hashlib
import itertools
from collections import Counter
from dataclasses import dataclass, field, replace

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tensorrt_llm._torch.kv_cache.allocation import KINDS
from tensorrt_llm._torch.kv_cache.geometry import PageGeometry
from tensorrt_llm._torch.kv_cache.prefix import BlockHashes
from tensorrt_llm._torch.kv_cache.reuse import ReusingPool
from tests.support.cache import make_spec

BLOCK, LOOKAHEAD, DRAFTS, LONGEST = 16, 24, 3, 120
JUNK = -1
seen = Counter()  # What all runs of the machine together have reached.


def specs_of(kind, windows, heads=None, max_drafts=0):
    specs = (make_spec(kind, count, 16, 16, BLOCK) for count in heads or [1] * len(windows))
    return [replace(spec, window=window, max_drafts=max_drafts) for spec, window in zip(specs, windows, strict=True)]


@dataclass
class Modelled:
    tokens: list
    salt: str | None
    state: str = "waiting"
    written: int = 0  # Tokens that are committed, or that a step in flight will commit.
    steps: list = field(default_factory=list)  # In flight: the positions that each writes, and how many stay.

    def __post_init__(self):
        self.hashes = BlockHashes(self.tokens, BLOCK, self.salt)

    def stamp(self, layer, position):
        """Stands for a layer's state, which follows from the layer, the salt and all tokens so far."""
        text = repr((self.salt, layer, self.tokens[: position + 1]))
        return int.from_bytes(hashlib.sha256(text.encode()).digest()[:7])


class PoolMachine(RuleBasedStateMachine):
    pick = st.integers(0, 99)

    @initialize(
        kind=st.sampled_from(["bfloat16", "fp8/rotated"]),
        windows=st.sampled_from([(None,), (20,), (None, 20, 40), (None, 9, 9, None, 9)]),
        sequences=st.sampled_from([1, 2, 3, 16]),
        host_size=st.sampled_from([(0, 0), (7, 1), (150, 5)]),
        slots=st.sampled_from([0, 0, 1, 3, 8]),
        ring=st.sampled_from([(4, 32), (4, 32), (0, 0), (21, 9)]),
    )
    def make(self, kind, windows, sequences, host_size, slots, ring):
        specs = specs_of(kind, windows, [1, 2, 1, 1, 1][: len(windows)], DRAFTS)
        specs = [replace(spec, exact_first=ring[0], exact_recent=ring[1]) for spec in specs]
        geometry = PageGeometry.of(specs, LOOKAHEAD, [8, 16] * bool(slots))
        self.pool = ReusingPool(
            specs, sequences * geometry.pages_for(LONGEST + DRAFTS), "cpu", 0, geometry, slots, host_size
        )
        self.sequences, self.ids = {}, itertools.count()

    def of(self, *states, in_flight=None):
        wanted = ((number, each) for number, each in self.sequences.items() if each.state in states)
        return [number for number, each in wanted if in_flight in (None, bool(each.steps))]

    def choose(self, pick, *states, **more):
        number = self.of(*states, **more)[pick % len(self.of(*states, **more))]
        return number, self.sequences[number]

    def places(self, number, layer, positions, past):
        """The 64-bit words that stand for these tokens: in the blocks, and in the ring as far as it holds them."""
        pool = self.pool
        row, blocks, ring = (x[0].tolist() for x in pool.tables([number], [past], [0], pool.group_of[layer]))
        words = pool.layers[layer].pages.view(torch.int64).numpy()
        for position in positions:
            assert blocks[position // BLOCK] >= 0
            yield position, words[blocks[position // BLOCK]], position % BLOCK
            if ring and (position < row[3] or position >= past - row[4]):
                first, recent = pool.geometry.exact_first, pool.geometry.exact_recent
                slot = position if position < first else first + position % (recent + DRAFTS)
                yield position, words[ring[slot // 8]], slot % 8

    def states(self, number):
        return [each.view(torch.int64).numpy()[self.pool.allocation(number).state[0]] for each in self.pool.states]

    def write(self, number, positions, stamp):
        for layer in range(len(self.pool.layers)):
            for position, page, at in self.places(number, layer, positions, positions.start):
                page[at] = stamp(layer, position)

    @rule(stem=st.integers(0, 2), shared=st.sampled_from([1, 50, 81]), own=st.integers(0, 20), salt=st.booleans())
    def add(self, stem, shared, own, salt):
        number = next(self.ids)
        self.sequences[number] = Modelled([stem] * shared + [number] * own, "tenant" if salt else None)
        self.start(self.of("waiting", "swapped").index(number))

    @rule(stem=st.integers(0, 1), own=st.integers(0, 30))
    def serve(self, stem, own):
        """A whole request, which leaves a prefix behind."""
        self.add(stem, 50, own, salt=False)
        if (number := max(self.sequences)) in self.of("running"):
            self.run_steps(self.of("running").index(number), [LOOKAHEAD] * 7, overlaps=False)
            self.abort(self.of("running", "waiting", "swapped").index(number))
            while number in self.sequences:
                self.commit_oldest(number)

    @precondition(lambda self: self.of("waiting", "swapped"))
    @rule(pick=pick)
    def start(self, pick):
        number, sequence = self.choose(pick, "waiting", "swapped")
        pool, tokens = self.pool, len(sequence.tokens)
        free, on_host = pool.free_pages, pool.host.idle
        allocation = pool.start(number, tokens, sequence.hashes, tokens)
        if allocation is None:
            assert self.of("running", "aborted")  # Alone it must fit.
            assert pool.free_pages == free
            return
        if sequence.state == "swapped":
            assert allocation.committed == sequence.written
            seen["swap in"] += 1
        elif hit := allocation.committed:
            assert hit % BLOCK == 0
            refilled = pool.geometry.exact_recent if pool.geometry.ring_pages and not pool.states else 0
            assert hit <= tokens - max(refilled, 1)
            seen["hit beside the host" if on_host else "hit"] += 1
            if pool.states or pool.geometry.ring_pages:
                seen[
                    "hit on a state"
                    if pool.states
                    else "hit on an empty ring"
                    if allocation.exact_from
                    else "hit on a ring"
                ] += 1
        sequence.written, sequence.state = allocation.committed, "running"

    @precondition(lambda self: self.of("running"))
    @rule(
        pick=pick,
        sizes=st.lists(st.sampled_from([1, 7, LOOKAHEAD, LOOKAHEAD]), min_size=1, max_size=8),
        overlaps=st.booleans(),
    )
    def run_steps(self, pick, sizes, overlaps):
        """The last one stays in flight."""
        number, sequence = self.choose(pick, "running")
        for size in sizes:
            while len(sequence.steps) > overlaps or self.pool.allocation(number).drafts:
                self.commit_oldest(number)
            if len(sequence.tokens) >= LONGEST:
                return
            if not self.pool.allocate(number, len(sequence.tokens)):
                assert len(self.of("running", "aborted")) > 1 or sequence.steps
                return
            if tokens := min(size, len(sequence.tokens) - sequence.written, self.pool.longest_step(number)):
                assert self.pool.reserve(number, tokens)
                seen["two steps in flight"] += bool(sequence.steps)
                self.launch(number, tokens, 0, 0)

    @precondition(lambda self: self.of("running", in_flight=False))
    @rule(pick=pick, accepted=st.integers(0, DRAFTS))
    def run_drafts(self, pick, accepted):
        number, sequence = self.choose(pick, "running", in_flight=False)
        if len(sequence.tokens) == sequence.written + 1 < LONGEST - DRAFTS and self.pool.reserve(
            number, 1 + DRAFTS, DRAFTS
        ):
            sequence.tokens += [number] * accepted
            self.launch(number, 1 + DRAFTS, DRAFTS, accepted)
            seen["partial commit"] += accepted < DRAFTS

    def launch(self, number, tokens, drafts, accepted):
        sequence = self.sequences[number]
        positions, kept = range(sequence.written, sequence.written + tokens), tokens - drafts + accepted
        sequence.written += kept
        self.write(number, positions, lambda layer, at: sequence.stamp(layer, at) if at < sequence.written else JUNK)
        for state in self.states(number):
            state[:] = sequence.stamp("recurrent", positions.stop - drafts - 1)
        self.pool.snapshot([number])
        sequence.steps.append((positions, kept))
        if sequence.written == len(sequence.tokens):
            sequence.tokens.append(number)

    @precondition(lambda self: self.of("running", "aborted", in_flight=True))
    @rule(pick=pick)
    def commit(self, pick):
        self.commit_oldest(self.choose(pick, "running", "aborted", in_flight=True)[0])

    def commit_oldest(self, number):
        sequence = self.sequences[number]
        positions, kept = sequence.steps.pop(0)
        if sequence.state == "aborted":  # The step may write until now, and that must harm nobody.
            self.write(number, range(max(4, positions.start), positions.stop), lambda *_: JUNK)
            for state in self.states(number):
                state[:] = JUNK
            if not sequence.steps:
                del self.sequences[number]
        self.pool.commit(number, kept)

    @precondition(lambda self: self.of("running"))
    @rule(pick=pick, count=st.integers(1, 2))
    def fork(self, pick, count):
        number, parent = self.choose(pick, "running")
        while parent.steps:
            self.commit_oldest(number)
        own = [next(self.ids) for _ in range(count)]
        children = {
            each: Modelled([*parent.tokens[: parent.written], each], parent.salt, "running", parent.written)
            for each in own
        }
        for each in own[: self.pool.fork_with_hashes(number, {each: child.hashes for each, child in children.items()})]:
            self.sequences[each] = children[each]
            seen["fork within a page"] += parent.written % BLOCK > 0

    @precondition(lambda self: self.of("running"))
    @rule(pick=pick)
    def preempt(self, pick):
        number, sequence = self.choose(pick, "running")
        while sequence.steps:
            self.commit_oldest(number)
        sequence.state = "swapped" if self.pool.swap_out(number) else "waiting"
        if sequence.state == "waiting":
            self.pool.release(number)

    @precondition(lambda self: self.of("running", "waiting", "swapped"))
    @rule(pick=pick)
    def abort(self, pick):
        number, sequence = self.choose(pick, "running", "waiting", "swapped")
        self.pool.release(number)
        sequence.state = "aborted"
        seen["abort in flight"] += bool(sequence.steps)
        if not sequence.steps:
            del self.sequences[number]

    @rule(kind=st.sampled_from(KINDS), count=st.integers(1, 60))
    def evict(self, kind, count):
        tier = self.pool._tiers[kind]
        seen["eviction"] += tier.idle > max(0, tier.available - count)
        for unit in self.pool._take(kind, min(count, tier.available)):
            for layer in tier.layers:
                layer[unit] = 0xFF
            tier.drop(unit)

    @invariant()
    def each_sequence_reads_its_own_state(self):
        for number in self.of("running"):
            sequence, allocation = self.sequences[number], self.pool.allocation(number)
            for layer, cache in enumerate(self.pool.layers):
                visible = range(max(0, sequence.written + 1 - (cache.spec.window or 999)), sequence.written)
                for position, page, at in self.places(number, layer, visible, sequence.written):
                    assert page[at] == sequence.stamp(layer, position)
            taken_in = allocation.scheduled - (allocation.drafts if sequence.steps else allocation.accepted_drafts)
            assert sequence.steps or allocation.committed == allocation.scheduled == sequence.written
            for state in self.states(number) if taken_in else ():
                assert (state == sequence.stamp("recurrent", taken_in - 1)).all()

    @invariant()
    def each_unit_is_in_exactly_one_state(self):
        pool = self.pool
        snapshots = [snapshot for each in pool._allocations.values() for snapshot in each.new_snapshots]
        for tiers, allocations in ((pool._tiers, pool._allocations), (pool._host_tiers, pool._swapped)):
            for kind, tier in enumerate(tiers):
                held = [unit for each in allocations.values() for unit in each.units(kind)]
                held += [unit for x in snapshots if tier is pool._tier(kind, x.on_host) for unit in x.units[kind]]
                assert tier._holders == Counter(held)
                assert sorted([*tier._holders, *tier._idle, *tier._emptied]) == list(range(tier._never_used))
                assert {page: key for key, page in tier._pages.items()} == tier._keys
                assert tier._idle.keys() <= tier._keys.keys() <= tier._idle.keys() | tier._holders.keys()
                assert tier._optional.keys() == {page for page in tier._idle if tier._keys[page].optional}

    def teardown(self):
        for number, sequence in getattr(self, "sequences", {}).items():
            self.pool.release(number)
            for _, kept in sequence.steps:
                self.pool.commit(number, kept)
        if hasattr(self, "pool"):
            assert all(tier.available == tier.num_pages for tier in self.pool._tiers + self.pool._host_tiers)
            assert not self.pool._allocations


def test_no_order_of_operations_leaks_memory_frees_it_twice_or_shows_anothers():
    case = PoolMachine.TestCase
    case.settings = settings(max_examples=150, stateful_step_count=50, deadline=None, derandomize=True, database=None)
    case().runTest()
    assert (+seen).keys() == {
        *("hit", "hit beside the host", "hit on a state", "hit on a ring", "hit on an empty ring", "eviction"),
        *("swap in", "fork within a page", "two steps in flight", "partial commit", "abort in flight"),
    }


def test_only_drafts_can_be_rejected_and_no_step_follows_them():
    pool = ReusingPool(specs_of("nvfp4", [None], max_drafts=2), 20)
    pool.start(0, 1, None, 0)
    with pytest.raises(ValueError, match="may have 2 drafts"):
        pool.reserve(0, 5, drafts=3)
    assert pool.reserve(0, 5, drafts=2)
    with pytest.raises(ValueError, match="committed before the next"):
        pool.reserve(0, 1)
    with pytest.raises(ValueError, match="3 tokens of a step are rejected, but it has 2 drafts"):
        pool.commit(0, 2)
    pool.commit(0, 3)
    assert not pool.reserve(0, 20 * BLOCK)
    assert (pool.allocation(0).committed, pool.allocation(0).scheduled) == (3, 3)


def run_through(pool, number, tokens):
    """Returns how many of them were cached."""
    cached = pool.start(number, len(tokens), BlockHashes(tokens, BLOCK), len(tokens)).committed
    pool.reserve(number, len(tokens) - cached)
    pool.commit(number, len(tokens) - cached)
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
