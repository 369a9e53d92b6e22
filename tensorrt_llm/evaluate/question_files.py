"""The questions of MMLU and GSM8K, from the hub or from the user's copy."""

import csv
import io
import reprlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from tensorrt_llm.documents import json_records
from tensorrt_llm.files import read_text

LETTERS = "ABCD"
_CSV_CELLS = 2 + len(LETTERS)
_CSV_RULE = (
    "each row must be a question, four choices and a letter from A to D. "
    "Delete any title, heading or sep= line, and save the file with commas between the cells"
)
Text = Annotated[str, Field(pattern=r"\S")]


class Question(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)
    hub: ClassVar[tuple[str, str]]  # The data set, and its configuration.
    expected: ClassVar[str]

    question: Text


class MathProblem(Question):
    hub = "openai/gsm8k", "main"
    expected = 'an object with "question", and an "answer" that ends in "#### NUMBER"'

    answer: Annotated[str, Field(pattern=r"#### \S")]

    @field_validator("answer")
    @classmethod
    def _strip(cls, answer: str) -> str:
        return answer.strip()  # A space after the number would make every reply wrong.


class MultipleChoice(Question):
    hub = "cais/mmlu", "all"
    expected = 'an object with "question", "subject", four "choices", and an "answer" from 0 to 3 or A to D'

    subject: Text
    choices: Annotated[list[str], Field(min_length=4, max_length=4)]
    answer: Annotated[int, Field(ge=0, le=3)]

    @field_validator("answer", mode="before")
    @classmethod
    def _letter_as_index(cls, answer: object) -> object:
        letter = str(answer).strip().upper()
        return LETTERS.index(letter) if letter in [*LETTERS] else answer


def read_split(kind: type[Question], path: Path | None, split: str) -> list[dict[str, Any]]:
    """`path` is the folder of a copy, or None for the hub."""
    records = _from_hub(kind, split) if path is None else _from_files(kind, path, split)
    questions = []
    for place, record in records:
        try:
            questions.append(kind.model_validate(record).model_dump())
        except ValidationError as error:
            first = error.errors()[0]
            problem = ": ".join([*map(str, first["loc"][:1]), first["msg"]])
            raise ValueError(f"{place}: {problem}; each record is {kind.expected}") from error
    if not questions:
        raise ValueError(f"the {split} split of {path or kind.hub[0]} has no questions")
    return questions


def _from_hub(kind: type[Question], split: str) -> Iterator[tuple[str, Any]]:
    import datasets

    try:
        rows = datasets.load_dataset(*kind.hub, split=split)
    except Exception as error:  # The hub's clients share no base class.
        raise OSError(f"cannot fetch {kind.hub[0]} from the hub ({error}); give a copy as dataset_path") from error
    return ((f"{kind.hub[0]}, {split} record {number}", row) for number, row in enumerate(rows, 1))


def _from_files(kind: type[Question], folder: Path, split: str) -> Iterator[tuple[str, Any]]:
    if not folder.is_dir():
        raise ValueError(f"the dataset_path {folder} is not a folder; give the folder that holds the splits")
    layouts = {  # The first one that is there counts.
        f"{kind.hub[1]}/{split}-*.parquet": _parquet_records,
        f"{split}/*_{split}.csv": _csv_records,
        f"{split}.jsonl": lambda file: json_records(read_text(file, "dataset"), file, kind.expected),
        f"{split}-*.parquet": _parquet_records,
    }
    for pattern, records in layouts.items():
        if files := sorted(each for each in folder.glob(pattern) if not each.name.startswith(".")):
            return (record for file in files for record in records(file))
    raise ValueError(f"{folder} has no {split} split; it needs one of: {', '.join(layouts)}")


def _parquet_records(file: Path) -> Iterable[tuple[str, Any]]:
    import pyarrow.parquet

    try:
        rows = pyarrow.parquet.read_table(file).to_pylist()
    except ValueError as error:
        raise ValueError(f"{file} is not Parquet: {error}") from error
    return ((f"{file}, row {number}", row) for number, row in enumerate(rows, 1))


def _csv_records(file: Path) -> Iterable[tuple[str, Any]]:
    """One subject of MMLU, as its authors publish it."""
    subject = file.stem.rpartition("_")[0]
    reader = csv.reader(io.StringIO(read_text(file, "dataset")), skipinitialspace=True, strict=True)
    try:
        rows = [(f"{file}, row {number}", row) for number, row in enumerate(reader, 1) if "".join(row).strip()]
    except csv.Error as error:
        raise ValueError(f"{file}, line {reader.line_num} is not CSV ({error}); {_CSV_RULE}") from error
    if not rows:
        raise ValueError(f"{file} has no questions; {_CSV_RULE}")
    for place, row in rows:
        while len(row) > _CSV_CELLS and not row[-1].strip():  # A spreadsheet saves its empty columns too.
            row.pop()
        if len(row) != _CSV_CELLS or row[-1].strip().upper() not in [*LETTERS]:
            raise ValueError(f"{place} has the cells {reprlib.repr(row)}, but {_CSV_RULE}")
        yield place, {"subject": subject, "question": row[0], "choices": row[1:-1], "answer": row[-1]}
