"""The released manual's examples, as they were printed. Its YAML examples run in test_server.py and test_scaling.py."""

import json
from pathlib import Path

import pytest

from tensorrt_llm import LLM, KvCacheConfig
from tests.support.examples import run_python, run_shell

EXAMPLES = Path(__file__).with_name("examples")
pytestmark = pytest.mark.usefixtures("users_folder")


def test_the_readme(tiny_chat, capsys):
    llm = run_python(EXAMPLES / "readme.md", tiny_chat)["llm"]
    assert capsys.readouterr().out == llm.generate("The capital of France is").outputs[0].text + "\n"
    assert llm.args.quant_config.kv_cache_quant_algo == "NVFP4"


def test_the_api_page(tiny_chat, capsys):
    names = run_python(EXAMPLES / "api.md", tiny_chat)
    whole, streamed = (names[each].outputs[0] for each in ("result", "step"))
    assert capsys.readouterr().out.endswith(f"{whole.text} {whole.cumulative_logprob}\n{streamed.text}")
    assert whole.cumulative_logprob < 0 < streamed.length


def test_two_halves_in_python(tiny_chat, llm, capsys):
    names = run_python(EXAMPLES / "scaling.md", tiny_chat)
    with names["context"], names["generation"]:
        assert capsys.readouterr().out == llm.generate("Water boils at").outputs[0].text + "\n"


def test_the_cache_in_transformers(tiny_chat, capsys):
    names = run_python(EXAMPLES / "transformers.md", tiny_chat)
    # All of its 32 tokens are read exactly.
    exact = names["model"].generate(**names["inputs"], max_new_tokens=8)[0]
    assert capsys.readouterr().out == names["tokenizer"].decode(exact) + "\n"


@pytest.mark.post_merge
def test_a_calibration_file_in_python(tiny_chat):
    file = run_python(EXAMPLES / "quantize.md", tiny_chat)["file"]
    assert file.samefile("calibration/calibration.safetensors")
    with LLM(tiny_chat, kv_cache_config=KvCacheConfig(dtype="nvfp4", calibration_file=file)) as llm:
        assert llm.generate("Hi").finished


@pytest.mark.post_merge
def test_evaluating_in_python(tiny_chat, capsys):
    run_python(EXAMPLES / "eval.md", tiny_chat)
    *table, recall = capsys.readouterr().out.splitlines()
    assert [row.split()[1] for row in table[2:]] == ["float32", "fp8", "nvfp4"]
    assert float(recall) == 0  # The model is random.


@pytest.mark.post_merge
@pytest.mark.parametrize(
    ("page", "printed", "written"),
    [
        ("readme.md", "KV cache: nvfp4", "log"),
        ("server.md", '"choices"', "log"),
        ("quantize.md", "KV cache: nvfp4", "smol-nvfp4/kv_cache/calibration.safetensors"),
        ("eval.md", "Recall", "kv.png"),
        ("bench.md", "| nvfp4", "report.json"),
    ],
)
def test_commands(tiny_chat, page, printed, written):
    assert printed in run_shell(EXAMPLES / page, tiny_chat)
    assert Path(written).stat().st_size
    if page == "bench.md":
        report = json.loads(Path(written).read_text())
        assert (report["input_tokens"], report["output_tokens"]) == (16 * 512, 16 * 64)
