"""Names for the blocks of a sequence, by which another with the same beginning finds them."""

import hashlib
from array import array
from collections.abc import Sequence
from copy import copy


class BlockNames:
    """A block's name is a hash of the salt and of all tokens up to its end, so the names form a prefix tree."""

    def __init__(self, token_ids: Sequence[int], tokens_per_block: int, salt: str | None = None) -> None:
        """`token_ids` may grow."""
        self._token_ids, self._size = token_ids, tokens_per_block
        self._names = [hashlib.sha256(ascii(salt).encode()).digest()]

    def branch(self, token_ids: Sequence[int]) -> "BlockNames":
        """For a sequence that has the same tokens so far, which need not be hashed again."""
        names = copy(self)
        names._token_ids, names._names = token_ids, list(self._names)
        return names

    def __getitem__(self, block: int) -> bytes:
        for start in range((len(self._names) - 1) * self._size, (block + 1) * self._size, self._size):
            tokens = array("i", self._token_ids[start : start + self._size])
            self._names.append(hashlib.sha256(self._names[-1] + tokens.tobytes()).digest())
        return self._names[block + 1]
