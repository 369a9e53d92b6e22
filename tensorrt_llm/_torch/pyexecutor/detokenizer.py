"""Turns tokens into text as they come, and finds stop strings in it."""

from typing import Any

from tensorrt_llm.config.sampling_params import SamplingParams, as_list

_INCOMPLETE = "\ufffd"  # What a character decodes to while some of its bytes are still to come.


class Detokenizer:
    """`text` only grows, until a stop string cuts it. It never cuts what `settled` has covered."""

    def __init__(self, tokenizer: Any, params: SamplingParams, prefix: list[int]) -> None:
        """`prefix` is decoded ahead of the tokens, and is not searched."""
        self._tokenizer = tokenizer
        self._params = params
        self._stops: list[str] = as_list(params.stop)
        # Tokens decode differently at the start of a text, so each is decoded after the ones before it.
        self._context = prefix[-4:]
        self._pending: list[int] = []
        self.text = self._decode(prefix)
        self._searched = self._search_from = len(self.text)
        self.starts: list[int] = []  # Where in the text each token begins.

    def _decode(self, token_ids: list[int]) -> str:
        text: str = self._tokenizer.decode(
            token_ids,
            skip_special_tokens=self._params.skip_special_tokens,
            spaces_between_special_tokens=self._params.spaces_between_special_tokens,
            clean_up_tokenization_spaces=False,
        )
        return text

    def push(self, token_id: int) -> None:
        self.starts.append(len(self.text))
        self._pending.append(token_id)
        self.flush(whole_characters=True)

    def flush(self, whole_characters: bool = False) -> None:
        if not self._pending:
            return
        new = self._decode(self._context + self._pending)[len(self._decode(self._context)) :]
        if new and not (whole_characters and new.endswith(_INCOMPLETE)):
            self.text += new
            self._context, self._pending = self._pending, []

    def skip_search(self) -> None:
        """Stop strings that are complete by now do not count."""
        self._searched = len(self.text)

    def cut_at_stop(self) -> str | None:
        """Ends the text at the first stop string that has been completed since the last search, and returns it."""
        found = []
        for stop in self._stops:
            at = self.text.find(stop, max(self._search_from, self._searched - len(stop) + 1))
            if at >= 0:
                found.append((at + len(stop), at, stop))
        self.skip_search()
        if not found:
            return None
        end, start, stop = min(found)
        self.text = self.text[: end if self._params.include_stop_str_in_output else start]
        self._pending = []
        return stop

    def settled(self) -> int:
        """The length of the text before any end of it that may yet grow into a stop string."""
        held = (size for stop in self._stops for size in range(1, len(stop)) if self.text.endswith(stop[:size]))
        return max(self._search_from, len(self.text) - max(held, default=0))
