"""A regular expression for any of many words."""

import re
from collections.abc import Collection
from itertools import groupby
from operator import itemgetter


def any_of(markers: Collection[str]) -> re.Pattern[str]:
    """Finds the longest marker at a place, and keeps it when splitting. With no markers it finds nothing."""
    return re.compile(f"({_trie_pattern(sorted(markers))})" if markers else "((?!))")


def _trie_pattern(words: list[str]) -> str:
    """`re` tries alternatives one by one, and a tokenizer can have thousands of special tokens that begin alike."""
    groups = groupby(filter(None, words), itemgetter(0))
    branches = [re.escape(first) + _trie_pattern([word[1:] for word in group]) for first, group in groups]
    return f"(?:{'|'.join(branches)}){'?' if '' in words else ''}" if branches else ""
