"""What each cache format costs: KL divergence from the float32 model, on windows of a text file.

python -m benchmarks.accuracy TEXT_FILE [--models ...] [--caches fp8 nvfp4 nvfp4/plain ...]
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoTokenizer

from benchmarks.timing import print_header, print_row
from tensorrt_llm import LLM, KvCacheConfig, SamplingParams

MODELS = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "openai-community/gpt2",
    "EleutherAI/pythia-160m",
]
CACHES = ["fp8", "fp8_dynamic", "nvfp4/plain", "nvfp4/rotated", "nvfp4/calibrated", "fp8/calibrated"]


def logprobs(model: str, cache: str, windows: list[list[int]], stepwise: bool = False) -> torch.Tensor:
    """[positions, vocab] after each token of each window. `stepwise` reads them one by one, as decoding does."""
    dtype, _, recipe = cache.partition("/")
    config = KvCacheConfig(dtype=dtype, recipe=recipe or None)
    with LLM(
        model, skip_tokenizer_init=True, dtype="float32", kv_cache_config=config, max_num_tokens=1 if stepwise else None
    ) as llm:
        results = llm.generate(windows, SamplingParams(max_tokens=1, return_context_logits=True), use_tqdm=False)
    return torch.cat([each.context_logits for each in results]).log_softmax(-1)


def windows_of(file: Path, model: str, count: int, tokens: int) -> list[list[int]]:
    needed = count * tokens
    text = file.read_text(encoding="utf-8-sig")[: 20 * needed]
    token_ids = AutoTokenizer.from_pretrained(model).encode(text, add_special_tokens=False, verbose=False)
    if len(token_ids) < needed:
        raise SystemExit(f"{file} has {len(token_ids):,} tokens but the windows need {needed:,}")
    # A window's last token is only predicted, so reading it would add nothing.
    return torch.tensor(token_ids[:needed]).view(count, -1)[:, :-1].tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--caches", nargs="+", default=CACHES, help="each a dtype, or dtype/recipe")
    parser.add_argument("--windows", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--stepwise", action="store_true", help="use the decode kernels; slow")
    args = parser.parse_args()

    print_header("Model", *args.caches)
    for model in args.models:
        windows = windows_of(args.text, model, args.windows, args.tokens)
        exact = logprobs(model, "float32", windows)
        losses = (
            (exact.exp() * (exact - logprobs(model, cache, windows, args.stepwise))).sum(-1).mean()
            for cache in args.caches
        )
        print_row(model, *(f"{loss:.4f}" for loss in losses))


if __name__ == "__main__":
    main()
