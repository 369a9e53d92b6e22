"""The routes that only count or list tokens. Each function runs on a worker thread."""

from typing import Annotated, Any

from tensorrt_llm.errors import InvalidRequestError
from tensorrt_llm.llmapi.chat.body import Items, at_most
from tensorrt_llm.llmapi.chat.conversation import Conversation, Message
from tensorrt_llm.llmapi.tokenizing import encode_text
from tensorrt_llm.serve.conversations import pictures_of, with_parsed_calls
from tensorrt_llm.serve.messages.body import CountRequest
from tensorrt_llm.serve.protocol import RequestBody, TokenIds
from tensorrt_llm.serve.service import Service


class TokenizeRequest(RequestBody, Conversation):
    """A prompt, or a conversation."""

    model: str | None = None
    prompt: str | None = None
    messages: Annotated[Items[Message], at_most(8192)] = []
    add_special_tokens: bool = True


class DetokenizeRequest(RequestBody):
    model: str | None = None
    tokens: TokenIds

    def count_token_ids(self) -> int:
        return len(self.tokens)


def tokenize(service: Service, request: TokenizeRequest) -> dict[str, Any]:
    service.check_model(request.model)
    if (request.prompt is None) != bool(request.messages):
        raise InvalidRequestError("give either prompt or messages")
    if request.prompt is None:
        tokens = _chat_tokens(service, request)
    else:
        tokens = encode_text(service.engine, request.prompt, request.add_special_tokens)
    return {"count": len(tokens), "max_model_len": service.engine.max_seq_len, "tokens": tokens}


def detokenize(service: Service, request: DetokenizeRequest) -> dict[str, Any]:
    engine = service.engine
    service.check_model(request.model)
    if engine.tokenizer is None:
        raise InvalidRequestError("this server has no tokenizer (skip_tokenizer_init)")
    if len(request.tokens) > engine.max_seq_len or max(request.tokens, default=0) >= engine.vocab_size:
        raise InvalidRequestError(
            f"give up to {engine.max_seq_len:,} token ids, each below {engine.vocab_size:,}", param="tokens"
        )
    return {"prompt": engine.tokenizer.decode(request.tokens)}


def count_tokens(service: Service, request: CountRequest) -> dict[str, Any]:
    service.check_model(request.model)
    return {"input_tokens": len(_chat_tokens(service, request.as_chat()))}


def _chat_tokens(service: Service, conversation: Conversation) -> list[int]:
    pictures = pictures_of(conversation, service, None)
    return service.prompter.token_ids(with_parsed_calls(conversation, service), pictures)
