"""A completion's prompt as `echo` returns it."""

from typing import NamedTuple

from tensorrt_llm._torch.engine import Engine
from tensorrt_llm._torch.sampling.detokenizer import Detokenizer
from tensorrt_llm.llmapi.outputs import RequestOutput
from tensorrt_llm.serve.protocol import CompletionRequest


class Echo(NamedTuple):
    text: str
    offsets: list[int]  # With logprobs: for each token, the characters that begin before it.


def echo_of(engine: Engine, result: RequestOutput, request: CompletionRequest) -> Echo:
    """The client's own text if it is all there, and else the decoded tokens."""
    text = None if request.truncate_prompt_tokens else result.prompt
    if text is not None and request.logprobs is None:
        return Echo(text, [])
    if text is not None and engine.tokenizer.is_fast:  # The others cannot say where their tokens are.
        return Echo(text, _offsets_in(text, engine, request.add_special_tokens))
    detokenizer = Detokenizer(engine.vocabulary, skip_special_tokens=False)
    ends = [detokenizer.push(token_id).stop for token_id in result.prompt_token_ids]
    if request.max_tokens == 0:  # Otherwise a character that the prompt began comes with the answer.
        detokenizer.flush()
    return Echo(detokenizer.text, [min(end, len(detokenizer.text)) for end in [0, *ends[:-1]]])


def _offsets_in(text: str, engine: Engine, add_special_tokens: bool) -> list[int]:
    """Tokens that the tokenizer adds take no room: BOS, or a space that SentencePiece maps to the next character."""
    encoded = engine.tokenizer(text, add_special_tokens=add_special_tokens, return_offsets_mapping=True)
    offsets, reached = [], 0
    for token_id, (start, end) in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True):
        offsets.append(reached)
        if not (engine.vocabulary.bytes_of(token_id) == b" " and text[start:end].strip()):
            reached = max(reached, end)
    return offsets
