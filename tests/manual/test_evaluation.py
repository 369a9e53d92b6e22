"""`trtllm-eval`'s tasks and flags, its reports, and the same in Python."""

import json
from pathlib import Path

import pytest

from tensorrt_llm import LLM, KvCacheConfig, SamplingParams, evaluate
from tests.support.commands import run_command

pytestmark = pytest.mark.usefixtures("users_folder")


def report_of(model, words):
    run_command("trtllm-eval", "--model", model, *words.split(), "--output_json", "report.json")
    return json.loads(Path("report.json").read_text())


def test_kv(tiny_chat):
    report = report_of(tiny_chat, "kv --dataset_path my-text.txt --windows 2 --tokens 128 --caches float16,nvfp4/plain")
    assert [report[key] for key in ("version", "task", "device", "dtype")] == [1, "kv", "cpu", "float32"]
    assert (report["model"], report["settings"]["windows"]) == (str(tiny_chat), [128, 128])
    reference, half, packed = report["caches"].values()
    assert [each["bytes_per_token"] for each in (reference, half, packed)] == [1024, 512, 144]
    assert half["kl"]["high"] < packed["kl"]["low"] < packed["kl"]["value"] < packed["kl"]["high"]
    assert half["top1_agreement"]["value"] > packed["top1_agreement"]["value"]
    assert abs(half["perplexity_change"]["value"]) < 1 < reference["perplexity"]
    assert len(packed["kl_by_position"]) == 4

    task = evaluate.KvLoss("my-text.txt", windows=2, tokens=128, by_layer=True)
    with LLM(tiny_chat, kv_cache_config=KvCacheConfig(dtype="nvfp4", recipe="plain")) as llm:
        assert task.evaluate(llm) == pytest.approx(packed["kl"]["value"])
        assert len(task.compare(llm, ["nvfp4/plain"]).to_dict()["caches"]["nvfp4/plain"]["error_by_layer"]) == 2


@pytest.mark.post_merge
def test_needle(tiny_chat):
    words = "needle --lengths 768,1024 --haystacks 1 --questions 2 --caches float16,nvfp4/plain --plot p.png"
    first, second = (report_of(tiny_chat, f"{words} --random_seed {seed}")["caches"]["nvfp4/plain"] for seed in (0, 1))
    assert first["grid"] == [[0, 0], [0, 0]]
    assert first["recall"] == pytest.approx({"value": 0, "low": 0, "high": 49}, abs=0.1)  # Of 4 questions.
    assert 0 < first["kl"]["value"] != second["kl"]["value"]
    assert Path("p.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.post_merge
@pytest.mark.parametrize(("task", "folder"), [("MMLU", "mmlu"), ("GSM8K", "openai/gsm8k")])
def test_a_model_that_knows_the_answers(trained_model, questions, task, folder):
    words = f"{task.lower()} --dataset_path {questions / folder} --num_samples 4 --caches bfloat16,nvfp4"
    row = report_of(trained_model, words)["caches"]["nvfp4"]
    assert (row["score"]["value"], row["identical"]["value"], row["scores"]) == (100, 100, [1] * 4)
    assert (row["lost"], row["gained"], row["p_worse"]) == (0, 0, 1)
    with LLM(trained_model) as llm:
        in_python = getattr(evaluate, task)(dataset_path=questions / folder, num_samples=4)
        assert in_python.evaluate(llm) == 100
        assert in_python.evaluate(llm, sampling_params=SamplingParams(max_tokens=8, temperature=100, seed=0)) < 100


@pytest.mark.post_merge
@pytest.mark.parametrize(
    "flag",
    [
        "--random_seed 1",
        "--num_fewshot 1",
        "--apply_chat_template",
        "--system_prompt Count!",
        "--max_input_length 20",
        "--max_output_length 4",
        "--same_shots",
    ],
)
def test_what_shapes_a_prompt_changes_a_random_models_answers(tiny_chat, questions, flag):
    words = f"gsm8k --dataset_path {questions / 'openai/gsm8k'} --num_samples 3 --max_output_length 24"
    usual, changed = (report_of(tiny_chat, each)["caches"]["float32"]["answers"] for each in (words, f"{words} {flag}"))
    assert len(usual) == 3
    assert usual != changed


@pytest.mark.post_merge
def test_the_model_for_lm_eval(trained_model):
    from lm_eval.api.instance import Instance
    from lm_eval.api.registry import get_model

    request = Instance("generate_until", {}, ("Question: Count the legs of one dog\nAnswer:", {"until": ["\n"]}), 0)
    with LLM(trained_model) as llm:
        assert evaluate.HarnessLM(llm).generate_until([request]) == [" #### 4"]
    arguments = f"pretrained={trained_model},kv_cache_dtype=nvfp4,kv_cache_recipe=rotated,max_gen_toks=1,batch_size=8"
    assert get_model("trtllm-nvfp4").create_from_arg_string(arguments).generate_until([request]) == [" ####"]
