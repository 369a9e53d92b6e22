"""What a prefix hit costs in accuracy, and what it saves in time to the first token.

python -m benchmarks.prefix_reuse TEXT_FILE [--model M]
"""

import argparse
import itertools
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.timing import alternate, milliseconds, print_header, print_row, ratio
from tensorrt_llm import LLM, KvCacheConfig, SamplingParams
from tensorrt_llm.evaluate.caches import with_cache

# A hit ends 32 tokens before such a prompt's end, the least that it can. That is the worst case for accuracy.
_PROMPT_TOKENS, _ANSWER_TOKENS = 256, 32


def answer_logprobs(llm: LLM, windows: Tensor) -> tuple[Tensor, int]:
    """Decodes the end of each window. Returns [windows, answer tokens, vocab], and the least that was cached."""
    seen: list[list[Tensor]] = [[] for _ in windows]

    def dictating(index: int) -> SamplingParams:
        def dictate(_: int, logits: Tensor, token_ids: list[list[int]], *__: object) -> None:
            seen[index].append(logits.flatten().log_softmax(0))
            logits[..., windows[index, len(token_ids[0])]] = 1e4

        return SamplingParams(max_tokens=_ANSWER_TOKENS, ignore_eos=True, logits_processor=dictate)

    prompts = windows[:, :_PROMPT_TOKENS].tolist()
    results = llm.generate(prompts, [dictating(index) for index in range(len(prompts))], use_tqdm=False)
    return torch.stack([torch.stack(each) for each in seen]), min(each.cached_tokens for each in results)


def cold_and_warm_losses(model: str, text: str, caches: list[str], count: int) -> dict[str, tuple[Tensor, Tensor]]:
    """For each cache, the KL divergence from float32 at each token of the answers."""
    with LLM(model, dtype="float32") as llm:
        token_ids = llm.tokenizer.encode(text, verbose=False)
        length = _PROMPT_TOKENS + _ANSWER_TOKENS
        windows = torch.tensor(token_ids).unfold(0, length, min(length, (len(token_ids) - length) // count))[:count]
        exact, _ = answer_logprobs(llm, windows)
    losses = {}
    for cache in caches:
        with LLM(model, dtype="float32", kv_cache_config=with_cache(KvCacheConfig(), cache)) as llm:
            (cold, _), (warm, cached) = (answer_logprobs(llm, windows) for _ in range(2))
        if cached != _PROMPT_TOKENS - 32:
            raise RuntimeError(f"only {cached} tokens of a prompt were found in the cache")
        losses[cache] = tuple((exact.exp() * (exact - each)).sum(-1).mean(0) for each in (cold, warm))
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--caches", nargs="+", default=["nvfp4", "fp8", "fp8/plain", "fp8_dynamic/plain"])
    parser.add_argument("--windows", type=int, default=24)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    text = args.text.read_text(encoding="utf-8-sig")[:200_000]

    print_header("Cache", "KL, cold", "After a hit", "Ratio", "Ratio at the first token")
    for cache, (cold, warm) in cold_and_warm_losses(args.model, text, args.caches, args.windows).items():
        ratios = warm.mean() / cold.mean(), warm[0] / cold[0]
        print_row(cache, f"{cold.mean():.4f}", f"{warm.mean():.4f}", *(f"{each:.2f}x" for each in ratios))

    print_header("Cache", "First token of 4,096, cold, ms", "After a hit", "Sooner")
    with LLM(args.model, kv_cache_config=with_cache(KvCacheConfig(), args.caches[0])) as llm:
        prompt, one = llm.tokenizer.encode(text, verbose=False)[:4096], SamplingParams(max_tokens=1)
        salts = (str(turn // 2) for turn in itertools.count())  # Each round has one of its own.
        runs = dict.fromkeys(("cold", "warm"), lambda: llm.generate(prompt, one, cache_salt=next(salts)))
        cold_times, warm_times = alternate(runs, args.rounds).values()
    print_row(args.caches[0], milliseconds(cold_times), milliseconds(warm_times), ratio(cold_times, warm_times))


if __name__ == "__main__":
    main()
