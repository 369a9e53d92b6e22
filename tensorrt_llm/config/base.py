"""What all configs share."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    ModelWrapValidatorHandler,
    PrivateAttr,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from tensorrt_llm.errors import UnsupportedError, unknown_name


class StrictModel(BaseModel):
    """Refuses unknown keys, and upstream options that we lack unless they are at their defaults."""

    model_config = ConfigDict(
        extra="forbid", validate_assignment=True, arbitrary_types_allowed=True, protected_namespaces=()
    )

    # Upstream's fields that would change behaviour, with what we lack.
    _unsupported: ClassVar[Mapping[str, str]] = {}

    _frozen: bool = PrivateAttr(False)

    @model_validator(mode="wrap")
    @classmethod
    def _report_every_key(cls, values: object, validate: ModelWrapValidatorHandler[Self]) -> Self:
        """The known keys are checked too, so that one error lists all that is wrong."""
        if not isinstance(values, Mapping):
            return validate(values)
        problems: list[Any] = [
            {
                "type": "value_error",
                "loc": (),
                "input": name,
                "ctx": {"error": unknown_name("the option", name, cls.model_fields)},
            }
            for name in values
            if name not in cls.model_fields
        ]
        try:
            config = validate({name: value for name, value in values.items() if name in cls.model_fields})
            if not problems:
                return config
        except ValidationError as error:
            problems += error.errors()
        raise ValidationError.from_exception_data(cls.__name__, problems)

    @field_validator("*", mode="after")
    @classmethod
    def _refuse_unsupported(cls, value: object, info: ValidationInfo) -> object:
        name = str(info.field_name)
        if name in cls._unsupported and value != (default := cls.model_fields[name].default):
            lacking = cls._unsupported[name]
            raise UnsupportedError(f"{name} is {value!r} but {lacking} is not supported; leave it at {default!r}")
        return value

    def frozen_copy(self, **settled: Any) -> Self:
        """A copy with these values, which refuses changes: a loaded engine would not see them."""
        copy = self.model_copy(update=settled)
        copy._frozen = True
        return copy

    def __setattr__(self, name: str, value: Any) -> None:
        if self._frozen and not name.startswith("_"):
            raise AttributeError(f"{name} cannot change after loading; make a new LLM")
        super().__setattr__(name, value)
