"""`trtllm-bench`, the engine's flags, and `trtllm-quantize`."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tensorrt_llm import LLM, KvCacheConfig, SamplingParams
from tensorrt_llm.quantize import quantize
from tests.support.commands import run_command
from tests.support.models import kl

pytestmark = pytest.mark.usefixtures("users_folder")
QUICK = {"nsamples": 2, "seqlen": 32}


@pytest.fixture
def bench(tiny_chat):
    def run(words, fails=False):
        return run_command("trtllm-bench", "--model", tiny_chat, *words.split(), fails=fails)

    run("prepare-dataset --output load.jsonl --num_requests 3 --input_mean 40 --output_mean 4")
    return run


def report_of(bench, words):
    bench(f"{words} --dataset load.jsonl --report_json report.json")
    return json.loads(Path("report.json").read_text())


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("throughput", {"version": 1, "requests": 3, "input_tokens": 120, "output_tokens": 12, "clients": 3}),
        ("throughput --concurrency 2", {"clients": 2}),
        ("latency", {"clients": 1, "peak_concurrency": 1, "preemptions": 0, "cached_tokens": 0}),
        ("throughput --max_batch_size 1", {"clients": 3, "peak_concurrency": 1}),
        ("latency --dtype float16 --device cpu", {"dtype": "float16", "device": "cpu", "kv_cache_dtype": "float16"}),
        ("latency --kv_cache_dtype fp8 --kv_cache_recipe rotated", {"kv_cache_recipe": "rotated"}),
        ("latency --kv_cache_bytes 1MiB", {"kv_cache_bytes": 2**20}),
    ],
)
def test_flags_show_in_the_report(bench, words, expected):
    report = report_of(bench, words)
    assert {name: report[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--max_seq_len 20", "max_seq_len"),
        ("--max_num_tokens 20 --disable_chunked_prefill", "max_num_tokens"),
        ("--config options.yaml", "max_input_len"),
        ("--kv_cache_dtype nvfp4 --kv_cache_calibration_file load.jsonl", "load.jsonl"),
        ("--pp_size 2", "pipeline"),
    ],
)
def test_flags_reach_the_engine(bench, flags, cause):
    Path("options.yaml").write_text("max_input_len: 20")
    assert cause in bench(f"latency --dataset load.jsonl {flags}", fails=True)


def test_the_reports_figures_agree(bench, tiny_chat):
    report = report_of(bench, "throughput")
    rates = [report[f"{name}_per_second"] for name in ("requests", "output_tokens", "total_tokens")]
    assert rates == pytest.approx([count / report["seconds"] for count in (3, 12, 132)])
    assert report["model"] == str(tiny_chat)
    for name in ("time_to_first_token_ms", "time_per_output_token_ms", "request_latency_ms"):
        figures = [report[name][key] for key in ("min", "p50", "p90", "p95", "p99", "max")]
        assert figures == sorted(figures)
        assert figures[0] <= report[name]["mean"] <= figures[-1]


def test_conversations_and_a_dataset_by_hand(bench):
    bench("prepare-dataset --output load.jsonl --num_requests 1 --turns 2 --input_mean 70 --output_mean 4")
    assert report_of(bench, "throughput")["cached_tokens"] == 64
    lines = [
        {"prompt": "abc", "output_tokens": 2, "conversation": "x", "task_id": 7, "version": 1},
        {"prompt": "unused", "input_ids": [5], "output_tokens": 1, "conversation": "x"},
    ]
    Path("load.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert report_of(bench, "throughput")["input_tokens"] == 3 + (3 + 2 + 1)


@pytest.mark.post_merge
def test_comparing_formats(bench):
    report = report_of(bench, "compare --formats float16,nvfp4/plain --kv_cache_bytes 1MiB --rounds 2 --plot p.png")
    formats = {name: [each["kv_cache_dtype"] for each in rounds] for name, rounds in report["formats"].items()}
    assert formats == {"float16": ["float16"] * 2, "nvfp4/plain": ["nvfp4"] * 2}
    assert Path("p.png").read_bytes().startswith(b"\x89PNG")


def logits_of(llm):
    return llm.generate("Water boils at", SamplingParams(max_tokens=1, return_context_logits=True)).context_logits


@pytest.mark.parametrize(
    ("scheme", "most_kl"),
    [("W4A16", 0.2), ("W8A16", 0.002), ("MXFP8", 0.02), ("MXFP4", 0.3), ("NVFP4", 0.2), ("FP8", 0.02)],
)
def test_each_scheme_loads(tiny_chat, llm, scheme, most_kl):
    flags = f"--scheme {scheme} --output_dir out --iters 0 --device cpu --nsamples 2 --seqlen 32"
    run_command("trtllm-quantize", "--model", tiny_chat, *flags.split())
    with LLM("out") as quantized:
        assert quantized.args.quant_config.quant_algo == scheme
        assert 0 < kl(logits_of(llm), logits_of(quantized)) < most_kl


def test_formats_ignored_layers_the_kv_cache_and_overwriting(tiny_chat):
    words = "trtllm-quantize", "--model", tiny_chat, "--output_dir", "out", "--nsamples", 2, "--seqlen", 32
    run_command(*words, "--format", "llm_compressor", "--ignore", "down_proj,layers.0", "--ignore", "re:.*o_proj")
    packed = {name.split(".", 2)[2] for name in load_file("out/model.safetensors") if name.endswith("_packed")}
    kept = "self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up"
    assert packed == {f"1.{each}_proj.weight_packed" for each in kept}
    config = json.loads(Path("out/config.json").read_text())
    assert config["quantization_config"]["quant_method"] == "compressed-tensors"

    words += "--scheme", "FP8", "--format", "modelopt", "--kv_cache_dtype", "nvfp4"
    assert "overwrite" in run_command(*words, fails=True)
    run_command(*words, "--overwrite")
    assert json.loads(Path("out/hf_quant_config.json").read_text())["quantization"]["quant_algo"] == "FP8"
    assert json.loads(Path("out/config.json").read_text())["trtllm_nvfp4_kv"]["kv_cache_dtype"] == "nvfp4"
    for dtype, algo in (("auto", "NVFP4"), ("float16", None)):
        with LLM("out", kv_cache_config=KvCacheConfig(dtype=dtype)) as llm:
            assert llm.args.quant_config.kv_cache_quant_algo == algo


def test_what_decides_the_scales(tiny_chat):
    def scales(name, **options):
        tensors = load_file(quantize(tiny_chat, name, scheme="W4A16", **QUICK | options) / "model.safetensors")
        return torch.cat([tensors[key].flatten() for key in sorted(tensors) if key.endswith("weight_scale")]).tolist()

    text = Path("my-text.txt").read_text(encoding="utf-8")
    Path("records.jsonl").write_text(json.dumps({"text": text}))
    Path("records.json").write_text(json.dumps([text]))
    Path("chat.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": text}]}))
    from_text = scales("text", dataset="my-text.txt")
    assert scales("lines", dataset="records.jsonl") == scales("array", dataset="records.json") == from_text
    for name, value in {"dataset": "chat.jsonl", "nsamples": 3, "seqlen": 48, "disable_opt_rtn": True}.items():
        assert scales(name, **{"dataset": "my-text.txt", name: value}) != from_text, name
