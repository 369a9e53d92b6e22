"""`trtllm-eval kv`, and `KvLoss`."""

import itertools
import json
import shlex
from pathlib import Path

import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import AutoTokenizer

from tensorrt_llm import LLM, KvCacheConfig
from tensorrt_llm._torch.attention_backend.trtllm import TrtllmAttention
from tensorrt_llm.documents import cut_windows, read_documents
from tensorrt_llm.evaluate import KvLoss
from tensorrt_llm.quantize import quantize
from tests.support.checkpoints import dequantized_by_transformers
from tests.support.commands import run_command
from tests.support.models import PROSE, SMOL, kl, our_logits, their_logits, transformers_model


def test_the_figures_are_those_of_a_real_model_against_transformers(prose, tmp_path):
    (text := tmp_path / "text").write_text(prose[:900])
    with LLM(SMOL, dtype="float32", kv_cache_config=KvCacheConfig(dtype="fp8")) as llm:
        report, token_ids = KvLoss(text).compare(llm), llm.tokenizer.encode(prose[:900].strip())
        ours, alone = our_logits(llm, [token_ids[:-1]])[0][1], KvLoss(text).evaluate(llm)
    exact, row = their_logits(transformers_model(SMOL), token_ids[:-1]), report.caches["fp8"]
    perplexities = [
        float(torch.nn.functional.cross_entropy(x, torch.tensor(token_ids[1:])).exp()) for x in (exact, ours)
    ]
    assert list(report.caches) == ["float32", "fp8"]
    assert report.caches["float32"]["perplexity"] == pytest.approx(perplexities[0], rel=1e-4)
    assert row["perplexity_change"].value == pytest.approx(100 * (perplexities[1] / perplexities[0] - 1), abs=0.01)
    assert row["top1_agreement"].value == pytest.approx(100 * (exact.argmax(-1) == ours.argmax(-1)).double().mean())
    assert row["kl"].low < row["kl"].value == alone == pytest.approx(kl(exact, ours), rel=1e-3)
    assert row["bytes_per_token"] == 30 * 3 * 2 * 64


def test_the_command_measures_every_format_and_recipe(command, tiny):
    output = command(tiny, "kv", PROSE, "--windows", 2, "--tokens", 200, "--output_json", "r.json", "--plot", "p.png")
    report = json.loads(Path("r.json").read_text())
    rows = report["caches"]
    assert (report["version"], report["dtype"], report["settings"]["windows"]) == (1, "float32", [200, 200])
    assert len(rows) == 3 + 3 * 3
    assert all(f"| {name} " in output for name in rows)
    assert "| nvfp4 (default) " in output
    assert "| nvfp4/plain (" not in output
    assert "\n\nnvfp4 is 3.6x smaller than a 16-bit cache; it has " in output
    assert Path("p.png").read_bytes().startswith(b"\x89PNG")
    ranked = [rows[name] for name in ("float16", "bfloat16", "fp8/plain", "nvfp4/plain")]
    for better, worse in itertools.pairwise(ranked):
        assert better["kl"]["high"] < worse["kl"]["low"]
        assert all(0 < a < b < 0.5 for a, b in zip(better["error_by_layer"], worse["error_by_layer"], strict=True))
    # The first 32 positions are all read exactly.
    assert rows["nvfp4"]["kl_by_position"][0] < 0.01 * rows["nvfp4"]["kl_by_position"][-1]


def test_the_command_that_quantizing_prints_counts_the_weights_loss(tiny, users_folder):
    folder = users_folder / "it's packed"
    printed = run_command(
        "trtllm-quantize",
        "--model",
        tiny,
        "--output_dir",
        folder,
        "--scheme",
        "NVFP4",
        "--disable_opt_rtn",
        "--nsamples",
        2,
        "--seqlen",
        16,
    )
    sizes = [(each / "model.safetensors").stat().st_size / 1e6 for each in (tiny, folder)]
    assert "took {:.1f} MB and now take {:.1f} MB".format(*sizes) in printed
    words = shlex.split(printed.splitlines()[-1].partition("own text: ")[2])
    output = run_command(*words, "--windows", 1, "--tokens", 200, "--output_json", "r.json", "--plot", "p.png")
    rows = json.loads(Path("r.json").read_text())["caches"]
    assert list(rows) == ["original", "float32", "fp8/plain", "fp8", "nvfp4"]
    assert "with its weights it has" in output
    assert "not counted" not in output

    with LLM(folder, dtype="float32") as llm:
        (window,) = cut_windows(read_documents(Path("my-text.txt"), llm.tokenizer), llm.tokenizer, 1, 200)
        alone = KvLoss("my-text.txt", windows=1, tokens=200).compare(llm, ["fp8"])
    assert "same NVFP4 weights, so their loss is not counted" in alone.table()
    assert alone.caches["fp8"]["kl"].high < rows["fp8"]["kl"]["low"] / 10
    logits = (their_logits(x, window[:-1]) for x in (transformers_model(tiny), dequantized_by_transformers(folder)))
    before, after = (cross_entropy(each, torch.tensor(window[1:])).exp() for each in logits)
    # transformers rounds the dequantized weights to bfloat16.
    assert rows["float32"]["perplexity_change"]["value"] == pytest.approx(100 * float(after / before - 1), abs=0.3)


def test_a_reference_must_be_the_same_kind_of_model(command, tiny, trained_model):
    assert "another tokenizer or shape" in command(tiny, "kv", PROSE, "--reference", trained_model, fails=True)


def test_a_layers_error_is_its_own(tiny, monkeypatch):
    """Only the first layer's output is spoilt, and the second must not inherit that."""
    attend = TrtllmAttention._attend

    def spoilt(self, q, k, v, layer, *rest):
        return attend(self, q, k, v, layer, *rest) * (
            1.5 if (self.layer_idx, layer.spec.format.name) == (0, "float16") else 1
        )

    monkeypatch.setattr(TrtllmAttention, "_attend", spoilt)
    report = KvLoss(PROSE, windows=1, tokens=200, by_layer=True).compare(tiny, ["float16"], max_num_tokens=48)
    assert report.caches["float16"]["error_by_layer"] == pytest.approx([0.5, 0], abs=0.005)


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (["--kv_cache_dtype", "NVFP4"], [], ["nvfp4/plain", "nvfp4/rotated", "nvfp4"]),
        (["--kv_cache_dtype", "fp8", "--kv_cache_recipe", "rotated"], [], ["fp8/rotated"]),
        ([], ["--caches", "fp8, FP8/calibrated,float32"], ["fp8"]),
    ],
)
def test_choosing_caches(command, tiny, before, after, expected):
    command(tiny, *before, "kv", "--dataset_path", PROSE, "--tokens", 128, "--output_json", "r.json", *after)
    assert list(json.loads(Path("r.json").read_text())["caches"]) == ["float32", *expected]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name one text file"),
        (["short.txt"], "short.txt gives 5 tokens but a window needs 128; give more text"),
        (["empty.txt"], "empty.txt gives 0 tokens"),
        ([PROSE, "--tokens", 4096], "tokens is 4,096 but max_seq_len is 2,048"),
        ([PROSE, "--tokens", 5], "tokens: Input should be greater than or equal to 128"),
        ([PROSE, "--caches", "fp8,int4"], "the KV cache dtype is 'int4' but must be one of"),
        ([PROSE, "--caches", "float16/rotated"], "a float16 cache is not quantized"),
        ([PROSE, "--caches", "fp8", "--brief"], "only one of brief and caches"),
        ([PROSE, "--plot", "p.txt"], "must end in .png, .svg or .pdf"),
        ([PROSE, "--output_json", "no/r.json"], "there is no folder no"),
    ],
)
def test_bad_input(command, tiny, arguments, message):
    Path("short.txt").write_text("Hello")
    Path("empty.txt").touch()
    assert message in command(tiny, "kv", *arguments, fails=True)


def test_bad_calls(tiny):
    with pytest.raises(ValueError, match="the LLM is already loaded, so dtype cannot apply"):
        KvLoss(PROSE).compare(LLM(tiny), dtype="float16")
    with pytest.raises(ValueError, match="the cache's own dtype and recipe are unused"):
        KvLoss(PROSE).compare(tiny, ["fp8"], kv_cache_config=KvCacheConfig(dtype="nvfp4"))
    with pytest.raises(ValueError, match="must be a list of names"):
        KvLoss(PROSE).compare(tiny, "nvfp4")
    with pytest.raises(ValueError, match="evaluating needs a tokenizer"):
        KvLoss(PROSE).compare(tiny, skip_tokenizer_init=True)


@pytest.mark.post_merge
def test_a_real_exports_perplexity_change_is_what_transformers_computes(tmp_path):
    folder = quantize(SMOL, tmp_path / "out", scheme="NVFP4", disable_opt_rtn=True, nsamples=4, seqlen=32)
    ours = KvLoss(PROSE, windows=1, tokens=512, reference=SMOL).compare(folder, ["float32"]).caches["float32"]
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    (window,) = cut_windows(read_documents(PROSE, tokenizer), tokenizer, 1, 512)
    logits = (their_logits(x, window[:-1]) for x in (transformers_model(SMOL), dequantized_by_transformers(folder)))
    before, after = (cross_entropy(each, torch.tensor(window[1:])).exp() for each in logits)
    change, theirs = ours["perplexity_change"], 100 * float(after / before - 1)
    print(f"Perplexity changes by {change}, and in transformers by {theirs:.2f}%")
    assert 0 < change.low < theirs < change.high
    assert change.value == pytest.approx(theirs, rel=0.05)
