"""How the reply to a conversation is to be read, and what holds it to its format."""

import json
import math
from dataclasses import replace
from typing import Any

from tensorrt_llm.config.sampling_params import GuidedDecodingParams
from tensorrt_llm.errors import InvalidRequestError
from tensorrt_llm.llmapi.chat.conventions import BARE, HARMONY, HARMONY_CALLS, Calling, texts_of
from tensorrt_llm.llmapi.chat.conversation import Conversation
from tensorrt_llm.llmapi.chat.grammar import reply_grammar
from tensorrt_llm.llmapi.chat.parser import HARMONY_MARKERS, MESSAGE, START, ReplyFormat, ReplyParser
from tensorrt_llm.llmapi.chat.scanner import SpecialTokens
from tensorrt_llm.llmapi.chat.template import THINKING_SWITCHES, ChatTemplate, Segments

_LONGEST_HEADER = 200


def plan_reply(
    template: ChatTemplate,
    conversation: Conversation,
    prompt: Segments,
    guided: GuidedDecodingParams | None,
    skips_special_tokens: bool,
) -> tuple[ReplyFormat, GuidedDecodingParams | None]:
    """`guided` is what the caller asks of the text. The result takes its place."""
    functions, must_call = conversation.callable_functions, conversation.must_call
    if must_call and not functions:
        raise InvalidRequestError("tool_choice asks for a function that is not in tools")
    if guided and (guided.regex is not None or guided.grammar is not None):
        if functions:
            raise InvalidRequestError("an answer in a regex or grammar cannot call a tool; set tool_choice to 'none'")
        return ReplyFormat(SpecialTokens((), ()), skips_special_tokens=skips_special_tokens), guided
    thinking, calling = template.thinking, _calling(template, must_call) if functions else None
    harmony = HARMONY_MARKERS if thinking is HARMONY or calling is HARMONY_CALLS else ()
    tokens = SpecialTokens(template.special_tokens, texts_of((thinking, calling, harmony)))
    reply = ReplyFormat(
        tokens,
        thinking,
        calling,
        functions,
        enforced={name for name, function in functions.items() if function.strict or must_call},
        most_calls=math.inf if conversation.parallel_tool_calls else 1,
        is_structured=guided is not None,
        skips_special_tokens=skips_special_tokens,
    )
    reply = replace(reply, begun=_begun(reply, conversation, prompt))
    if not (reply.enforced or guided):
        return reply, None
    reasoning = _reasoning(reply, conversation, is_free=not (must_call or guided))
    if not functions and reasoning == "none" and not reply.is_harmony:
        return reply, guided
    schema = _schema(guided) if guided else None
    grammar = reply_grammar(reply, template.special_tokens, reasoning, must_call, schema)
    return reply, GuidedDecodingParams(grammar=grammar)


def _calling(template: ChatTemplate, must_call: bool) -> Calling:
    if template.calling is None and not must_call:
        raise InvalidRequestError(
            "the chat template writes tool calls in no convention that is known here; "
            "set tool_choice to 'required' or a function, or start the server with --tool_parser"
        )
    return template.calling or Calling((BARE,))


def _begun(reply: ReplyFormat, conversation: Conversation, prompt: Segments) -> str:
    """As much of the prompt's end as the parser needs: an open reasoning's marker, and a message to be continued."""
    text = "".join(piece if is_spelled else reply.tokens.coded(piece) for piece, is_spelled in prompt)
    last, given = conversation.messages[-1], ""
    if conversation.continue_final_message:
        given = (last.text or last.thought).strip()
        closing = reply.tokens.coded(reply.thinking.closing) if reply.thinking else ""
        if not text.rstrip().endswith(given) and closing:  # The template has taken reasoning out of the content.
            given = given.rpartition(closing)[2].strip()
        if not text.rstrip().endswith(given):
            return given
    start = len(text.rstrip()) - len(given)
    before = text[:start].rstrip()
    if reply.is_harmony:
        header = before.rfind(reply.tokens.coded(START), max(0, start - _LONGEST_HEADER))
        return text[header:] if header >= 0 and before.endswith(reply.tokens.coded(MESSAGE)) else ""
    if reply.thinking and before.endswith(opening := reply.tokens.coded(reply.thinking.opening)):
        return text[len(before) - len(opening) :]
    return text[start:] if given else ""


def _reasoning(reply: ReplyFormat, conversation: Conversation, is_free: bool) -> str:
    """A forced call or format begins at once, unless the prompt has opened the reasoning or the request asks for it."""
    if ReplyParser(reply).is_reasoning:
        return "open"
    if reply.thinking is None or reply.begun:
        return "none"
    switches = map(conversation.chat_template_kwargs.get, THINKING_SWITCHES)
    is_asked = conversation.reasoning_effort not in (None, "none") or any(switches)
    return "may open" if is_free or is_asked or reply.is_harmony else "none"


def _schema(guided: GuidedDecodingParams) -> dict[str, Any]:
    schema = {"type": "object"} if guided.json_object else guided.json
    try:
        schema = schema.model_json_schema() if hasattr(schema, "model_json_schema") else schema
        return dict(json.loads(schema) if isinstance(schema, str) else schema)
    except (ValueError, TypeError) as error:
        raise InvalidRequestError(f"the JSON schema is no object: {error}") from error
