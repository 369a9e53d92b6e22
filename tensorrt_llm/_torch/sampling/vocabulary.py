"""The bytes that each token stands for, for any kind of tokenizer."""

import re
from functools import cached_property
from typing import Any

_BROKEN = "\ufffd"  # What a tokenizer makes of bytes that form no character.
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")  # SentencePiece's byte fallback.

# Byte-level BPE spells a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_LEVEL = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(code): byte for code, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)), 0x100)
}


class Vocabulary:
    """It asks the tokenizer about a token when that is first needed. Any thread may use it."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._bytes: dict[int, bytes] = {}
        self._special: dict[int, bool] = {}

    def bytes_of(self, token_id: int) -> bytes:
        """What the token adds in the middle of a text. A special token gives its spelling, an unused id nothing."""
        if token_id not in self._bytes:
            text = self._decode_inside(token_id, skip_special_tokens=False)
            self._bytes[token_id] = (
                text.encode() if text and _BROKEN not in text else self._bytes_in_name(token_id, text)
            )
        return self._bytes[token_id]

    def opening_bytes_of(self, token_id: int) -> bytes:
        """What it adds as the first token of a text, where SentencePiece drops a leading space."""
        data = self.bytes_of(token_id)
        return data if _BROKEN in data.decode(errors="replace") else self._decode([token_id]).encode()

    def is_special(self, token_id: int) -> bool:
        """Whether `skip_special_tokens` leaves it out. So it is for an unused id, and not for every added token."""
        if token_id not in self._special:
            kept, whole = (self._decode_inside(token_id, skip) for skip in (True, False))
            self._special[token_id] = not self.bytes_of(token_id) or (bool(whole) and not kept)
        return self._special[token_id]

    @cached_property
    def has_byte_fallback(self) -> bool:
        return "<0xE2>" in self._tokenizer.get_vocab()

    def _decode(self, token_ids: list[int], skip_special_tokens: bool = False) -> str:
        text: str = self._tokenizer.decode(
            token_ids, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False
        )
        return text

    def _decode_inside(self, token_id: int, skip_special_tokens: bool) -> str:
        """Tokenizers treat the ends of a text differently, so the token is decoded between two plain ones."""
        plain, before, after = self._plain_token
        return self._decode([plain, token_id, plain], skip_special_tokens)[before:-after]

    @cached_property
    def _plain_token(self) -> tuple[int, int, int]:
        """A token of ordinary letters, with its length at the start of a text and after another token."""
        for token_id in range(len(self._tokenizer)):
            if (text := self._decode([token_id], skip_special_tokens=True)).isalnum():
                return token_id, len(text), len(self._decode([token_id] * 2)) - len(text)
        raise ValueError("the tokenizer has no token of letters or digits; pass another, or skip_tokenizer_init=True")

    def _bytes_in_name(self, token_id: int, text: str) -> bytes:
        """Decoding replaces or drops the bytes of a partial character, but the token's name has them."""
        (name,) = self._tokenizer.convert_ids_to_tokens([token_id])
        if not isinstance(name, str):  # Tokenizers on tiktoken name a token by its bytes. An unused id has no name.
            return name or b""
        if len(name) == 1 and "\x80" <= name <= "\xff":
            return name.encode("latin-1")
        if byte := _BYTE_TOKEN.fullmatch(name):
            return bytes.fromhex(byte[1])
        return bytes(_BYTE_LEVEL[each] for each in name) if set(name) <= _BYTE_LEVEL.keys() else text.encode()
