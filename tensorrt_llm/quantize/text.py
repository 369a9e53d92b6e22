"""The user's calibration text, cut into samples."""

import json
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from tensorrt_llm._torch.models.samples import Samples
from tensorrt_llm.files import read_text
from tensorrt_llm.logger import logger
from tensorrt_llm.quantize.options import SHORTEST_SAMPLE

_CHARACTERS_A_TOKEN = 16  # More than any ordinary text has.
_RECORD = 'a string, or an object with "text" or "messages"'


def read_documents(path: Path, tokenizer: Any) -> list[str]:
    """A .jsonl or .json file holds records. Any other file is one document."""
    if not path.is_file():
        raise ValueError(f"the dataset {path} is not a file; give a text file, or a .jsonl file with {_RECORD} a line")
    text, kind = read_text(path, "dataset"), path.suffix.lower()
    if "\0" in text:
        raise ValueError(f"the dataset {path} is not text; give a text file, or a .jsonl file with {_RECORD} a line")
    if kind not in (".json", ".jsonl", ".ndjson"):
        return [text]
    if text.lstrip().startswith("["):
        records = [(f"{path}, record {number}", each) for number, each in enumerate(_parse(text, str(path)), 1)]
    else:
        lines = ((f"{path}, line {number}", line) for number, line in enumerate(text.split("\n"), 1) if line.strip())
        records = [(place, _parse(line.removeprefix("\ufeff"), place)) for place, line in lines]
    return [_document(record, place, tokenizer) for place, record in records]


def _parse(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise ValueError(f"{place} is not JSON ({error}); each record is {_RECORD}") from error


def _document(record: Any, place: str, tokenizer: Any) -> str:
    if isinstance(record, dict) and "text" not in record and isinstance(record.get("messages"), list):
        try:
            return str(tokenizer.apply_chat_template(record["messages"], tokenize=False))
        except (ValueError, TypeError, LookupError, TemplateError) as error:
            raise ValueError(f"{place}: the model's chat template cannot render its messages ({error})") from error
    text = record.get("text") if isinstance(record, dict) else record
    if not isinstance(text, str):
        raise ValueError(f"{place} must be {_RECORD}")
    return text


def cut_samples(documents: list[str], tokenizer: Any, count: int, length: int, source: Path) -> Samples:
    """Windows that are spread evenly over the text, each beginning as a prompt does."""
    text, span = "\n\n".join(documents).strip(), length * _CHARACTERS_A_TOKEN

    def encode(piece: str) -> list[int]:
        return list(tokenizer.encode(piece, add_special_tokens=False, verbose=False))

    start = [each for each in tokenizer.encode("a")[:1] if each == tokenizer.bos_token_id]
    room = length - len(start)
    if len(text) >= count * span:  # Most of a large file need not be tokenized.
        windows = [
            encode(text[at : at + span])[:room] for at in range(0, count * (len(text) // count), len(text) // count)
        ]
    else:
        token_ids = encode(text)
        step = max(room, len(token_ids) // count)
        windows = [token_ids[at : at + room] for at in range(0, len(token_ids), step)][:count]
    windows = [each if each[:1] == start else start + each for each in windows if len(start + each) >= SHORTEST_SAMPLE]
    if not windows:
        raise ValueError(f"the dataset {source} has fewer than {SHORTEST_SAMPLE} tokens; give more text, or none")
    if (tokens := sum(map(len, windows))) < 0.9 * count * length:
        logger.warning(
            f"{source} gives only {tokens:,} of the {count * length:,} tokens asked for; calibrating on those"
        )
    return Samples(len(windows), length, windows)
