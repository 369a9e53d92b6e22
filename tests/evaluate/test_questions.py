"""`mmlu` and `gsm8k`, their files, and `LLM` as a model of lm-eval."""

import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import datasets
import pytest
import torch
from lm_eval.api.registry import get_model

from tensorrt_llm import LLM
from tensorrt_llm.evaluate import GSM8K, MMLU, HarnessLM
from tensorrt_llm.evaluate.question_files import MathProblem, MultipleChoice, read_split
from tests.support.building import run
from tests.support.models import SMOL, their_logits, transformers_model

RECORD = {"question": 'A "b",\nc?', "subject": "farm_life", "choices": ["1", "é", "x;y", "None"], "answer": 1}
ROW = '"A ""b"",\nc?",1,é,"x;y",None,B\n'


@pytest.fixture
def prompts(monkeypatch):
    seen, answer = [], HarnessLM.generate_until
    monkeypatch.setattr(HarnessLM, "generate_until", lambda *a: seen.extend(x.args[0] for x in a[1]) or answer(*a))
    return seen


def test_wrong_answers_lower_the_score(trained_model, questions, tmp_path):
    copy = shutil.copytree(questions, tmp_path / "copy")
    for file, right, wrong in (("mmlu/test/zoology_test.csv", ",D", ",A"), ("openai/gsm8k/test.jsonl", "# 4", "# 5")):
        (copy / file).write_text((copy / file).read_text().replace(right, wrong))
    with LLM(trained_model) as llm:
        assert (MMLU(copy / "mmlu").evaluate(llm), GSM8K(copy / "openai/gsm8k").evaluate(llm)) == (87.5, 75)


@pytest.mark.parametrize(("task", "folder"), [("mmlu", "mmlu"), ("gsm8k", "openai/gsm8k")])
def test_the_command_compares_caches_on_the_same_questions(command, trained_model, questions, prompts, task, folder):
    flags = "--num_samples 6 --caches bfloat16,nvfp4 --output_json r.json"
    output = command(trained_model, task, "--dataset_path", questions / folder, *flags.split())
    report = json.loads(Path("r.json").read_text())
    assert (report["task"], report["settings"]["num_samples"], len(prompts)) == (task, 6, 12)
    assert prompts[:6] == prompts[6:]
    assert all(each.count("Answer:") == 6 for each in prompts)
    assert report["caches"]["nvfp4"]["identical"] == pytest.approx({"value": 100, "low": 61, "high": 100}, abs=0.1)
    assert output.count("100.0 (61.0 to 100.0)") == 3


def test_a_real_model_with_the_same_shots_in_its_chat_template(smol, questions, prompts):
    task = GSM8K(questions / "openai/gsm8k", 2, 2, same_shots=True, apply_chat_template=True, system_prompt="{{ Hi }}")
    task.evaluate(smol)
    assert len({each.rpartition("Question:")[0] for each in prompts}) == 1
    assert prompts[0].startswith("<|im_start|>system\n{{ Hi }}<|im_end|>")


def test_a_subject_stays_text(trained_model, tmp_path, prompts):
    (tmp_path / "test.jsonl").write_text(json.dumps(RECORD | {"subject": "{{ 6*7 }}", "question": "{% if %}"}))
    MMLU(tmp_path, num_fewshot=0).evaluate(LLM(trained_model))
    assert prompts[0].endswith("about {{ 6*7 }}.\n\n{% if %}\nA. 1\nB. é\nC. x;y\nD. None\nAnswer:")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("test/farm_life_test.csv", ROW.encode()),
        ("test/farm_life_test.csv", f"{ROW},,,,,\n".replace("\n", "\r\n").encode("utf-8-sig")),
        ("test/farm_life_test.csv", '"A ""b"",\nc?", 1, é, "x;y", None, b\n'.encode()),
        ("test/farm_life_test.csv", f"{ROW.strip()},,\n".encode()),
        ("test.jsonl", json.dumps(RECORD | {"answer": "B", "choices": [1, "é", "x;y", "None"]}).encode()),
        ("test-00000-of-00001.parquet", None),
        ("all/test-00000-of-00001.parquet", None),
    ],
)
def test_the_layouts_of_a_copy(tmp_path, name, content):
    (file := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content) if content else datasets.Dataset.from_list([RECORD]).to_parquet(file)
    file.with_name(f"._{file.name}").write_bytes(b"\0\5")  # macOS leaves these in archives.
    assert read_split(MultipleChoice, tmp_path, "test") == [RECORD]


@pytest.mark.parametrize(
    ("task", "name", "content", "message"),
    [
        ("gsm8k", "notes.txt", "", "has no test split; it needs one of: main/test-*.parquet"),
        ("gsm8k", "test.jsonl", "", "the test split of . has no questions"),
        ("gsm8k", "test.jsonl", '\n{"question": "a", "answer": "4"}', "test.jsonl, line 2: answer: String should"),
        ("gsm8k", "test.jsonl", '{"question": "a", "answer": "#### 4"}', "has no train split"),
        ("gsm8k", "test-0.parquet", "text", "test-0.parquet is not Parquet"),
        ("mmlu", "test.jsonl", json.dumps(RECORD | {"subject": None}), "test.jsonl, line 1: subject:"),
    ],
)
def test_bad_files_show_before_the_model_loads(command, task, name, content, message):
    Path(name).write_text(content)
    assert message in command("no-such-model", task, "--dataset_path", ".", fails=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"sep=,\n{ROW}".encode(), r"row 1 has the cells \['sep=', ''\].* Delete any title, heading or sep= line"),
        (f"Quiz,,,,,\n{ROW}".encode(), r"row 1 has the cells \['Quiz', .* Delete any title"),
        (f"question,A,B,C,D,answer\n{ROW}".encode(), r"row 1 has the cells \['question', .* heading"),
        (b"q;1;2;3;4;A", r"row 1 has the cells \['q;1;2;3;4;A'\].* with commas between the cells"),
        (f"{ROW}q,1,2,3,A".encode(), "row 2 has the cells .* four choices"),
        (b"q,1,2,3,4,1", "row 1 has the cells .* a letter from A to D"),
        (f'q,"1,2,3,4,A\n{ROW}'.encode(), "line 2 is not CSV"),
        (b"", "has no questions"),
        (ROW.encode("utf-16"), "is not UTF-8"),
        (ROW.encode("cp1252"), "is not UTF-8"),
    ],
)
def test_a_csv_file_in_another_form_is_refused_with_the_cause(tmp_path, content, message):
    (tmp_path / "test").mkdir()
    (tmp_path / "test/farm_life_test.csv").write_bytes(content)
    with pytest.raises(ValueError, match=f"farm_life_test.csv,? {message}"):
        MMLU(tmp_path).compare("no-such-model")


def test_too_few_examples(command, trained_model, questions):
    output = command(trained_model, "mmlu", "--dataset_path", questions / "mmlu", "--num_fewshot", 9, fails=True)
    assert "num_fewshot is 9 but farm_life has 8 examples" in output


def test_without_a_path_the_hub_is_asked(monkeypatch):
    def load_dataset(*name, split):
        if name != ("cais/mmlu", "all"):
            raise ConnectionError("offline")
        return [RECORD]

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert read_split(MultipleChoice, None, "dev") == [RECORD]
    with pytest.raises(OSError, match=r"cannot fetch openai/gsm8k from the hub \(offline\); give a copy"):
        read_split(MathProblem, None, "test")


def test_without_lm_eval_the_command_names_the_extra(command, monkeypatch):
    for name in [name for name in sys.modules if name.endswith((".evaluate.harness", ".evaluate.questions"))]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "lm_eval.__main__", None)
    assert "install 'trtllm-nvfp4-kv[eval]'" in command("model", "gsm8k", fails=True)


def test_log_likelihoods_are_those_of_transformers():
    model = get_model("trtllm-nvfp4").create_from_arg_string(f"pretrained={SMOL},dtype=float32,max_seq_len=16")
    theirs, text = transformers_model(SMOL), "The capital of France is Paris"

    def expected(token_ids, scored):
        logprobs = their_logits(theirs, token_ids[:-1]).log_softmax(-1)
        return pytest.approx(float(logprobs.gather(1, torch.tensor(token_ids[1:])[:, None])[-scored:].sum()), abs=1e-3)

    pairs = ("The capital of France is", " Paris"), ("one " * 20 + "The capital of France is", " a cat")
    with pytest.raises(ValueError, match=r"1 of 2 prompts need a max_seq_len of up to 28, but it is 16"):
        model.loglikelihood([SimpleNamespace(args=each) for each in pairs])
    with pytest.raises(ValueError, match=r"1 of 1 prompts need .*--max_input_length"):
        model.generate_until([SimpleNamespace(args=(pairs[1][0], {"until": [], "max_gen_toks": 2}))])
    cutting = type(model)(model.llm, truncate_prompts=True)
    assert cutting.loglikelihood([SimpleNamespace(args=each) for each in pairs]) == [
        (expected(model.tok_encode(text), 1), True),
        (expected(model.tok_encode("".join(pairs[1]))[-15:], 2), False),
    ]
    token_ids = [model.prefix_token_id, *model.tok_encode(text * 3)]
    (rolling,) = model.loglikelihood_rolling([SimpleNamespace(args=(text * 3,))])
    assert rolling == pytest.approx(expected(token_ids[:15], 14).expected + expected(token_ids[-15:], 4).expected, 1e-4)
    with pytest.raises(ValueError, match="the task sets num_beams, which is not supported"):
        model.generate_until([SimpleNamespace(args=(text, {"num_beams": 2}))])


@pytest.mark.post_merge
def test_lm_evals_own_command_line(trained_model, questions, tmp_path):
    task = {
        "task": "legs",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(questions / "openai/gsm8k/test.jsonl")}},
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_target": " {{answer}}",
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    }
    (tmp_path / "legs.yaml").write_text(json.dumps(task))
    flags = (
        f"--model trtllm-nvfp4 --model_args pretrained={trained_model},kv_cache_dtype=nvfp4 --device cpu --tasks legs"
    )
    command = sys.executable, "-m", "tensorrt_llm.evaluate", *flags.split(), "--include_path", tmp_path
    done = run(*command, "--output_path", tmp_path / "out")
    assert "KV cache: nvfp4" in done.stderr
    assert json.loads(next(tmp_path.glob("out/*/*.json")).read_text())["results"]["legs"]["exact_match,none"] == 1
