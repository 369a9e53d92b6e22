"""Chooses among equal servers the one that has most of a prompt in its cache, as far as its past requests tell."""

import json
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Generic, TypeVar

Server = TypeVar("Server", bound=Hashable)

_BLOCK_CHARACTERS = 64
_KEPT_BLOCKS = 2**17  # For each server: about two million tokens.
_SLACK = 4  # How many more requests than the idlest a server may have, and still be chosen for its cache.


def json_object(body: bytes) -> dict[str, Any] | None:
    """None leaves it to a model's server to say what is wrong."""
    try:
        fields = json.loads(body)
        json.dumps(fields)  # Writing takes more stack than reading.
    except (ValueError, RecursionError):
        return None
    return fields if isinstance(fields, dict) else None


def prefix_names(fields: Mapping[str, Any]) -> list[int]:
    """A name for each whole block of a request's text, which depends on all before it. They hold in one process."""
    text = json.dumps([fields.get("tools"), fields.get("messages"), fields.get("prompt")], sort_keys=True)
    name, names = hash(str(fields.get("cache_salt"))), []
    for end in range(_BLOCK_CHARACTERS, min(len(text), _KEPT_BLOCKS * _BLOCK_CHARACTERS) + 1, _BLOCK_CHARACTERS):
        names.append(name := hash((name, text[end - _BLOCK_CHARACTERS : end])))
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
