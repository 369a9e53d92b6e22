"""Runs lm-eval's own task definitions on questions that are already loaded."""

from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

import yaml

from tensorrt_llm.evaluate.harness import HarnessLM

Split = list[dict[str, Any]]


def make_task(
    template: str, name: str, questions: Split, examples: Split, shots: int, seed: int, settings: dict[str, Any]
) -> Any:
    """`template` is a file in lm-eval's folder of tasks, and `settings` override it."""
    import datasets
    import lm_eval.tasks
    from lm_eval.api.task import ConfigurableTask

    if len(examples) < shots:
        raise ValueError(f"num_fewshot is {shots} but {name} has {len(examples)} examples; lower it, or add some")
    config = yaml.safe_load((Path(lm_eval.tasks.__file__).parent / template).read_text(encoding="utf-8"))
    splits = {config["test_split"]: questions, config["fewshot_split"]: examples or questions}

    class LoadedTask(ConfigurableTask):  # type: ignore[misc]
        def download(self, *_: object, **__: object) -> None:
            self.dataset = {split: datasets.Dataset.from_list(rows) for split, rows in splits.items()}

    task = LoadedTask(config=config | settings | {"task": name, "num_fewshot": shots})
    task.set_fewshot_seed(seed)
    return task


def run_tasks(model: HarnessLM, tasks: list[Any], chat: bool, system: str | None) -> tuple[list[str], list[float]]:
    """Each question's answer, and its score averaged over the task's ways of reading an answer."""
    from lm_eval.evaluator import evaluate

    named = {task.config.task: task for task in tasks}
    results = evaluate(model, {"tasks": named}, bootstrap_iters=0, apply_chat_template=chat, system_instruction=system)
    answers, scores = {}, defaultdict(list)
    for name in named:
        for sample in results["samples"][name]:
            answers[name, sample["doc_id"]] = sample["resps"][0][0]
            scores[name, sample["doc_id"]].append(float(sample["exact_match"]))
    return list(answers.values()), [fmean(each) for each in scores.values()]
