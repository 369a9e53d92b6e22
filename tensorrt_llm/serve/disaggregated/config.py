"""The file that names the servers."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, field_validator, model_validator

from tensorrt_llm.config.base import StrictModel
from tensorrt_llm.config.disaggregation import Address
from tensorrt_llm.config.options_file import read_options


class Servers(StrictModel):
    urls: list[str] = Field(min_length=1)
    num_instances: int | None = None

    @field_validator("urls")
    @classmethod
    def _as_urls(cls, given: list[str]) -> list[str]:
        urls = []
        for each in given:
            scheme = "https://" if each.startswith("https://") else "http://"
            urls.append(f"{scheme}{Address.parse(each.removeprefix(scheme).removesuffix('/'))}")
            if urls[-1] in urls[:-1]:
                raise ValueError(f"{each} is given twice; list each server once")
        return urls

    @model_validator(mode="after")
    def _counts_its_urls(self) -> "Servers":
        if self.num_instances not in (None, len(self.urls)):
            raise ValueError(f"num_instances is {self.num_instances} but urls has {len(self.urls)}; make them equal")
        return self


class FrontConfig(StrictModel):
    context_servers: Servers
    generation_servers: Servers
    hostname: str = "localhost"
    port: Annotated[int, Field(ge=0, le=65535)] = 8000
    backend: Literal["pytorch"] = "pytorch"

    @classmethod
    def read(cls, path: Path) -> "FrontConfig":
        return cls.model_validate(read_options(path))
