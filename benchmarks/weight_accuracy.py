"""What each weight scheme costs: KL divergence from the float32 model, beside llmcompressor's round-to-nearest.

python -m benchmarks.weight_accuracy TEXT_FILE [--model M] [--schemes ...]

Our search calibrates on the model's own samples, so it has not seen the text. All three run in `LLM`, in float32.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from transformers import AutoTokenizer

from benchmarks.peers import run_peer
from benchmarks.timing import print_header, print_row
from tensorrt_llm import LLM, KvCacheConfig, SamplingParams
from tensorrt_llm.quantization.checkpoint.configs import read_plan
from tensorrt_llm.quantization.mode import QuantAlgo
from tensorrt_llm.quantization.weights.formats import WEIGHT_FORMATS
from tensorrt_llm.quantization.weights.rounding import is_searched
from tensorrt_llm.quantize import quantize


def logprobs(model: str | Path, windows: list[list[int]]) -> torch.Tensor:
    """[positions, vocab] after each token of each window."""
    with LLM(model, skip_tokenizer_init=True, dtype="float32", kv_cache_config=KvCacheConfig(dtype="float32")) as llm:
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
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--schemes", nargs="+", default=["W4A16", "MXFP4", "NVFP4", "W8A16", "MXFP8", "FP8"])
    parser.add_argument("--windows", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=1024)
    args = parser.parse_args()
    windows = windows_of(args.text, args.model, args.windows, args.tokens)
    exact = logprobs(args.model, windows)

    print_header("Scheme", "llmcompressor", "Ours, to nearest", "Ours, searched", "Searched against our nearest")
    for scheme in args.schemes:
        with tempfile.TemporaryDirectory() as temporary:
            folders = theirs, nearest = [Path(temporary, name) for name in ("theirs", "nearest")]
            quantize(args.model, nearest, scheme=scheme, disable_opt_rtn=True, nsamples=1, seqlen=16)
            if searches := is_searched(WEIGHT_FORMATS[QuantAlgo(scheme)]):
                folders.append(quantize(args.model, Path(temporary, "searched"), scheme=scheme))
            job = {
                "source": args.model,
                "output": theirs,
                "schemes": {scheme: ["Linear"]},
                "samples": [windows[0][:16]],
            }
            if scheme.endswith("A16"):  # The same groups as ours, where -1 is a whole row.
                job["group_size"] = read_plan(nearest / "config.json", lambda _: None).quant_config.group_size or -1
            run_peer("with_llmcompressor", [job])
            losses = [(exact.exp() * (exact - logprobs(each, windows))).sum(-1).mean() for each in folders]
        gain = [f"{losses[2] / losses[1] - 1:+.0%}"] if searches else ["No search", ""]
        print_row(scheme, *(f"{loss:.4f}" for loss in losses), *gain)


if __name__ == "__main__":
    main()
