"""Decoding one sequence with and without drafts.

python -m benchmarks.speculative [--rounds 5]
"""

import argparse
import statistics
import time
from functools import partial

from benchmarks.timing import alternate, print_header, print_row, ratio
from tensorrt_llm import LLM, KvCacheConfig, SamplingParams
from tensorrt_llm.llmapi import DraftTargetDecodingConfig, NGramDecodingConfig

MODEL, DRAFT = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
_NOTICE = (
    "The harbour office opens at seven in the morning and closes when the last ferry has left. Visiting boats should "
    "call on channel twelve before they pass the outer buoy, and wait there until a berth has been assigned. Fuel is "
    "sold at the north quay, but only while the tide is above two metres. Fresh water is free, and showers take tokens "
    "from the machine beside the office door. In a westerly gale the inner basin is closed, and all boats longer than "
    "ten metres must double their lines. Fees are due on arrival, and are halved from the fourth night on."
)
_CODE = """def mean_depth(soundings, datum):
    total = 0.0
    count = 0
    for sounding in soundings:
        if sounding.depth is None or sounding.quality < 2:
            continue
        total += sounding.depth - datum.offset_at(sounding.time)
        count += 1
    if count == 0:
        raise ValueError("there is no usable sounding in this survey")
    return total / count"""
TASKS = {
    "Quoting": f"{_NOTICE}\n\nRepeat the notice above word for word.",
    "Editing": f"```python\n{_CODE}\n```\nRename the variable `total` to `depths`, and show the whole function.",
    "Free prose": "Write a short story about a lighthouse keeper who finds a map.",
}
TOKENS = 112


def _seconds_per_token(llm: LLM, task: str) -> float:
    """From the first token on."""
    prompt = llm.tokenizer.apply_chat_template(
        [{"role": "user", "content": task}], add_generation_prompt=True, tokenize=False
    )
    result = next(llm.generate_async(prompt, SamplingParams(max_tokens=TOKENS), streaming=True))
    started = time.perf_counter()
    tokens = result.result().outputs[0].length - 1
    return (time.perf_counter() - started) / tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--draft", default=DRAFT)
    options = parser.parse_args()
    plain = LLM(options.model, kv_cache_config=KvCacheConfig(dtype="nvfp4", max_tokens=8192))
    configs = {
        "N-gram": NGramDecodingConfig(max_draft_len=12),
        "Draft model": DraftTargetDecodingConfig(max_draft_len=4, speculative_model=options.draft),
    }
    engines = {"plain": plain} | {
        name: LLM.on_model(plain.engine.model, plain.args.frozen_copy(speculative_config=config))
        for name, config in configs.items()
    }
    print_header("Task", "Tokens a second without drafts", *configs)
    for name, task in TASKS.items():
        runs = {each: partial(_seconds_per_token, llm, task) for each, llm in engines.items()}
        seconds = alternate(runs, options.rounds, measure=lambda run: run())
        speed = f"{1 / statistics.median(seconds['plain']):.0f}"
        print_row(name, speed, *(ratio(seconds["plain"], seconds[each]) for each in configs))


if __name__ == "__main__":
    main()
