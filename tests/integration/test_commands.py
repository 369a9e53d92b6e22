"""`trtllm-bench`, the flags of both commands, and the files that people give them."""

import json
import socket
from pathlib import Path

import pytest
from click.testing import CliRunner

from tensorrt_llm.commands import bench, serve
from tensorrt_llm.commands.common import llm_options
from tensorrt_llm.config.llm_args import LlmArgs
from tensorrt_llm.loadgen.dataset import read_dataset

OPTIONS = "kv_cache_config:\n  dtype: nvfp4\n  recipe: rotated\nmax_batch_size: 4\n"
DATASET = '{"task_id": 0, "prompt": "é\u2028你", "output_tokens": 3}\n{"input_ids": [1, 2], "output_tokens": 1}\n'
AS_SAVED = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n  \n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "capitals": lambda text: text.replace("nvfp4", "NVFP4").replace("rotated", "Rotated").encode(),
}


@pytest.fixture(scope="module")
def model(tiny_chat):
    return str(tiny_chat)


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def invoke(command, *arguments, status=0):
    result = CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)
    assert (result.exit_code > 0) == (status > 0), result.output
    return result.output


def settings(path, content, **flags):
    path.write_bytes(content)
    return LlmArgs.model_validate(llm_options("m", {"options_file": path, **flags}))


@pytest.mark.parametrize("way", AS_SAVED)
def test_files_as_people_save_them_read_like_clean_ones(tmp_path, way):
    args = settings(tmp_path / "options", AS_SAVED[way](OPTIONS))
    assert (args.kv_cache_config.dtype, args.kv_cache_config.recipe, args.max_batch_size) == ("nvfp4", "rotated", 4)
    (tmp_path / "data").write_bytes(AS_SAVED[way](DATASET))
    tasks = read_dataset(tmp_path / "data")
    assert [(task.prompt, task.input_ids, task.output_tokens) for task in tasks] == [
        ("é\u2028你", None, 3),
        (None, [1, 2], 1),
    ]


def test_a_dataset_of_version_1_still_opens():
    tasks = read_dataset(Path(__file__).with_name("dataset_v1.jsonl"))
    assert [(x.input_ids, x.prompt, x.output_tokens, x.conversation) for x in tasks] == [
        ([5, 6, 7], None, 2, 0),
        (None, "Hello", 3, 0),
    ]


@pytest.mark.parametrize("content", [b"", b"\xef\xbb\xbf\r\n", b"# nothing\n", b"kv_cache_config:\n"])
def test_an_empty_options_file_changes_nothing(tmp_path, content):
    assert settings(tmp_path / "options", content) == LlmArgs(model="m")


def test_flags_win_over_the_file_field_by_field(tmp_path):
    args = settings(tmp_path / "options", OPTIONS.encode(), cache_dtype="fp8", max_batch_size=None)
    assert (args.kv_cache_config.dtype, args.kv_cache_config.recipe, args.max_batch_size) == ("fp8", "rotated", 4)


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (
            "max_bach_size: 1",
            "",
            "'max_bach_size' is unknown or not supported; the nearest valid one is 'max_batch_size'",
        ),
        (
            "kv_cache_config:\n  dtpye: fp8",
            "",
            "kv_cache_config: the option 'dtpye' is unknown or not supported; the nearest valid one is 'dtype'",
        ),
        ("max_batch_size: many", "", "max_batch_size: Input should be a valid integer"),
        ("dtype: auto\ndtype: float16", "", "'dtype' is given twice"),
        ("max_num_tokens: 0512", "", "0512 is ambiguous"),
        ("kv_cache_config: {max_tokens: 8.000}", "", "8.000 is ambiguous"),
        ("- a", "", "must hold lines of `name: value`"),
        ("a: [", "", "cannot read the options file"),
        ("", "--kv_cache_dtype fp4", "must be one of: auto"),
        ("", "--kv_cache_bytes lots", "write one as 500000000, 500MB or 2GiB"),
        ("", "--pp_size 2", "pipeline parallelism is not supported"),
        ("", "--routing prefix", "give --num_replicas too"),
        ("", "--api_key=", "it is empty"),
        ("hello", "--chat_template options", "never uses `messages`"),
        ("dtype: auto # {% for each in messages %}", "--chat_template options", "line 1, is not Jinja: Unexpected end"),
        ("", "--port 0", "is not a folder"),
    ],
)
def test_bad_options_end_with_their_message(tmp_path, content, flags, message):
    (tmp_path / "options").write_text(content)
    assert message in invoke(serve.command, "./missing", "--config", "options", *flags.split(), status=1)


def test_a_chat_template_inside_json_is_refused(tmp_path):
    (file := tmp_path / "chat_template.json").write_text('{"chat_template": "{{ messages[0].content }}"}')
    assert "is JSON; save the text" in invoke(serve.command, "./missing", "--chat_template", file, status=1)


def test_a_taken_port_shows_before_the_model_loads():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "choose another --host or --port" in invoke(
            serve.command, "./missing", "--port", taken.getsockname()[1], status=1
        )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            '{"promt": "a", "output_tokens": 1}',
            "line 3: the key 'promt' is unknown or not supported; the nearest valid one is 'prompt'",
        ),
        ('{"prompt": "a"}', "line 3: output_tokens: Field required"),
        ('{"output_tokens": 1}', "line 3: it needs prompt or input_ids"),
        ('{"prompt": "a", "output_tokens": 1', "line 3: Invalid JSON"),
        ('{"version": 2, "prompt": "a", "output_tokens": 1}', "line 3: version"),
        ('{"input_ids": [999], "output_tokens": 1}', "request 3 of the dataset: the prompt has token id 999"),
        ('{"prompt": "a", "output_tokens": 5000}', "request 3 of the dataset: it ends at 5,001 tokens"),
    ],
)
def test_a_bad_dataset_is_named_with_its_line(model, tmp_path, line, message):
    (tmp_path / "data").write_text(DATASET + line, encoding="utf-8")
    assert message in invoke(bench.main, "--model", model, "throughput", "--dataset", "data", status=1)


@pytest.mark.parametrize(("mode", "peak"), [("throughput", 6), ("latency", 1)])
def test_a_report(model, tmp_path, mode, peak):
    shape = "--num_requests", 8, "--input_mean", 50, "--input_stdev", 9, "--output_mean", 60
    invoke(bench.main, "--model", model, "prepare-dataset", "--output", "data", *shape)
    lengths = [len(task.input_ids) for task in read_dataset(tmp_path / "data")]
    flags = "--dataset", "data", "--num_requests", 6, "--kv_cache_dtype", "fp8", "--report_json", "report.json"
    output = invoke(bench.main, "--model", model, mode, *flags)
    report = json.loads((tmp_path / "report.json").read_text())
    assert len(set(lengths)) > 3
    assert (report["input_tokens"], report["cached_tokens"], report["output_tokens"]) == (sum(lengths[:6]), 0, 360)
    assert (report["version"], report["kv_cache_dtype"], report["peak_concurrency"]) == (1, "fp8", peak)
    first, later, whole = (
        report[f"{name}_ms"] for name in ("time_to_first_token", "time_per_output_token", "request_latency")
    )
    assert first["mean"] + 59 * later["mean"] == pytest.approx(whole["mean"])
    assert whole["min"] <= whole["p50"] <= whole["p99"] <= whole["max"] <= 1e3 * report["seconds"]
    assert f"{report['output_tokens_per_second']:,.1f} output tokens" in output


def test_one_budget_runs_three_times_the_sequences_in_nvfp4(model, tmp_path):
    invoke(
        bench.main, "--model", model, "prepare-dataset", "--output", "data", "--input_mean", 2017, "--output_mean", 31
    )
    flags = "--dataset", "data", "--rounds", 1, "--formats", "bfloat16,NVFP4", "--report_json", "report.json"
    assert "give --kv_cache_bytes" in invoke(bench.main, "--model", model, "compare", *flags, status=1)
    output = invoke(bench.main, "--model", model, "compare", *flags, "--kv_cache_bytes", "5MiB")
    formats = json.loads((tmp_path / "report.json").read_text())["formats"]
    assert {name: run["peak_concurrency"] for name, (run,) in formats.items()} == {"bfloat16": 5, "NVFP4": 16}
    assert "| NVFP4    | 16 " in output
    assert (tmp_path / "kv-cache-formats.png").read_bytes().startswith(b"\x89PNG")


def test_each_turn_continues_its_conversation(model, tmp_path):
    shape = "--num_requests", 2, "--turns", 3, "--input_mean", 64, "--turn_tokens", 31, "--output_mean", 33
    invoke(bench.main, "--model", model, "prepare-dataset", "--output", "data", *shape)
    invoke(bench.main, "--model", model, "throughput", "--dataset", "data", "--report_json", "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["input_tokens"], report["cached_tokens"]) == (2 * (64 + 128 + 192), 2 * (96 + 160))
