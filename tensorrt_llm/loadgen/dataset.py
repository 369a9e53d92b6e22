"""The requests of a benchmark: their file, and making random ones."""

import random
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from tensorrt_llm.errors import unknown_name
from tensorrt_llm.files import read_text, write_atomically


class Task(BaseModel):
    """One line. Those of a conversation run in order, and each prompt continues all that was said in it before."""

    model_config = ConfigDict(extra="forbid")

    version: Literal[1] = 1
    task_id: int | str | None = None
    conversation: int | str | None = None
    prompt: Annotated[str, Field(min_length=1)] | None = None
    input_ids: Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)] | None = None  # It wins over `prompt`.
    output_tokens: int = Field(ge=1)

    @model_validator(mode="after")
    def _has_a_prompt(self) -> "Task":
        if self.prompt is None and self.input_ids is None:
            raise ValueError("it needs prompt or input_ids")
        return self


def read_dataset(path: Path, count: int = 0) -> list[Task]:
    """The first `count` tasks, or for 0 all."""
    lines = read_text(path, "dataset").split("\n")
    tasks = [_read_line(line, f"{path}, line {number}") for number, line in enumerate(lines, 1) if line.strip()]
    if len(tasks) < max(count, 1):
        raise ValueError(f"the dataset {path} has {len(tasks)} requests but {max(count, 1)} are needed")
    return tasks[: count or None]


def _read_line(line: str, place: str) -> Task:
    try:
        return Task.model_validate_json(line.removeprefix("\ufeff"))  # Files that were joined keep their marks.
    except ValidationError as error:
        first = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
        if first["type"] == "extra_forbidden":
            raise ValueError(f"{place}: {unknown_name('the key', first['loc'][0], Task.model_fields)}") from error
        problem = ": ".join([*map(str, first["loc"][:1]), first["msg"].removeprefix("Value error, ")])
        raise ValueError(
            f"{place}: {problem}; each line is one JSON object, with a prompt and output_tokens"
        ) from error


def write_dataset(path: Path, tasks: Iterable[Task]) -> None:
    write_atomically(path, "".join(task.model_dump_json(exclude_none=True) + "\n" for task in tasks).encode())


class Shape(NamedTuple):
    num_requests: int
    input_mean: int
    input_stdev: int
    output_mean: int
    output_stdev: int
    turns: int
    turn_tokens: int


def make_dataset(shape: Shape, vocab_size: int, seed: int) -> Iterator[Task]:
    draw = random.Random(seed)

    def length(mean: int, stdev: int) -> int:
        return max(1, round(draw.gauss(mean, stdev)))

    for task_id in range(shape.num_requests * shape.turns):
        conversation, turn = divmod(task_id, shape.turns)
        tokens = shape.turn_tokens if turn else length(shape.input_mean, shape.input_stdev)
        yield Task(
            task_id=task_id,
            conversation=conversation if shape.turns > 1 else None,
            input_ids=draw.choices(range(vocab_size), k=tokens),
            output_tokens=length(shape.output_mean, shape.output_stdev),
        )
