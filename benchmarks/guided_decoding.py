"""What a JSON schema adds to a request's first token, and to each later step.

python -m benchmarks.guided_decoding [--model M] [--batches 1 16]
"""

import argparse
import time
from functools import partial

from benchmarks.timing import alternate, milliseconds, print_header, print_row, ratio
from tensorrt_llm import LLM, SamplingParams
from tensorrt_llm.llmapi import GuidedDecodingParams

TOKENS = 48
_PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "role": {"enum": ["cook", "pilot"]}},
    "required": ["name", "age", "role"],
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": _PERSON, "minItems": TOKENS}  # No answer ends early.


def generate(llm: LLM, batch: int, tokens: int, schema: object) -> None:
    """Each request brings a grammar of its own, as a server's clients do."""
    guides = [GuidedDecodingParams(json=schema) if schema else None for _ in range(batch)]
    params = [SamplingParams(max_tokens=tokens, ignore_eos=True, guided_decoding=guide) for guide in guides]
    results = llm.generate(["Some people, in JSON:"] * batch, params, use_tqdm=False)
    assert all(result.outputs[0].length == tokens for result in results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    with LLM(args.model) as llm:
        generate(llm, 1, 1, None)
        started = time.perf_counter()
        generate(llm, 1, 1, SCHEMA)
        print(f"The first guided request takes {time.perf_counter() - started:.2f} s")
        print_header("Requests", "First token, ms", "Guided", "Step, ms", "Guided", "Whole answer, guided to free")
        for batch in args.batches:
            runs = {
                f"{name} {tokens}": partial(generate, llm, batch, tokens, schema)
                for tokens in (1, TOKENS)
                for name, schema in {"free": None, "guided": SCHEMA}.items()
            }
            seconds = alternate(runs, args.rounds)
            free, guided, whole_free, whole_guided = seconds.values()
            steps = [
                milliseconds([a - b for a, b in zip(whole, first, strict=True)], TOKENS - 1)
                for whole, first in [(whole_free, free), (whole_guided, guided)]
            ]
            print_row(batch, milliseconds(free), milliseconds(guided), *steps, ratio(whole_guided, whole_free))


if __name__ == "__main__":
    main()
