"""`trtllm-eval kv` over several models and three kinds of text, as one table.

python -m benchmarks.accuracy --prose TEXT_FILE --chat GSM8K_JSONL [--models ...] [--tokens 7168 --windows 1]

The code is this Python's argparse.py. The chat is GSM8K's problems as questions, with their solutions as replies.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.timing import print_header, print_row
from tensorrt_llm import LLM
from tensorrt_llm.evaluate import KvLoss

MODELS = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "openai-community/gpt2",
    "EleutherAI/pythia-160m",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
]
CACHES = ["nvfp4", "fp8/plain"]
_TURNS = 5


def as_chat(problems: Path, tokenizer: Any) -> str:
    records = map(json.loads, problems.read_text(encoding="utf-8-sig").splitlines())
    roles = {"user": "question", "assistant": "answer"}
    messages = [{"role": role, "content": record[key]} for record in records for role, key in roles.items()]
    if tokenizer.chat_template is None:
        return "\n\n".join(f"{each['role'].title()}: {each['content']}" for each in messages)
    conversations = [messages[at : at + 2 * _TURNS] for at in range(0, len(messages), 2 * _TURNS)]
    return "".join(tokenizer.apply_chat_template(conversations, tokenize=False))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prose", type=Path, required=True)
    parser.add_argument("--chat", type=Path, required=True)
    parser.add_argument("--texts", nargs="+", choices=["prose", "code", "chat"], default=["prose", "code", "chat"])
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--caches", nargs="+", default=CACHES)
    parser.add_argument("--windows", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=1024)
    args = parser.parse_args()

    print_header("Model", "Tokens", "Text", *args.caches, f"{args.caches[0]} over {args.caches[-1]}")
    for model in args.models:
        with LLM(model, dtype="float32", device="cpu") as llm, tempfile.TemporaryDirectory() as folder:
            texts = {"prose": args.prose, "code": Path(argparse.__file__), "chat": Path(folder, "chat.txt")}
            texts["chat"].write_text(as_chat(args.chat, llm.tokenizer), encoding="utf-8")
            for kind in args.texts:
                rows = KvLoss(texts[kind], args.windows, args.tokens).compare(llm, args.caches).caches
                losses = [rows[name]["kl"] for name in args.caches]
                cells = (f"{each.value:#.3g} ±{(each.high - each.low) / 2 / each.value:.0%}" for each in losses)
                print_row(model, f"{args.tokens:,}", kind, *cells, f"{losses[0].value / losses[-1].value:.2f}")


if __name__ == "__main__":
    main()
