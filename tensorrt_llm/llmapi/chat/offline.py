"""`LLM.chat`'s side: conversations as Python objects in, and messages out."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel, ValidationError

from tensorrt_llm._torch.engine import Engine
from tensorrt_llm._torch.loading.vision import Picture
from tensorrt_llm.errors import InvalidRequestError
from tensorrt_llm.llmapi.chat.conversation import Conversation
from tensorrt_llm.llmapi.chat.events import as_message
from tensorrt_llm.llmapi.chat.parser import ReplyFormat
from tensorrt_llm.llmapi.chat.reading import ReplyReader
from tensorrt_llm.llmapi.images import pictures_of
from tensorrt_llm.llmapi.outputs import RequestOutput


def read_conversation(
    messages: Sequence[Any], options: Mapping[str, Any], engine: Engine, salt: str | None
) -> tuple[Conversation, list[Picture]]:
    """An image is a part {"type": "image", "image": ...}, as in transformers."""
    images: list[Any] = []

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping) and value.get("type") == "image":
            images.append(value.get("image"))
            return {"type": "image_url", "image_url": ""}
        return value

    def without_images(message: Any) -> Any:
        message = message.model_dump() if isinstance(message, BaseModel) else message
        has_parts = isinstance(message, Mapping) and isinstance(message.get("content"), list)
        return {**message, "content": list(map(plain, message["content"]))} if has_parts else message

    try:
        conversation = Conversation.model_validate({**options, "messages": list(map(without_images, messages))})
    except ValidationError as error:
        raise InvalidRequestError(str(error)) from error
    if len(conversation.image_urls) > len(images):
        raise InvalidRequestError('LLM.chat fetches no image_url; give {"type": "image", "image": a PIL image}')
    return conversation, pictures_of({"multi_modal_data": {"image": images}}, engine, salt)


def add_messages(result: RequestOutput, reply: ReplyFormat, engine: Engine) -> None:
    for answer in result.outputs:
        answer.message = as_message(ReplyReader(reply, engine.vocabulary, answer).read())
        answer.text = answer.message["content"]
