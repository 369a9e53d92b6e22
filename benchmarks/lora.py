"""Decoding with LoRA adapters on every linear layer, beside the base model without any.

python -m benchmarks.lora [--model M] [--batch 8] [--rank 16]
"""

import argparse
import tempfile
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import peft
import torch
from transformers import AutoModelForCausalLM

from benchmarks.stepping import STEPS, Stepping
from benchmarks.timing import milliseconds, print_header, print_row, ratio
from tensorrt_llm import LLM, KvCacheConfig, SamplingParams
from tensorrt_llm.llmapi import LoraConfig, LoRARequest


def _start(llm: LLM, tokens: int, adapters: list[LoRARequest | None], params: list[SamplingParams]) -> list[Any]:
    prompts = torch.randint(1000, (len(params), tokens)).tolist()
    loras = [adapters[index % len(adapters)] for index in range(len(params))]
    outputs, submit = llm.prepare_requests(prompts, params, [None] * len(params), False, None, loras)
    submit()
    return outputs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    for name, default in {"batch": 8, "rank": 16, "tokens": 128, "rounds": 21}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        adapters = [LoRARequest(str(index), index, f"{folder}/{index}") for index in range(args.batch)]
        for each in adapters:
            config = peft.LoraConfig(r=args.rank, target_modules="all-linear", init_lora_weights="gaussian")
            peft.get_peft_model(AutoModelForCausalLM.from_pretrained(args.model), config).save_pretrained(
                each.lora_path
            )
        load = partial(LLM, args.model, kv_cache_config=KvCacheConfig(dtype="nvfp4"))
        cases: dict[str, list[Any]] = {
            "None": [None],
            "One for all sequences": adapters[:1],
            "Three, and the base": [*adapters[:3], None],
            "One for each sequence": adapters,
        }
        batches = []
        for loras in cases.values():
            llm = stack.enter_context(load(lora_config=LoraConfig(max_loras=args.batch) if any(loras) else None))
            length = args.batch + args.rounds * (STEPS + 1) + 2
            batches.append(
                stack.enter_context(closing(Stepping(partial(_start, llm, args.tokens, loras), args.batch, length)))
            )
        times = list(zip(*([each.seconds_per_step() for each in batches] for _ in range(args.rounds)), strict=True))
    print_header("Adapters", "ms a step", "Speed relative to none")
    for name, seconds in zip(cases, times, strict=True):
        print_row(name, milliseconds(seconds), ratio(times[0], seconds))


if __name__ == "__main__":
    main()
