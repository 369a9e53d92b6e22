"""A model's vocabulary, as llguidance needs it."""

import json
from typing import Any

from llguidance import LLTokenizer, TokenizerWrapper
from tokenizers import Tokenizer

from tensorrt_llm._torch.sampling.vocabulary import Vocabulary


class Tokens:
    """The bytes of each token are the detokenizer's, so that the returned text is what the grammar has matched."""

    def __init__(self, tokenizer_json: str, vocab_size: int) -> None:
        self._tokenizer = Tokenizer.from_str(json.dumps(json.loads(tokenizer_json, object_hook=_without_first_space)))
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._tokenizer.encode_special_tokens = True
        vocabulary, ids = Vocabulary(_AsInTransformers(self._tokenizer)), range(vocab_size)
        added = self._tokenizer.get_added_tokens_decoder()
        special = {at for at, token in added.items() if token.special}
        self._text = {at: text for at in ids if at not in special and (text := vocabulary.bytes_of(at))}
        self.added = {token.content: at for at, token in added.items() if at in self._text}  # Such as Qwen 3's <think>.
        self.unspelled = ""  # Forced text that has no tokens. llguidance would skip it, and cannot take an exception.

        # TokenizerWrapper reads these. Each request has its own end tokens, so llguidance gets one past the model's.
        self.tokens = [vocabulary.bytes_of(at) or b"<[%d]>" % at for at in ids] + [b"<[end]>"]
        self.special_token_ids = [at for at in range(vocab_size + 1) if at not in self._text]
        self.bos_token_id, self.eos_token_id = None, vocab_size
        self.llguidance = LLTokenizer(TokenizerWrapper(self))

    def __call__(self, text: str) -> list[int]:
        """The tokens for text that a grammar forces: the tokenizer's own choice, if that spells the text exactly."""
        wanted = text.encode()  # TokenizerWrapper tries bytes first, and learns from this to pass text.
        token_ids: list[int] = self._tokenizer.encode(text, add_special_tokens=False).ids
        if self._spelling(token_ids) != wanted:
            token_ids = self.llguidance.greedy_tokenize(text)
            if self._spelling(token_ids) != wanted:
                self.unspelled = text
        return token_ids

    def _spelling(self, token_ids: list[int]) -> bytes:
        return b"".join(self._text.get(at, b"\xff") for at in token_ids)  # No text has that byte.


def _without_first_space(node: dict[str, Any]) -> dict[str, Any]:
    """Forced text continues an answer, so no part of the tokenizer may put a space before it."""
    match node.get("type"):
        case "Prepend":
            return {"type": "Sequence", "normalizers": []}
        case "Metaspace":
            return node | {"prepend_scheme": "never"}
        case "ByteLevel":
            return node | {"add_prefix_space": False}
    return node


class _AsInTransformers:
    """What Vocabulary asks of a tokenizer. Importing transformers would take a worker seconds."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def __len__(self) -> int:
        return int(self._tokenizer.get_vocab_size())

    def decode(self, token_ids: list[int], skip_special_tokens: bool, **_: bool) -> str:
        return str(self._tokenizer.decode(token_ids, skip_special_tokens))

    def convert_ids_to_tokens(self, token_ids: list[int]) -> list[str | None]:
        return list(map(self._tokenizer.id_to_token, token_ids))
