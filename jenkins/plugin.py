"""The pytest plugin that narrows a run to one stage, and skips what is waived there."""

from pathlib import Path

import pytest

from jenkins.stages import Pipeline, covers


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--stage", required=True)
    parser.addoption("--stage-lists", required=True)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> object:
    result = yield  # Last, when the tests have all their marks.
    pipeline = Pipeline.read(Path(config.getoption("--stage-lists")))
    (stage,) = pipeline.named([config.getoption("--stage")])
    items[:] = [item for item in items if stage.takes(item.nodeid, {mark.name for mark in item.iter_markers()})]
    for entry in stage.tests:
        if not any(covers(entry, item.nodeid) for item in items):
            raise pytest.UsageError(f"{stage.name} lists {entry}, but has no such test")
    for item in items:
        for waiver in pipeline.waivers:
            if waiver.applies(stage, item.nodeid):
                item.add_marker(pytest.mark.skip(reason=f"waived: {waiver.reason}"))
    return result
