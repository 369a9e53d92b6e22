"""From a conversation to all that the engine needs to reply to it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from tensorrt_llm._torch.engine import Engine
from tensorrt_llm._torch.loading.vision import Picture
from tensorrt_llm.config.sampling_params import SamplingParams, as_list
from tensorrt_llm.llmapi.chat.conversation import Conversation
from tensorrt_llm.llmapi.chat.encoder import ChatEncoder
from tensorrt_llm.llmapi.chat.parser import ReplyFormat
from tensorrt_llm.llmapi.chat.reading import AnswerFinder, ThinkingBudget
from tensorrt_llm.llmapi.chat.template import ChatTemplate, Segments
from tensorrt_llm.llmapi.chat.turn import plan_reply
from tensorrt_llm.llmapi.images import expanded_text
from tensorrt_llm.llmapi.inputs import end_ids_of
from tensorrt_llm.llmapi.tokenizing import encode_text


class ChatPrompt(NamedTuple):
    prompt: dict[str, Any]
    params: SamplingParams
    reply: ReplyFormat


class ChatPrompter:
    """Any thread may use it."""

    def __init__(
        self, engine: Engine, template: str | None, tool_parser: str = "auto", reasoning_parser: str = "auto"
    ) -> None:
        self._engine, self._encoder = engine, ChatEncoder(engine)
        if not template and engine.tokenizer is not None:
            template = engine.model.vision.chat_template()
        self._template = ChatTemplate(engine.tokenizer, template, tool_parser, reasoning_parser)

    def token_ids(self, conversation: Conversation, pictures: Sequence[Picture]) -> list[int]:
        return self._encode(self._template.render(conversation), pictures, None)

    def prepare(
        self,
        conversation: Conversation,
        params: SamplingParams,
        pictures: Sequence[Picture] = (),
        token_ids: Sequence[int] = (),
    ) -> ChatPrompt:
        """`token_ids`, if given, take the place of those that the conversation comes to."""
        text = self._template.render(conversation)
        reply, guided = plan_reply(
            self._template, conversation, text, params.guided_decoding, params.skip_special_tokens
        )
        token_ids = token_ids or self._encode(text, pictures, params.truncate_prompt_tokens)
        params = replace(
            params,
            guided_decoding=guided,
            skip_special_tokens=params.skip_special_tokens and not reply.tokens.codes,  # Else the parser skips them.
            stop_token_ids=[*(params.stop_token_ids or ()), *self._call_ends(reply, params)],
            logits_processor=[*as_list(params.logits_processor), *self._budget(conversation, reply, len(token_ids))],
            exclude_input_from_output=True,
            _starts_text=not conversation.continue_final_message,
            _answer_finder=partial(AnswerFinder, reply) if params.stop and (reply.thinking or reply.calling) else None,
        )
        return ChatPrompt({"prompt_token_ids": token_ids, "multi_modal_data": {"image": pictures}}, params, reply)

    def _encode(self, text: Segments, pictures: Sequence[Picture], keep_last: int | None) -> list[int]:
        if pictures:
            own = ["" if is_spelled else piece for piece, is_spelled in text]
            expanded = expanded_text(own, pictures, self._engine.model.vision.processor.image_token)
            text = [each if each[1] else (piece, False) for each, piece in zip(text, expanded, strict=True)]
        return self._encoder.encode(text, keep_last)

    def _call_ends(self, reply: ReplyFormat, params: SamplingParams) -> set[int]:
        """Some checkpoints leave them out of their end tokens."""
        special = self._template.special_tokens
        names = reply.calling.end_tokens if reply.calling and not params.ignore_eos else ()
        return {special[name] for name in names if name in special} - end_ids_of(params, self._engine)

    def _budget(self, conversation: Conversation, reply: ReplyFormat, prompt_length: int) -> list[ThinkingBudget]:
        if (budget := conversation.thinking_token_budget) is None or reply.thinking is None:
            return []
        vocabulary = self._engine.vocabulary
        closing = encode_text(self._engine, reply.thinking.closing)
        return [ThinkingBudget(reply, vocabulary, prompt_length, budget, closing)]
