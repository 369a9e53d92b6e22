"""The base of what clients send as JSON. An unknown field is refused, and null stands for a field's default."""

from collections.abc import Collection, Mapping
from functools import cache, reduce
from operator import or_
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Discriminator, Field, Tag, model_validator
from pydantic_core import PydanticCustomError

from tensorrt_llm.errors import unknown_name

T = TypeVar("T")
_MOST_NAMED_FIELDS = 5  # In the error about unknown ones.


def at_most(limit: int) -> BeforeValidator:
    """pydantic's max_length may validate every item before it looks at their number."""

    def check(value: object) -> object:
        if isinstance(value, list | dict) and len(value) > limit:
            raise ValueError(f"it has {len(value):,} items but the limit is {limit:,}; send fewer")
        return value

    return BeforeValidator(check)


def _shape(value: object) -> str:
    return "<list>" if isinstance(value, list) else "<one>"


# A union without a discriminator would validate a value once for each member, and report the errors of all.
# A tag is in angle brackets, so that it can be told from a field's name in an error's location.
One = Annotated[T, Tag("<one>")]
Several = Annotated[T, Tag("<list>")]
ByShape = Discriminator(_shape)
Items = Annotated[list[T], Field(fail_fast=True)]  # Without this, each bad item gets an error of its own.


@cache
def _field_names(model: type[BaseModel]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in model.model_fields.items())


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    ignored: ClassVar[Collection[str]] = ()  # Fields that cannot change the answer.

    @model_validator(mode="before")
    @classmethod
    def _known_and_set(cls, values: object) -> object:
        if not isinstance(values, Mapping):
            return values
        known = _field_names(cls)
        given = {name: value for name, value in values.items() if value is not None and name not in cls.ignored}
        if unknown := [name for name in given if name not in known]:
            problem = "; ".join(unknown_name("the field", name, known) for name in unknown[:_MOST_NAMED_FIELDS])
            raise PydanticCustomError("unknown_field", "{problem}", {"problem": problem, "name": unknown[0]})
        return given


def by_type(what: str, default: str | None = None, /, **members: Any) -> Any:
    """The union of these members, each under the name that its `type` field has."""

    def tag(value: Any) -> str:
        if isinstance(value, Body):
            return next(f"<{name}>" for name, member in members.items() if isinstance(value, member))
        given = value.get("type") if isinstance(value, Mapping) else None
        return f"<{default if given is None else str(given)[:100]}>"

    def check(value: object) -> object:
        if (name := tag(value)[1:-1]) not in members:
            raise ValueError(f"{what} is of type {name!r}, but only these are supported: {', '.join(members)}")
        return value

    union = reduce(or_, (Annotated[member, Tag(f"<{name}>")] for name, member in members.items()))
    return Annotated[union, *([Discriminator(tag)] if len(members) > 1 else []), BeforeValidator(check)]
