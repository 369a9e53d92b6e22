"""trtllm-quantize as a user runs it: its flags, its text files and its output folder."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from transformers import AutoTokenizer

from tensorrt_llm import LLM, KvCacheConfig
from tensorrt_llm._torch.calibration import cache_specs
from tensorrt_llm._torch.calibration.samples import cut_samples
from tensorrt_llm.commands.quantize import main
from tensorrt_llm.documents import read_documents
from tensorrt_llm.quantization.checkpoint.shard_writer import ShardWriter
from tensorrt_llm.quantize import quantize
from tests.support.checkpoints import copy_of, editing
from tests.support.models import SMOL, kl, our_logits, save_tiny

COMMAND = Path(sys.executable).with_name("trtllm-quantize")


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOL)


@pytest.fixture(scope="module")
def model(tmp_path_factory, tokenizer):
    folder = save_tiny(tmp_path_factory.mktemp("model"), "llama", vocab_size=len(tokenizer), eos_token_id=[2, 7])
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def run(model, tmp_path, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    defaults = "--model", model, "--output_dir", tmp_path / "out", "--nsamples", 2, "--seqlen", 16
    return lambda *flags: CliRunner().invoke(main, list(map(str, (*defaults, *flags))), catch_exceptions=False)


def names_in(folder):
    return sorted(each.name for each in folder.iterdir())


def test_the_installed_command_writes_a_model_that_generates(model, tmp_path, prose):
    (text := tmp_path / "my text.txt").write_text(prose)
    flags = "--scheme nvfp4 --format modelopt --iters 0 --nsamples 4 --seqlen 32 --kv_cache_dtype nvfp4 --ignore o_proj"
    folder = tmp_path / "new" / "out"
    command = [COMMAND, "--model", model, "--output_dir", folder, "--dataset", text, *flags.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert all(words in done.stderr for words in ("Measuring activations", "Quantizing to NVFP4", f"Wrote {folder}"))
    assert names_in(folder.parent) == ["out"]
    assert len({each.stat().st_mode for each in folder.iterdir() if each.is_file()}) == 1
    with LLM(folder) as llm:
        assert (llm.args.quant_config.quant_algo, llm.args.quant_config.kv_cache_quant_algo) == ("NVFP4", "NVFP4")
        assert llm._engine.generation_config.eos_token_id == [2, 7]
        assert llm.tokenizer.chat_template
        assert llm.generate("Hello").outputs[0].token_ids


@pytest.mark.post_merge
def test_scheme_none_writes_only_a_calibration_from_the_users_text(tmp_path, prose, monkeypatch, caplog):
    (text := tmp_path / "text.txt").write_text(prose[: len(prose) // 2])
    file = quantize(SMOL, tmp_path / "out", scheme="none", dataset=text, nsamples=8, seqlen=32)
    assert names_in(tmp_path / "out") == [file.name]
    monkeypatch.setattr(cache_specs, "calibrate", lambda decoder: pytest.fail("it calibrates"))
    logits = []
    for cache in ({}, {"dtype": "fp8", "recipe": "plain"}, {"dtype": "nvfp4", "calibration_file": file}):
        with LLM(SMOL, dtype="float32", kv_cache_config=KvCacheConfig(**cache)) as llm:
            logits.append(our_logits(llm, [prose[len(prose) // 2 :]])[0][1])
    assert kl(logits[0], logits[2]) < kl(logits[0], logits[1])
    assert "other weights" not in caplog.text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--iters", 200], "iters is 200 but tuning the rounding by gradient descent is not supported"),
        (["--scheme", "W3A16"], "scheme is 'W3A16' but must be one of: W4A16"),
        (["--format", "gguf"], "format is 'gguf' but must be one of"),
        (["--kv_cache_dtype", "int8"], "kv_cache_dtype is 'int8' but must be one of"),
        (["--nsamples", 0], "nsamples"),
        (["--seqlen", 3], "seqlen"),
        (["--ignore", "mlp.dwon_proj"], "'mlp.dwon_proj' matches no module"),
        (["--ignore", "re:("], "no regular expression"),
        (["--ignore", "*"], "no layer is left"),
        (["--scheme", "none", "--ignore", "lm_head"], "quantizes no weights"),
        (["--dataset", "NeelNanda/pile-10k"], "is not a file; give a text file"),
        (["--model", "./nowhere"], "is not a folder"),
        (["--device", "tpu"], "must be 'cpu', 'cuda'"),
    ],
)
def test_bad_flags_are_refused_and_leave_nothing(run, tmp_path, flags, message):
    result = run(*flags)
    assert result.exit_code == 1
    assert message in result.output
    assert names_in(tmp_path) == []


def test_the_function_refuses_an_unknown_keyword(model, tmp_path):
    with pytest.raises(ValueError, match="the nearest valid one is 'nsamples'"):
        quantize(model, tmp_path / "out", n_samples=2)


def test_a_quantized_or_broken_model_is_refused(run, model, tmp_path):
    assert run().exit_code == 0
    assert "quantized already" in run("--model", tmp_path / "out", "--output_dir", tmp_path / "again").output
    with editing(copy_of(model, tmp_path) / "model.safetensors") as tensors:
        tensors["model.layers.1.mlp.up_proj.weight"][0, 0] = torch.nan
    result = run("--model", tmp_path / "copy", "--output_dir", tmp_path / "again", "--disable_opt_rtn")
    assert "model.layers.1.mlp.up_proj.weight holds NaN" in result.output
    assert names_in(tmp_path) == ["copy", "out"]


def test_a_folder_is_replaced_only_when_asked_and_only_by_a_whole_one(run, tmp_path, monkeypatch):
    (out := tmp_path / "out").mkdir()
    assert run().exit_code == 0
    before = (out / "model.safetensors").read_bytes()
    assert "is not empty; choose a new folder, or set overwrite" in run("--scheme", "FP8").output
    with monkeypatch.context() as patch:
        patch.setattr(ShardWriter, "finish", lambda self: Path("/dev/full").write_text("x"))
        assert "No space left" in run("--scheme", "FP8", "--overwrite").output
    assert (names_in(tmp_path), (out / "model.safetensors").read_bytes()) == (["out"], before)
    assert run("--scheme", "FP8", "--overwrite").exit_code == 0
    assert names_in(tmp_path) == ["out"]
    assert (out / "model.safetensors").read_bytes() != before


def test_other_folders_are_never_replaced(run, model, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "thesis.txt").write_text("years of work")
    assert "no earlier output" in run("--overwrite").output
    assert "is a file" in run("--overwrite", "--output_dir", tmp_path / "out" / "thesis.txt").output
    assert "which is in use" in run("--overwrite", "--output_dir", model).output
    assert (tmp_path / "out" / "thesis.txt").read_text() == "years of work"


@pytest.mark.parametrize(
    "number",
    [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.post_merge)],
    ids=lambda number: number.name,
)
def test_a_stopped_run_leaves_nothing(model, tmp_path, number):
    command = [COMMAND, "--model", model, "--output_dir", tmp_path / "out", "--nsamples", "100000"]
    # A shell starts its background jobs with SIGINT ignored, which a child would inherit.
    with subprocess.Popen(
        command, stderr=subprocess.DEVNULL, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        while not names_in(tmp_path) and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(number)
    assert process.returncode in (1, 128 + number)
    assert names_in(tmp_path) == []


@pytest.mark.post_merge
def test_the_next_run_clears_what_a_killed_one_left_but_not_a_running_ones_folder(model, tmp_path, run):
    command = [COMMAND, "--model", model, "--output_dir", tmp_path / "out", "--nsamples", "100000"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        try:
            assert any(b"%|" in chunk for chunk in iter(process.stderr.read1, b""))  # Its progress bar.
            (hidden,) = names_in(tmp_path)
            assert run().exit_code == 0
            assert names_in(tmp_path) == [hidden, "out"]
        finally:
            process.kill()
    assert run("--overwrite").exit_code == 0
    assert names_in(tmp_path) == ["out"]


def test_an_output_that_a_killed_run_had_moved_aside_comes_back(tmp_path, run):
    (old := tmp_path / ".out.partial-0123abcd" / "old").mkdir(parents=True)
    (old / "config.json").write_text("{}")
    assert "is not empty" in run().output
    assert (names_in(tmp_path), names_in(tmp_path / "out")) == (["out"], ["config.json"])


DOCUMENTS = ["One, two.\nThree ☃", "日本語"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", "".join(json.dumps({"text": each, "id": 1}) + "\n" for each in DOCUMENTS).encode()),
        ("a.JSONL", "\r\n\r\n".join(json.dumps(each, ensure_ascii=False) for each in DOCUMENTS).encode("utf-8-sig")),
        ("a.json", json.dumps([{"text": each} for each in DOCUMENTS], indent=2).encode()),
        ("a.txt", "\n\n".join(DOCUMENTS).replace("\n", "\r\n").encode()),
    ],
)
def test_text_files_as_people_save_them(tmp_path, tokenizer, name, content):
    (tmp_path / name).write_bytes(content)
    assert "\n\n".join(read_documents(tmp_path / name, tokenizer)) == "\n\n".join(DOCUMENTS)


def test_conversations_go_through_the_chat_template(tmp_path, tokenizer):
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": "{{ Hi }}"}]}))
    assert "<|im_start|>user\n{{ Hi }}<|im_end|>" in read_documents(tmp_path / "a.jsonl", tokenizer)[0]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'"a"\n{"txt": "b"}', 'a.jsonl, line 2 must be a string, or an object with "text"'),
        ("a.jsonl", b'"a"\n{"text": ', "a.jsonl, line 2 is not JSON"),
        ("a.jsonl", b'{"messages": [3]}', "cannot render its messages"),
        ("a.jsonl", b'{"text": null, "messages": [{"from": "human", "value": "Hi"}]}', 'needs "role" and "content"'),
        ("a.jsonl", rb'{"text": "Cut in an emoji \ud83d"}', "line 1 has half of a character"),
        ("a.txt", "café au lait".encode("cp1252"), "is not UTF-8"),
        ("a.parquet", b"PAR1\0\0\0\1", "is not text"),
        ("a.txt", b"Too short.", "fewer than 16 tokens"),
        ("a.txt", b"", "fewer than 16 tokens"),
    ],
)
def test_bad_text_files_are_refused(run, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    assert message in run("--dataset", tmp_path / name).output


@pytest.mark.parametrize("words", [300, 30_000])
def test_samples_are_spread_over_the_whole_text(tokenizer, words):
    samples = cut_samples(["cat " * words, "dog " * words], tokenizer, 4, 16, Path("text"))
    assert [len(each) for each in samples.text] == [16] * 4
    assert [tokenizer.decode(each[-1]) for each in samples.text] == [" cat", " cat", " dog", " dog"]
