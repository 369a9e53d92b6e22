"""Chooses among equal servers the one that has most of a prompt in its cache, as far as its past requests tell."""

import re
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Generic, TypeVar

Server = TypeVar("Server", bound=Hashable)

_SHORTEST_BLOCK = 64  # Bytes. Later blocks are 1/64 of the text before them, so 4 MiB are about 500 blocks.
_KEPT_BLOCKS = 2**15  # For each server: half a million tokens of short prompts, and more of long ones.
_SLACK = 4  # How many more requests than the idlest a server may have, and still be chosen for its cache.
# A quote inside a JSON string follows a backslash, so these find keys. A wrong find costs only a cache hit.
_TEXT_KEY = re.compile(rb'"(?:prompt|messages|tools|input|instructions|system)"\s{0,8}:')
_CONTEXT = [re.compile(rb'"%s"\s{0,8}:\s{0,8}("[^"]{0,256})' % key) for key in (b"cache_salt", b"model")]


def prefix_names(body: bytes) -> list[int]:
    """A name for each whole block of a body from its prompt on, which depends on all before it.

    The body is not parsed, so its shape cannot make this slow. The names hold in one process.
    """
    if not (key := _TEXT_KEY.search(body)):
        return []
    text, found = memoryview(body)[key.start() :], (each.search(body) for each in _CONTEXT)
    name, names, start = hash(tuple(each and each[1] for each in found)), [], 0
    while (end := start + max(_SHORTEST_BLOCK, start // 64)) <= len(text):
        names.append(name := hash((name, bytes(text[start:end]))))
        start = end
    return names


class PrefixRouter(Generic[Server]):
    def __init__(self) -> None:
        self._blocks: defaultdict[Server, OrderedDict[int, None]] = defaultdict(OrderedDict)
        self._last_turn: dict[Server, int] = {}
        self._turn = 0

    def choose(self, names: Sequence[int], loads: Mapping[Server, int]) -> Server:
        """`loads` has each candidate's unfinished requests. Ties go to the idlest, and then in turn."""
        most = min(loads.values()) + _SLACK
        server = min(
            (each for each, load in loads.items() if load <= most),
            key=lambda each: (-self._matching(each, names), loads[each], self._last_turn.get(each, 0)),
        )
        self._turn = self._last_turn[server] = self._turn + 1
        blocks = self._blocks[server]
        for name in reversed(names):  # So that a prefix is forgotten from its end.
            blocks[name] = None
            blocks.move_to_end(name)
        while len(blocks) > _KEPT_BLOCKS:
            blocks.popitem(last=False)
        return server

    def forget(self, server: Server) -> None:
        self._blocks.pop(server, None)
        self._last_turn.pop(server, None)

    def _matching(self, server: Server, names: Sequence[int]) -> int:
        blocks = self._blocks[server]
        return next((count for count, name in enumerate(names) if name not in blocks), len(names))
