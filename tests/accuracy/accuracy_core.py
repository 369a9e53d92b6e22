"""Accuracy gates: a task's score, tested against the one in references/ for that model and quantization.

With TRTLLM_ACCURACY_NO_REFERENCE=1 a gate only prints its score, as an entry for that file.
"""

import math
import os
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from statistics import NormalDist

import torch
import yaml

from tensorrt_llm import LLM, KvCacheConfig, SamplingParams, evaluate
from tests.support.models import PROSE, kl, our_logits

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
    higher_is_better: bool = True

    def _errors(self, *chances):
        return sum(map(NormalDist().inv_cdf, chances)) * math.sqrt(2 * self.sigma**2 / self.samples)

    @property
    def threshold(self):
        return self.reference + self._errors(self.alpha) * (1 if self.higher_is_better else -1)

    @property
    def detectable(self):
        """The regression that is missed with the chance beta."""
        return -self._errors(self.alpha, self.beta)

    def passes(self, score):
        return score >= self.threshold if self.higher_is_better else score <= self.threshold


class Gate:
    FILE: str
    SAMPLES: int

    def __init__(self, model_name):
        self.model_name = model_name

    def hypothesis(self, entry):
        return HypothesisTest(entry["accuracy"], entry.get("num_samples", self.SAMPLES), entry.get("sigma", 50))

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
            entry["accuracy"] = score = float(f"{self.score(llm, self.SAMPLES):.3g}")
            print(f"\n{self.FILE}, {self.model_name}: - {yaml.dump(entry, default_flow_style=True, sort_keys=False)}")
            return score
        test = self.hypothesis(self.reference(**setting))
        score = self.score(llm, test.samples)
        assert test.passes(score), (
            f"{type(self).__name__} is {score:.4g}, beyond the threshold {test.threshold:.4g}; the reference is "
            f"{test.reference:.4g}, and {test.samples} samples detect a change of {test.detectable:.2g}"
        )
        return score


class _QuestionGate(Gate):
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


class Retrieval(Gate):
    """Easy enough for these models to score far above zero, so that it can fail."""

    FILE, SAMPLES = "needle.yaml", 20

    def score(self, llm, samples):
        return evaluate.Needle(lengths=[192], haystacks=samples, questions=1).evaluate(llm)


@lru_cache(1)
def _exact_logits(model, token_ids):
    with LLM(model, dtype="float32", device="cpu", kv_cache_config=KvCacheConfig(dtype="float32")) as llm:
        return our_logits(llm, [list(token_ids)])[0][1]


def prefilled_then_decoded(llm, token_ids, prefilled):
    """The logits after each token. A processor makes the model decode the text's own tokens."""
    decoded = []

    def follow_text(_, logits, history, *__):
        decoded.append(logits.flatten().to("cpu", copy=True))
        logits[..., token_ids[len(history[0]) % len(token_ids)]] = 1e4

    steps = len(token_ids) - prefilled + 1
    params = SamplingParams(max_tokens=steps, ignore_eos=True, return_context_logits=True, logits_processor=follow_text)
    return torch.cat([llm.generate(token_ids[:prefilled], params).context_logits[:-1], torch.stack(decoded)])


class KL(Gate):
    """From the same weights in float32 on an unquantized cache, over the positions of a page of prose.

    The first half is prefilled, and the second is decoded token by token.
    """

    FILE, SAMPLES = "kl.yaml", 512

    def hypothesis(self, entry):
        # A position's divergence varies by a multiple of the mean. alpha is small because a whole matrix must pass.
        sigma = entry.get("sigma", 2.5 * entry["accuracy"])
        return HypothesisTest(entry["accuracy"], self.SAMPLES, sigma, alpha=0.002, higher_is_better=False)

    def score(self, llm, samples):
        token_ids = llm.tokenizer.encode(PROSE.read_text(encoding="utf-8"))[:samples]
        assert len(token_ids) == samples
        return kl(_exact_logits(llm.args.model, tuple(token_ids)), prefilled_then_decoded(llm, token_ids, samples // 2))
