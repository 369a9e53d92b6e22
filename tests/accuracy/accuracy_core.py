"""Accuracy gates: a task's score, tested against the one in references/ for that model and quantization.

With TRTLLM_ACCURACY_NO_REFERENCE=1 a gate only prints its score, as an entry for that file.
"""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from statistics import NormalDist

import yaml

from tensorrt_llm import SamplingParams, evaluate

REFERENCES = Path(__file__).parent / "references"


def models_root():
    return Path(os.environ["LLM_MODELS_ROOT"]) if os.environ.get("LLM_MODELS_ROOT") else None


@dataclass(frozen=True)
class HypothesisTest:
    """One-sided, of two means over `samples` each. alpha is the chance of a false alarm."""

    reference: float
    samples: int
    sigma: float = 50
    alpha: float = 0.05
    beta: float = 0.2

    def _errors(self, *chances):
        return sum(map(NormalDist().inv_cdf, chances)) * math.sqrt(2 * self.sigma**2 / self.samples)

    @property
    def threshold(self):
        return self.reference + self._errors(self.alpha)

    @property
    def detectable(self):
        """The regression that is missed with the chance beta."""
        return -self._errors(self.alpha, self.beta)

    def passes(self, score):
        return score >= self.threshold


class Gate:
    FILE: str

    def __init__(self, model_name):
        self.model_name = model_name

    def reference(self, **setting):
        entries = yaml.safe_load((REFERENCES / self.FILE).read_text(encoding="utf-8")).get(self.model_name, [])
        for entry in entries:
            if all(entry.get(name) == value for name, value in setting.items()):
                return entry
        raise ValueError(f"{self.FILE} has no reference for {self.model_name} with {setting}")

    def evaluate(self, llm, extra_acc_spec=None):
        config = llm.args.quant_config
        setting = {
            "dtype": llm.args.dtype,
            "quant_algo": config.quant_algo and str(config.quant_algo),
            "kv_cache_quant_algo": config.kv_cache_quant_algo and str(config.kv_cache_quant_algo),
            "spec_dec_algo": None,
            "extra_acc_spec": extra_acc_spec,
        }
        if os.environ.get("TRTLLM_ACCURACY_NO_REFERENCE") == "1":
            entry = {name: value for name, value in setting.items() if value}
            entry |= self.measure(llm)
            text = yaml.dump(entry, default_flow_style=True, sort_keys=False, width=math.inf)
            print(f"\n{self.FILE}, {self.model_name}: - {text}")
            return entry["accuracy"]
        return self.check(llm, self.reference(**setting))


class _QuestionGate(Gate):
    def hypothesis(self, entry):
        return HypothesisTest(entry["accuracy"], entry.get("num_samples", self.SAMPLES), entry.get("sigma", 50))

    def measure(self, llm):
        return {"accuracy": float(f"{self.score(llm, self.SAMPLES):.3g}")}

    def check(self, llm, entry):
        test = self.hypothesis(entry)
        score = self.score(llm, test.samples)
        assert test.passes(score), (
            f"{type(self).__name__} is {score:.4g}, beyond the threshold {test.threshold:.4g}; the reference is "
            f"{test.reference:.4g}, and {test.samples} samples detect a change of {test.detectable:.2g}"
        )
        return score

    def score(self, llm, samples):
        copy = models_root() and models_root() / "datasets" / self.FOLDER
        task = self.TASK(copy if copy and copy.exists() else None, samples)
        return task.evaluate(llm, SamplingParams(max_tokens=self.TOKENS_OUT, truncate_prompt_tokens=self.TOKENS_IN))


class MMLU(_QuestionGate):
    FILE, FOLDER, SAMPLES, TOKENS_IN, TOKENS_OUT = "mmlu.yaml", "mmlu", 4096, 4094, 2
    TASK = property(lambda _: evaluate.MMLU)


class GSM8K(_QuestionGate):
    FILE, FOLDER, SAMPLES, TOKENS_IN, TOKENS_OUT = "gsm8k.yaml", "openai/gsm8k", 1319, 4096, 256
    TASK = property(lambda _: evaluate.GSM8K)
