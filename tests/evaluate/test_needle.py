"""`trtllm-eval needle`, and its haystacks."""

import json
import re
from pathlib import Path
from random import Random

import pytest
from transformers import AutoTokenizer

from tensorrt_llm import SamplingParams
from tensorrt_llm.evaluate import Needle
from tensorrt_llm.evaluate.caches import Caches
from tensorrt_llm.evaluate.haystack import make_haystack
from tests.support.models import GPT2, SMOL


@pytest.mark.parametrize("model", [SMOL, GPT2])
@pytest.mark.parametrize(("length", "count"), [(256, 1), (1024, 10), (7168, 32)])
def test_a_haystack_holds_each_answer_once_at_its_depth(model, length, count):
    tokenizer = AutoTokenizer.from_pretrained(model)
    token_ids, questions = make_haystack(tokenizer, length, count, Random(0))
    text = tokenizer.decode(token_ids)
    assert max(len(token_ids + each.prompt + each.answer) for each in questions) == length
    assert len(set(re.findall(r"code for the (\w+ \w+) is \d{7}\.", text))) == 2 * count
    assert "code" not in tokenizer.decode(token_ids[-64:])
    for index, (prompt, answer) in enumerate(questions):
        fact = tokenizer.decode(prompt + answer).partition("Answer: ")[2]
        assert text.count(f"{fact}.") == text.count(tokenizer.decode(answer)) == 1
        assert text.index(fact) / len(text) == pytest.approx((index + 0.5) / count, abs=0.02 + 70 / length)


@pytest.mark.parametrize("kind", ["multivalue", "chain", "copy"])
def test_each_answer_of_a_harder_task_follows_from_its_haystack_alone(kind):
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    token_ids, questions = make_haystack(tokenizer, 2048, 8, Random(1), kind)
    text = tokenizer.decode(token_ids)
    assert max(len(token_ids + each.prompt + each.answer) for each in questions) == 2048
    assert not re.search("code|Let|sign", tokenizer.decode(token_ids[-64:]))
    values = {}
    for variable, value in re.findall(r"Let (\w+) = (\w+)\.", text):  # In the text's order.
        values[variable] = value if value.isdigit() else values[value]
    for prompt, answer in questions:
        name = re.search(r"(?:for|sign on) the (\w+ \w+)\?|is (\w+)\?", tokenizer.decode(prompt))
        found = {
            "multivalue": re.findall(rf"code for the {name[1]} is (\d+)", text),
            "chain": [values.get(name[2])],
            "copy": re.findall(rf"on the {name[1]} reads: ([a-z ]+)\.", text),
        }
        assert tokenizer.decode(answer) == " " + ", ".join(found[kind])
        assert len(found[kind]) == (3 if kind == "multivalue" else 1)


def test_recall_is_that_of_greedy_answers_and_the_haystack_is_read_once(smol):
    task = Needle(lengths=[400], haystacks=2, questions=4, random_seed=3)
    smol.get_stats()
    recall = task.evaluate(smol)
    assert sum(each["inflightBatchingStats"]["numCtxTokens"] for each in smol.get_stats()) < 2 * (400 + 4 * 96)
    right = []
    for token_ids, questions in task._haystacks(Caches(smol, None, {})):
        params = [SamplingParams(max_tokens=len(each.answer)) for each in questions]
        results = smol.generate([token_ids + each.prompt for each in questions], params)
        right += [ours.outputs[0].token_ids == each.answer for ours, each in zip(results, questions, strict=True)]
    assert 0 < recall == 100 * sum(right) / 8


def test_the_command(command, tiny):
    flags = "--lengths 600,800 --haystacks 2 --questions 3 --output_json r.json --plot p.svg"
    output = command(tiny, "needle", *flags.split())
    rows = json.loads(Path("r.json").read_text())["caches"]
    assert list(rows) == ["float16", "fp8/plain", "fp8", "nvfp4"]
    assert rows["nvfp4"]["grid"] == [[0] * 3] * 2  # Its weights are random.
    assert 0 < rows["fp8"]["kl"]["low"] < rows["fp8"]["kl"]["high"]
    assert "Recall by length" in output
    assert "it loses 0 answers and gains 0, which is within noise." in output
    assert "<svg" in Path("p.svg").read_text()
    output = command(tiny, "--kv_cache_dtype", "fp8_dynamic", "--max_seq_len", 500, "needle", "--questions", 1)
    command(
        tiny,
        "needle",
        "--kind",
        "chain",
        "--lengths",
        600,
        "--haystacks",
        1,
        "--questions",
        2,
        "--caches",
        "float16",
        "--output_json",
        "r.json",
    )
    assert json.loads(Path("r.json").read_text())["settings"]["kind"] == "chain"
    assert re.findall(r"^\| (f\w+|Recall by length, % +\| \d+)", output, re.MULTILINE)[:3] == [
        "float16",
        "fp8_dynamic",
        "Recall by length, % | 500",
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lengths 4096", "a length is 4,096 but max_seq_len is 2,048"),
        ("--lengths 300", "a haystack of 300 tokens is too short for 10 questions"),
        ("--lengths 1k", "'1k' is not a valid integer"),
        ("--kind story", "kind: Input should be 'code', 'multivalue', 'chain' or 'copy'"),
        ("--questions 33", "questions: Input should be less than or equal to 32"),
    ],
)
def test_bad_input(command, tiny, flags, message):
    assert message in command(tiny, "needle", *flags.split(), fails=True)
