"""The latest responses and their conversations, in memory."""

import threading
from collections import OrderedDict
from typing import NamedTuple

from starlette.exceptions import HTTPException


class Stored(NamedTuple):
    """Both are JSON."""

    response: str
    conversation: str


class ResponseStore:
    """Any thread may use it. What has gone unused for longest is dropped first."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes, self._bytes = most_bytes, 0
        self._entries: OrderedDict[str, Stored] = OrderedDict()
        self._lock = threading.RLock()

    def put(self, response_id: str, entry: Stored) -> None:
        if (size := sum(map(len, entry))) > self._most_bytes:
            return
        with self._lock:
            self._entries[response_id], self._bytes = entry, self._bytes + size
            while self._bytes > self._most_bytes:
                self.delete(next(iter(self._entries)))

    def get(self, response_id: str) -> Stored:
        with self._lock:
            if response_id not in self._entries:
                raise HTTPException(
                    404,
                    f"the response {response_id[:100]!r} is not stored, as after store=false, a restart, or more than "
                    "--max_stored_bytes of later ones; send the whole conversation as input",
                )
            self._entries.move_to_end(response_id)
            return self._entries[response_id]

    def delete(self, response_id: str) -> None:
        with self._lock:
            self._bytes -= sum(map(len, self.get(response_id)))
            del self._entries[response_id]
