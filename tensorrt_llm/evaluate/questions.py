"""MMLU and GSM8K, with lm-eval's prompts and scoring."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from random import Random
from typing import Any, ClassVar, NamedTuple

from pydantic import NonNegativeInt, PositiveInt
from pydantic.dataclasses import dataclass

from tensorrt_llm.config.sampling_params import SamplingParams
from tensorrt_llm.evaluate.caches import Caches, ModelOrLlm, bytes_per_token, name_of
from tensorrt_llm.evaluate.harness import HarnessLM
from tensorrt_llm.evaluate.harness_tasks import Split, make_task, run_tasks
from tensorrt_llm.evaluate.question_files import LETTERS, MathProblem, MultipleChoice, Question, read_split
from tensorrt_llm.evaluate.report import Report
from tensorrt_llm.evaluate.statistics import paired_test, percentage
from tensorrt_llm.llmapi.llm import LLM
from tensorrt_llm.logger import logger


class _Drawn(NamedTuple):
    questions: Split
    examples: Split


@dataclass(frozen=True, config={"extra": "forbid"})
class _QuestionTask:
    _KIND: ClassVar[type[Question]]
    _EXAMPLES: ClassVar[str]  # The split that the shots come from.
    _MAX_TOKENS: ClassVar[int]

    dataset_path: Path | None = None
    num_samples: PositiveInt | None = None
    num_fewshot: NonNegativeInt = 5
    random_seed: int = 0
    apply_chat_template: bool = False
    system_prompt: str | None = None

    def evaluate(self, llm: LLM, sampling_params: SamplingParams | None = None) -> float:
        """The score, in percent."""
        return percentage(self._answer(llm, self._draw(), sampling_params)[1]).value

    def compare(
        self,
        model: ModelOrLlm,
        caches: Sequence[str] | None = None,
        sampling_params: SamplingParams | None = None,
        **llm_options: Any,
    ) -> Report:
        """The first cache is the reference. By default there is only the one that the model is given."""
        drawn, loaded = self._draw(), Caches(model, caches, llm_options)
        rows: dict[str, dict[str, Any]] = {}
        for name in caches or ["auto"]:
            with loaded.open(name) as llm:
                if name_of(llm) in rows:
                    continue
                answers, scores = self._answer(llm, drawn, sampling_params)
                row = {"bytes_per_token": bytes_per_token(llm), "score": percentage(scores)}
                if first := next(iter(rows.values()), None):
                    same = [ours == theirs for ours, theirs in zip(answers, first["answers"], strict=True)]
                    row |= {"identical": percentage(same)} | paired_test(first["scores"], scores)
                rows[name_of(llm)] = row | {"answers": answers, "scores": scores}
        settings = {name: str(value) if isinstance(value, Path) else value for name, value in vars(self).items()}
        return loaded.report(type(self).__name__.lower(), settings | {"num_samples": len(drawn.questions)}, rows)

    def _draw(self) -> _Drawn:
        questions = read_split(self._KIND, self.dataset_path, "test")
        examples = read_split(self._KIND, self.dataset_path, self._EXAMPLES) if self.num_fewshot else []
        if (self.num_samples or 0) > len(questions):
            logger.warning("num_samples is %d but there are only %d questions", self.num_samples, len(questions))
        Random(self.random_seed).shuffle(questions)
        return _Drawn(questions[: self.num_samples], examples)

    def _answer(self, llm: LLM, drawn: _Drawn, params: SamplingParams | None) -> tuple[list[str], list[float]]:
        model = HarnessLM(llm, max_gen_toks=self._MAX_TOKENS, sampling_params=params)
        return run_tasks(model, list(self._tasks(drawn)), self.apply_chat_template, self.system_prompt)

    def _tasks(self, drawn: _Drawn) -> Iterator[Any]:
        raise NotImplementedError


@dataclass(frozen=True, config={"extra": "forbid"})
class MMLU(_QuestionTask):
    """A reply is right if it starts with the letter."""

    _KIND: ClassVar[type[Question]] = MultipleChoice
    _EXAMPLES: ClassVar[str] = "dev"
    _MAX_TOKENS: ClassVar[int] = 2

    def _tasks(self, drawn: _Drawn) -> Iterator[Any]:
        def score(question: dict[str, Any], replies: list[str]) -> dict[str, float]:
            return {"exact_match": replies[0].strip().startswith(LETTERS[question["answer"]])}

        settings = {
            "description": "The following are multiple choice questions (with answers) about "
            "{{ subject.replace('_', ' ') }}.\n\n",
            "process_results": score,
            "filter_list": None,
            "generation_kwargs": {"until": [], "do_sample": False},
        }
        for subject in sorted({each["subject"] for each in drawn.questions}):
            questions, examples = ([each for each in split if each["subject"] == subject] for split in drawn)
            template = "mmlu/generative/_default_template_yaml"
            yield make_task(template, subject, questions, examples, self.num_fewshot, self.random_seed, settings)


@dataclass(frozen=True, config={"extra": "forbid"})
class GSM8K(_QuestionTask):
    """The mean of lm-eval's strict and flexible scores."""

    _KIND: ClassVar[type[Question]] = MathProblem
    _EXAMPLES: ClassVar[str] = "train"
    _MAX_TOKENS: ClassVar[int] = 256

    same_shots: bool = False  # Every prompt then begins with the first examples, which are computed only once.

    def _tasks(self, drawn: _Drawn) -> Iterator[Any]:
        settings = {"fewshot_config": {"sampler": "first_n"}} if self.same_shots else {}
        yield make_task("gsm8k/gsm8k.yaml", "gsm8k", *drawn, self.num_fewshot, self.random_seed, settings)
