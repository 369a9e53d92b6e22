"""Gates on the KL divergence from the same weights in float32 on an unquantized cache.

Some positions diverge a thousand times more than others, in every run. So each block of positions is paired with the
same block of the reference run, and their logarithms are compared.
"""

import math
from functools import lru_cache
from random import Random

import torch
from scipy import stats

from tensorrt_llm import LLM, KvCacheConfig, SamplingParams
from tensorrt_llm.evaluate.haystack import make_haystack
from tensorrt_llm.evaluate.statistics import divergence
from tests.accuracy.accuracy_core import Gate
from tests.support.models import PROSE

_ALPHA = 0.001  # Small, because a whole matrix must pass.
_CALIBRATIONS_DIFFER = 1.03  # From one CPU to the next.
_MOST_TIMES_THE_MEAN = 2  # Logarithms hide a fault at a few positions, and the plain mean does not.


def paired_rise(blocks, reference):
    """Of two runs' mean log divergences by block: the factor between them, and the most that noise explains."""
    differences = torch.tensor(blocks).double() - torch.tensor(reference)
    noise = stats.t.isf(_ALPHA, len(blocks) - 1) * float(differences.std()) / math.sqrt(len(blocks))
    return math.exp(differences.mean()), _CALIBRATIONS_DIFFER * math.exp(noise)


def forced_logits(llm, prompts, continuations, with_context=False):
    """The model decodes each continuation, whatever it would say. Gives the logits before each of its tokens."""

    def forcing(token_ids, rows):
        def force(_, logits, *__):
            rows.append(logits.flatten().to("cpu", copy=True))
            logits[..., token_ids[len(rows) - 1]] = 1e4

        options = {"ignore_eos": True, "return_context_logits": with_context}
        return SamplingParams(max_tokens=len(token_ids), logits_processor=force, **options)

    seen = [[] for _ in prompts]
    results = llm.generate(prompts, list(map(forcing, continuations, seen)), use_tqdm=False)
    return [each.context_logits for each in results], list(map(torch.stack, seen))


@lru_cache(2)
def _exact(gate, model):
    with LLM(model, dtype="float32", device="cpu", kv_cache_config=KvCacheConfig(dtype="float32")) as llm:
        return gate.predictions(llm)


class _DivergenceGate(Gate):
    PARTS: dict  # For each name, some of the blocks, and the largest rise that passes whatever the noise.

    def measure(self, llm):
        pairs = zip(_exact(type(self), llm.args.model), self.predictions(llm), strict=True)
        blocks = [divergence(exact.log_softmax(-1), ours.cpu().log_softmax(-1)) for exact, ours in pairs]
        logs = [round(float(each.clamp(min=1e-12).log().mean()), 2) for each in blocks]
        return {"accuracy": float(f"{torch.cat(blocks).mean():.3g}"), "blocks": logs}

    def check(self, llm, entry):
        return self.compare(self.measure(llm), entry)

    def compare(self, ours, entry):
        means = f"its mean is {ours['accuracy']:.3g}, and the reference's {entry['accuracy']:.3g}"
        for name, (part, most) in self.PARTS.items():
            rise, noise = paired_rise(ours["blocks"][part], entry["blocks"][part])
            limit = min(noise, most)
            assert rise <= limit, f"KL {name} rose {rise:.3g}x, beyond the threshold {limit:.3g}x; {means}"
        limit = _MOST_TIMES_THE_MEAN * entry["accuracy"]
        assert ours["accuracy"] <= limit, f"{type(self).__name__} is beyond the threshold {limit:.3g}; {means}"
        return ours["accuracy"]


class KL(_DivergenceGate):
    """Four overlapping windows of a page of prose. Each is prefilled to 256 tokens, and then decoded for 64."""

    FILE = "kl.yaml"
    PARTS = {"on prose": (slice(None), 1.18), "in decoding": (slice(-16, None), 1.5)}  # noqa: RUF012

    @staticmethod
    def predictions(llm):
        token_ids = llm.tokenizer.encode(PROSE.read_text(encoding="utf-8"))
        windows = [token_ids[start : start + 321] for start in (0, 64, 128, 192)]
        prefilled, decoded = forced_logits(llm, [x[:256] for x in windows], [x[256:] for x in windows], True)
        # Before position 64 most keys are read exactly.
        return torch.cat([*(x[64:] for x in prefilled), *(x[1:] for x in decoded)]).split(16)


class Retrieval(_DivergenceGate):
    """The tokens of 24 recalled codes. They show a loss long before an answer goes wrong."""

    FILE = "needle.yaml"
    PARTS = {"over recalled answers": (slice(None), 1.6)}  # noqa: RUF012

    @staticmethod
    def predictions(llm):
        answers = []
        for seed in range(3):
            context, questions = make_haystack(llm.tokenizer, 448, 8, Random(f"gate {seed}"))
            llm.generate(context, SamplingParams(max_tokens=1))  # The questions then share its pages.
            prompts = [context + each.prompt for each in questions]
            answers += forced_logits(llm, prompts, [each.answer for each in questions])[1]
        return answers
