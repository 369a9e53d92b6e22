"""Resident memory after loading each checkpoint, against its size plus that of a process with a tiny model.

python -m benchmarks.weight_memory FOLDER_OR_GGUF [...]
"""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import transformers

from benchmarks.timing import print_header, print_row
from tensorrt_llm import LLM, KvCacheConfig, SamplingParams

MIB = 1 << 20


def _load_and_measure(folder: Path) -> int:
    with LLM(folder, skip_tokenizer_init=True, kv_cache_config=KvCacheConfig(max_tokens=32)) as llm:
        llm.generate([3, 4, 5], SamplingParams(max_tokens=2))  # So that every weight has been read.
        return psutil.Process().memory_info().rss


def resident_bytes(folder: Path) -> int:
    """In a process of its own, with no tokenizer and one page of cache."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_load_and_measure, folder).result()


def bare_runtime_bytes() -> int:
    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    with tempfile.TemporaryDirectory() as folder:
        transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
        return resident_bytes(Path(folder))


def checkpoint_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in ([folder] if folder.is_file() else folder.glob("*.safetensors")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+")
    args, bare = parser.parse_args(), bare_runtime_bytes()
    print_header("Checkpoint", "Its size, MiB", f"Resident, less the bare runtime's {bare // MIB} MiB", "Ratio")
    for folder in args.folders:
        size, growth = checkpoint_bytes(folder), resident_bytes(folder) - bare
        print_row(folder.name, size // MIB, growth // MIB, f"{growth / size:.2f}x")


if __name__ == "__main__":
    main()
