"""The stage lists and the waivers, and which stages a run takes."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Self

import yaml
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator

FOLDER = Path(__file__).parent
_WITHOUT_GPU = ("cpu", "emulator")


def covers(entry: str, test_id: str) -> bool:
    return test_id == entry or test_id.startswith((f"{entry}/", f"{entry}::", f"{entry}["))


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Stage(_Strict):
    name: Annotated[str, Field(pattern=r"^[\w-]+$")]
    hardware: str
    tests: Annotated[list[str], Field(min_length=1)]
    gpus: PositiveInt = 1
    post_merge: bool = False
    kernels: bool = False
    parallel: bool = False
    sanity: bool = False
    vllm: bool = False

    @property
    def on_gpu(self) -> bool:
        return self.hardware not in _WITHOUT_GPU

    @property
    def label(self) -> str:
        """Of the Jenkins agents that can run it."""
        return f"{self.hardware}-x{self.gpus}" if self.on_gpu else "cpu"

    def takes(self, test_id: str, marks: Collection[str]) -> bool:
        wanted = {"post_merge": self.post_merge, "emulated": self.hardware == "emulator", "vllm": self.vllm}
        suits = all((mark in marks) == is_wanted for mark, is_wanted in wanted.items())
        return (self.on_gpu or (suits and "gpus" not in marks)) and any(covers(each, test_id) for each in self.tests)


class Waiver(_Strict):
    test: str
    stages: Annotated[list[str], Field(min_length=1)]
    reason: Annotated[str, Field(pattern=r"\S")]

    def applies(self, stage: Stage, test_id: str) -> bool:
        return covers(self.test, test_id) and any(fnmatchcase(stage.name, each) for each in self.stages)


class Request(_Strict):
    """The runner's flags that choose stages."""

    stage_list: Sequence[str] = ()
    gpu_type: Sequence[str] = ()
    extra_stage: Sequence[str] = ()
    post_merge: bool = False
    skip_test: bool = False
    add_multi_gpu_test: bool = False
    only_multi_gpu_test: bool = False
    disable_multi_gpu_test: bool = False


class Pipeline(_Strict):
    gpu_types: dict[str, str]
    stages: list[Stage]
    waivers: list[Waiver]

    @classmethod
    def read(cls, folder: Path) -> Self:
        stages, waivers = (yaml.safe_load((folder / name).read_bytes()) for name in ("stages.yaml", "waivers.yaml"))
        return cls.model_validate({**(stages or {}), "waivers": waivers or []})

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        names = [stage.name for stage in self.stages]
        for stage in self.stages:
            if names.count(stage.name) > 1:
                raise ValueError(f"several stages are called {stage.name}")
            if stage.on_gpu and stage.hardware not in self.gpu_types:
                raise ValueError(f"{stage.name} needs {stage.hardware!r}, which is not cpu, emulator or in gpu_types")
        for waiver in self.waivers:
            self.named(waiver.stages)
        return self

    def named(self, patterns: Sequence[str]) -> list[Stage]:
        for pattern in patterns:
            if not any(fnmatchcase(stage.name, pattern) for stage in self.stages):
                raise ValueError(f"no stage is called {pattern!r}; there are: {', '.join(s.name for s in self.stages)}")
        return [stage for stage in self.stages if any(fnmatchcase(stage.name, each) for each in patterns)]

    def choose(self, request: Request) -> list[Stage]:
        """In the file's order. `stage_list` replaces the usual choice, and `extra_stage` adds to any."""
        types = {each.upper() for each in request.gpu_type}
        if unknown := sorted(types - {each.upper() for each in self.gpu_types}):
            raise ValueError(f"the GPU type {unknown[0]} is unknown; there are: {', '.join(self.gpu_types)}")
        wants_several = request.add_multi_gpu_test or request.only_multi_gpu_test
        if wants_several and request.disable_multi_gpu_test:
            raise ValueError("--disable-multi-gpu-test contradicts --add-multi-gpu-test and --only-multi-gpu-test")
        listed, extra = self.named(request.stage_list), self.named(request.extra_stage)

        def chosen(stage: Stage) -> bool:
            several, due = stage.gpus > 1, request.post_merge or not stage.post_merge
            if listed:
                due = stage in listed or (due and several and request.add_multi_gpu_test)
            elif several:
                due = due and (wants_several or request.post_merge)
            barred = request.disable_multi_gpu_test if several else request.only_multi_gpu_test
            fits = not types or stage.hardware.upper() in types
            return due and fits and not barred and (stage.sanity or not request.skip_test)

        return [stage for stage in self.stages if stage in extra or chosen(stage)]
