"""Block hashes, by which a sequence finds the cached state of another with the same beginning."""

import hashlib
from array import array
from collections.abc import Iterable, Sequence
from copy import copy
from typing import NamedTuple

# What a key names, besides a unit of a snapshot, which is numbered from 0.
BLOCK = -1
# Counts down over the ring pages that hold the first tokens, which never change. They are under those tokens' hash.
FIRST_RING_PAGE = -2


class Key(NamedTuple):
    """Of a page or a state slot that is kept for reuse."""

    block_hash: bytes
    kind: int
    group: int
    part: int = BLOCK
    optional: bool = False  # A prefix hit works without it, so it is evicted early.


class BlockHashes:
    """A block's hash covers the salt, and all tokens and context up to its end, so the hashes form a prefix tree."""

    def __init__(
        self,
        token_ids: Sequence[int],
        tokens_per_block: int,
        salt: str | None = None,
        context: Iterable[tuple[int, str]] = (),
    ) -> None:
        """`token_ids` may grow. `context` has digests, such as an image's, with the first token that each affects."""
        self._context: dict[int, bytes] = {}  # By the start of that token's block.
        for index, digest in context:
            start = index - index % tokens_per_block
            self._context[start] = self._context.get(start, b"") + f"{index}:{digest};".encode()
        self._token_ids, self._size = token_ids, tokens_per_block
        self._hashes = [hashlib.sha256(ascii(salt).encode()).digest()]

    def branch(self, token_ids: Sequence[int]) -> "BlockHashes":
        """For a sequence that has the same tokens so far, which need not be hashed again."""
        hashes = copy(self)
        hashes._token_ids, hashes._hashes = token_ids, list(self._hashes)
        return hashes

    def __getitem__(self, block: int) -> bytes:
        for start in range((len(self._hashes) - 1) * self._size, (block + 1) * self._size, self._size):
            tokens = array("i", self._token_ids[start : start + self._size])
            self._hashes.append(
                hashlib.sha256(self._hashes[-1] + tokens.tobytes() + self._context.get(start, b"")).digest()
            )
        return self._hashes[block + 1]
