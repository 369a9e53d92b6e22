"""Users' text and records, read from their files, and text cut into windows of tokens."""

import json
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from tensorrt_llm.files import read_text

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_CHARACTERS_A_TOKEN = 16  # More than any ordinary text has.
_RECORD = 'a string, or an object with "text" or "messages"'


def read_documents(path: Path, tokenizer: Any) -> list[str]:
    """A .jsonl or .json file holds records. Any other file is one document."""
    if not path.is_file():
        raise ValueError(f"the dataset {path} is not a file; give a text file, or a .jsonl file with {_RECORD} a line")
    text = read_text(path, "dataset")
    if "\0" in text:
        raise ValueError(f"the dataset {path} is not text; give a text file, or a .jsonl file with {_RECORD} a line")
    if path.suffix.lower() not in JSON_SUFFIXES:
        return [text]
    return [_document(record, place, tokenizer) for place, record in json_records(text, path, _RECORD)]


def json_records(text: str, path: Path, expected: str) -> list[tuple[str, Any]]:
    """Those of a JSON array or of JSON lines, each after its place in the file. An error says what is `expected`."""

    def parse(piece: str, place: str) -> Any:
        try:
            return json.loads(piece.removeprefix("\ufeff"))  # Files that were joined keep their marks.
        except ValueError as error:
            raise ValueError(f"{place} is not JSON ({error}); each record is {expected}") from error

    if text.lstrip().startswith("["):
        return [(f"{path}, record {number}", each) for number, each in enumerate(parse(text, str(path)), 1)]
    lines = ((f"{path}, line {number}", line) for number, line in enumerate(text.split("\n"), 1) if line.strip())
    return [(place, parse(line, place)) for place, line in lines]


def _document(record: Any, place: str, tokenizer: Any) -> str:
    text = record.get("text") if isinstance(record, dict) else record
    if text is None and isinstance(record, dict) and isinstance(record.get("messages"), list):
        text = _conversation(record["messages"], place, tokenizer)
    if not isinstance(text, str):
        raise ValueError(f"{place} must be {_RECORD}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{place} has half of a character, {text[error.start]!a}; delete it") from error
    return text


def _conversation(messages: list[Any], place: str, tokenizer: Any) -> str:
    for number, each in enumerate(messages, 1):
        # Jinja renders a missing key as nothing, which would leave only the template's own text.
        if isinstance(each, dict) and not ("role" in each and each.keys() & {"content", "tool_calls"}):
            raise ValueError(f'{place}: message {number} has the keys {list(each)}, but needs "role" and "content"')
    try:
        return str(tokenizer.apply_chat_template(messages, tokenize=False))
    except (ValueError, TypeError, LookupError, TemplateError) as error:
        raise ValueError(f"{place}: the model's chat template cannot render its messages ({error})") from error


def encode(tokenizer: Any, text: str) -> list[int]:
    """With no special tokens added."""
    return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))


def prompt_start(tokenizer: Any) -> list[int]:
    """The start token, if the tokenizer gives prompts one."""
    return [each for each in tokenizer.encode("a")[:1] if each == tokenizer.bos_token_id]


def cut_windows(documents: list[str], tokenizer: Any, count: int, length: int) -> list[list[int]]:
    """Windows that are spread evenly over the text, each beginning as a prompt does. A short text gives less."""
    text, span, start = "\n\n".join(documents).strip(), length * _CHARACTERS_A_TOKEN, prompt_start(tokenizer)
    room = length - len(start)
    if len(text) >= count * span:  # Most of a large file need not be tokenized.
        step = len(text) // count
        windows = [encode(tokenizer, text[at : at + span])[:room] for at in range(0, count * step, step)]
    else:
        token_ids = encode(tokenizer, text)
        step = max(room, len(token_ids) // count)
        windows = [token_ids[at : at + room] for at in range(0, len(token_ids), step)][:count]
    return [each if each[:1] == start else start + each for each in windows]
