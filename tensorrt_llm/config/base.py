"""What all configs share."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, PrivateAttr, model_validator

from tensorrt_llm.errors import UnsupportedError, unknown_name


class StrictModel(BaseModel):
    """Refuses unknown keys, and upstream options that we lack unless they are at their defaults."""

    model_config = ConfigDict(
        extra="forbid", validate_assignment=True, arbitrary_types_allowed=True, protected_namespaces=()
    )

    # Upstream's fields that would change behaviour, with what we lack.
    _unsupported: ClassVar[Mapping[str, str]] = {}

    _frozen: bool = PrivateAttr(False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown(cls, values: object) -> object:
        if isinstance(values, Mapping) and (unknown := [name for name in values if name not in cls.model_fields]):
            raise ValueError("; ".join(unknown_name("the option", name, cls.model_fields) for name in unknown))
        return values

    @model_validator(mode="after")
    def _refuse_unsupported(self) -> "StrictModel":
        for name, lacking in self._unsupported.items():
            value, default = getattr(self, name), type(self).model_fields[name].default
            if value != default:
                raise UnsupportedError(f"{name} is {value!r} but {lacking} is not supported; leave it at {default!r}")
        return self

    def frozen_copy(self, **settled: Any) -> Self:
        """A copy with these values, which refuses changes: a loaded engine would not see them."""
        copy = self.model_copy(update=settled)
        copy._frozen = True
        return copy

    def __setattr__(self, name: str, value: Any) -> None:
        if self._frozen and not name.startswith("_"):
            raise AttributeError(f"{name} cannot change after loading; make a new LLM")
        super().__setattr__(name, value)
