"""What programs may rely on. A line of public_api.txt may be added, but never changed or removed."""

import enum
import inspect
from functools import cached_property
from importlib import import_module
from pathlib import Path

import click
import pydantic

from tensorrt_llm import LLM
from tensorrt_llm.config.llm_args import LlmArgs
from tensorrt_llm.serve.app import make_app
from tensorrt_llm.serve.settings import ServerSettings

PINNED = Path(__file__).with_name("public_api.txt")
PACKAGES = ["", ".llmapi", ".quantization", ".models.modeling_utils", ".evaluate", ".quantize"]
PACKAGES += [".integrations.transformers", "._torch.attention_backend"]
COMMANDS = {"serve": ["command", "disaggregated"], "bench": ["main"], "eval": ["main"], "quantize": ["main"]}


def parameters(name, function):
    yield name
    for at, each in enumerate(inspect.signature(function).parameters.values()):
        if each.name not in ("self", "cls") and not each.name.startswith("_"):
            place = f"{at}: " if each.kind is each.POSITIONAL_OR_KEYWORD else ""
            yield f"{name}({place}{each.replace(annotation=each.empty)})"


def fields(name, model):
    for key, field in model.model_fields.items():
        plain = isinstance(field.default, str | int | float | list | None)
        yield f"{name}({field.alias or key}{f'={field.default!r}' if plain else ''})"


def members(name, kind):
    if issubclass(kind, enum.Enum):
        yield from (f"{name}.{key} = {each.value!r}" for key, each in kind.__members__.items())
    elif issubclass(kind, pydantic.BaseModel):
        yield from fields(name, kind)
    elif not issubclass(kind, Exception):
        yield from parameters(name, kind)
    for base in (each for each in kind.__mro__ if each.__module__.startswith("tensorrt_llm")):
        for key, member in vars(base).items():
            if isinstance(member, property | cached_property) and not key.startswith("_"):
                yield f"{name}.{key}"
            elif inspect.isroutine(member) and not key.startswith(("_", "model_")):
                yield from parameters(f"{name}.{key}", getattr(kind, key))


def flags(name, command):
    for each in command.params:
        yield from (f"{name} {spelling}" for spelling in each.opts + each.secondary_opts)
    for word, inner in command.commands.items() if isinstance(command, click.Group) else ():
        yield from flags(f"{name} {word}", inner)


def surface(llm):
    for package in (import_module(f"tensorrt_llm{each}") for each in PACKAGES):
        for name in package.__all__:
            yield f"{package.__name__}.{name}"
            yield from (members if inspect.isclass(x := getattr(package, name)) else parameters)(name, x)
    yield from fields("LLM", LlmArgs)
    yield from fields("quantize", import_module("tensorrt_llm.quantize.options").QuantizeOptions)
    for name, attributes in COMMANDS.items():
        for attribute in attributes:
            command = getattr(import_module(f"tensorrt_llm.commands.{name}"), attribute)
            yield from flags(f"trtllm-{name}{' disaggregated' * (attribute == 'disaggregated')}", command)
    schema = make_app(llm, ServerSettings()).openapi()
    yield from (f"{method.upper()} {path}" for path, methods in schema["paths"].items() for method in methods)
    for name in ("CompletionRequest", "ChatRequest"):
        yield from (f"{name}.{key}" for key in schema["components"]["schemas"][name]["properties"])


def test_the_public_surface_is_as_pinned(tiny_chat):
    present, pinned = set(surface(LLM(tiny_chat))), set(PINNED.read_text().splitlines())
    assert not pinned - present, "programs that use these would break"
    assert not present - pinned, f"if these are meant to be public, add them to {PINNED.name}"
