"""Turns tokens into text as they come, and ends it at a stop string.

It decodes the tokens' bytes itself. The DecodeStream of tokenizers raises on some invalid UTF-8, and decodes all that
it has held back again for each token, so a run of broken characters or of special tokens costs it quadratic time.
"""

import codecs
import re
from collections.abc import Sequence
from copy import copy

from tensorrt_llm._torch.sampling.stop_strings import AnswerFinder, Match, StopSearch, StopStrings
from tensorrt_llm._torch.sampling.vocabulary import Vocabulary

_UTF8 = codecs.getincrementaldecoder("utf-8")
_STRAY_BYTE = re.compile("[\udc80-\udcff]")  # How surrogateescape spells a byte that is part of no character.
_LONGEST_PARTIAL = 3  # Bytes of an unfinished character.


class Detokenizer:
    """`text` only grows, until a stop string cuts it. It never cuts what `settled` has covered."""

    def __init__(self, vocabulary: Vocabulary, skip_special_tokens: bool) -> None:
        self._vocabulary, self._skips = vocabulary, skip_special_tokens
        self._utf8 = _UTF8("surrogateescape")
        self._inherited = 0  # Bytes in the decoder that are the prompt's.
        self.at_start = True  # Of a text, where the tokenizer may drop a space.
        self.text = ""
        self.match: Match | None = None
        self._shown_search = self._full_search = StopSearch(())
        self._finder: AnswerFinder | None = None

    def branch(self, stops: StopStrings) -> "Detokenizer":
        """A copy for one answer, which looks for stop strings in the text from here on."""
        answer = copy(self)
        answer._utf8 = copy(self._utf8)
        answer._shown_search = StopSearch(stops.every)
        answer._finder = finder = stops.answer_finder() if stops.answer_finder else None
        anywhere = {*stops.with_special_tokens, *(filter(finder.is_about_markers, stops.every) if finder else ())}
        answer._full_search = StopSearch(tuple(sorted(anywhere)) if self._skips or finder else ())
        return answer

    def follow(self, prompt: Sequence[int]) -> None:
        """Goes on from a prompt without showing it. A character that the prompt began comes with the answer."""
        ending = b""
        for token_id in reversed(prompt):
            if not self._hides(token_id):
                ending, self.at_start = self._vocabulary.bytes_of(token_id) + ending, False
                if len(ending) >= _LONGEST_PARTIAL:
                    break
        self._utf8.decode(ending)
        self._inherited = len(self._utf8.getstate()[0])

    def push(self, token_id: int, hide: bool = False) -> range:
        """Returns the characters that the token has bytes in. `match` is the stop string that it completes, if any."""
        vocabulary, first = self._vocabulary, len(self.text)
        if hide or self._hides(token_id):
            self.match = self._full_search.feed(vocabulary.bytes_of(token_id).decode(errors="replace"), first, True)
            return range(self._begun(), self._begun())
        new = self._decode(vocabulary.opening_bytes_of(token_id) if self.at_start else vocabulary.bytes_of(token_id))
        self.at_start = False
        self.text += new
        matches = [self._full_search.feed(new, first)]
        if self._finder is None:
            matches.append(self._shown_search.feed(new, first))
        else:
            found = self._finder.feed(new, vocabulary.is_special(token_id))
            matches += [self._shown_search.feed(self.text[at], at) for at in found]
        self.match = min(filter(None, matches), default=None)
        return range(first, self._begun())

    def flush(self) -> None:
        """Ends the text, and with it any unfinished character."""
        self.text += self._decode(b"", final=True)

    def cut(self, length: int) -> None:
        self.text = self.text[:length]
        self._utf8.reset()

    def settled(self) -> int:
        """The length of the text before any end of it that may yet grow into a stop string."""
        held = [search.held_from for search in (self._shown_search, self._full_search)]
        held += [self._finder.undecided_from] if self._finder else []
        return min((position for position in held if position is not None), default=len(self.text))

    def _hides(self, token_id: int) -> bool:
        return self._skips and self._vocabulary.is_special(token_id)

    def _begun(self) -> int:
        return len(self.text) + (len(self._utf8.getstate()[0]) > self._inherited)

    def _decode(self, data: bytes, final: bool = False) -> str:
        text = self._utf8.decode(data, final)
        if text and self._inherited:  # A character that the prompt began, and that stays unfinished, is the prompt's.
            text, self._inherited = text[self._inherited if _STRAY_BYTE.match(text) else 0 :], 0
        if not _STRAY_BYTE.search(text):
            return text
        if self._vocabulary.has_byte_fallback:  # Such a tokenizer marks each byte, and the others each character.
            return _STRAY_BYTE.sub("\ufffd", text)
        return text.encode(errors="surrogateescape").decode(errors="replace")
