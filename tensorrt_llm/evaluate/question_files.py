"""The questions of MMLU and GSM8K, from the hub or from the user's copy."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from tensorrt_llm.documents import JSON_SUFFIXES, json_records
from tensorrt_llm.files import read_text

LETTERS = "ABCD"
Text = Annotated[str, Field(pattern=r"\S")]


class Question(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)
    hub: ClassVar[tuple[str, str]]  # The data set, and its configuration.
    expected: ClassVar[str]
    columns: ClassVar[tuple[str, ...]]  # Of a CSV file with no heading.

    question: Text


class MathProblem(Question):
    hub = "openai/gsm8k", "main"
    expected = 'an object with "question", and an "answer" that ends in "#### NUMBER"'
    columns = "question", "answer"

    answer: Annotated[str, Field(pattern=r"#### \S")]

    @field_validator("answer")
    @classmethod
    def _strip(cls, answer: str) -> str:
        return answer.strip()  # A space after the number would make every reply wrong.


class MultipleChoice(Question):
    hub = "cais/mmlu", "all"
    expected = 'an object with "question", "subject", four "choices", and an "answer" from 0 to 3 or A to D'
    columns = "question", *LETTERS.lower(), "answer"

    subject: Text
    choices: Annotated[list[str], Field(min_length=4, max_length=4)]
    answer: Annotated[int, Field(ge=0, le=3)]

    @field_validator("answer", mode="before")
    @classmethod
    def _letter_as_index(cls, answer: object) -> object:
        letter = str(answer).strip().upper()
        return LETTERS.index(letter) if letter in [*LETTERS] else answer


def read_split(kind: type[Question], path: Path | None, split: str) -> list[dict[str, Any]]:
    """`path` is a folder, or the test split's one file with the other split beside it."""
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


def _from_files(kind: type[Question], path: Path, split: str) -> Iterator[tuple[str, Any]]:
    if not path.exists():
        raise ValueError(f"the dataset_path {path} does not exist")
    files = (
        [path] if path.is_file() and split == "test" else _find(kind, path.parent if path.is_file() else path, split)
    )
    for file in files:
        subject = re.sub(rf"(?i)[_-]{split}$", "", file.stem)
        for place, record in _records(kind, file):
            if isinstance(record, dict):
                record = {"subject": subject, "choices": [record.get(each) for each in LETTERS.lower()]} | record
            yield place, record


def _find(kind: type[Question], folder: Path, split: str) -> list[Path]:
    """As the hub lays a data set out, or as MMLU's authors do, or simply as SPLIT.jsonl."""
    for place in (folder / kind.hub[1], folder / split, folder / "data" / split, folder):
        for suffix in (*JSON_SUFFIXES, ".parquet", ".csv"):
            name = re.compile(rf"(?i)([^.].*[_-])?{split}(-\d+-of-\d+)?\{suffix}")
            if place.is_dir() and (files := sorted(each for each in place.iterdir() if name.fullmatch(each.name))):
                return files
    raise ValueError(f"{folder} has no {split} split; it needs {split}.jsonl, {split}.parquet or {split}/*_{split}.csv")


def _records(kind: type[Question], file: Path) -> list[tuple[str, Any]]:
    if file.suffix.lower() == ".parquet":
        import pyarrow.parquet

        try:
            rows = pyarrow.parquet.read_table(file).to_pylist()
        except ValueError as error:
            raise ValueError(f"{file} is not Parquet: {error}") from error
        return [(f"{file}, row {number}", row) for number, row in enumerate(rows, 1)]
    text = read_text(file, "dataset")
    return _csv_records(kind, file, text) if file.suffix.lower() == ".csv" else json_records(text, file, kind.expected)


def _csv_records(kind: type[Question], file: Path, text: str) -> list[tuple[str, Any]]:
    def rows(delimiter: str) -> list[tuple[int, list[str]]]:
        try:
            numbered = enumerate(csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True), 1)
            return [(number, row) for number, row in numbered if "".join(row).strip()]
        except csv.Error as error:
            raise ValueError(f"{file} is not CSV: {error}") from error

    # Spreadsheets write whichever separator their language uses.
    table = max(map(rows, ",;\t"), key=lambda each: sum(len(row) >= len(kind.columns) for _, row in each))
    if table and table[0][1][0].lower().startswith("sep="):  # Excel's note of the separator.
        table = table[1:]
    if table and not "".join(table[0][1][1:]).strip():
        raise ValueError(
            f"{file}, row {table[0][0]} has only one cell; delete it if it is a title, "
            "or save the file with commas between the cells"
        )
    heading = [cell.strip().lower() for cell in table[0][1]] if table else []
    columns, table = (heading, table[1:]) if "question" in heading else (list(kind.columns), table)
    for number, row in table:
        if len(row) < len(columns) or "".join(row[len(columns) :]).strip():
            raise ValueError(f"{file}, row {number} has {len(row)} cells but needs these: {', '.join(columns)}")
    return [(f"{file}, row {number}", dict(zip(columns, row, strict=False))) for number, row in table]
