"""A few questions in the formats of MMLU and GSM8K, and a tiny Llama that is trained until it answers them."""

import csv
import json
from random import Random

import tokenizers
import torch
import transformers

from tests.support.models import tiny_config

LEGS = {"hen": 2, "dog": 4, "ant": 6, "spider": 8, "crab": 10, "snake": 0, "goat": 4, "wasp": 6}
CHOICES = ["few", "four", "six", "many"]
SUBJECTS = ["farm_life", "zoology"]
COPIES = 2  # Of each animal, among the questions of either task.
_LETTERS = {0: "A", 2: "A", 4: "B", 6: "C", 8: "D", 10: "D"}


def _problem(animal):
    return {"question": f"Count the legs of one {animal}", "answer": f"#### {LEGS[animal]}"}


def save_questions(folder):
    """MMLU as its authors lay it out, and GSM8K as JSON lines."""
    for split in ("dev", "test"):
        (folder / "mmlu" / split).mkdir(parents=True)
        for subject in SUBJECTS:
            with open(folder / "mmlu" / split / f"{subject}_{split}.csv", "w", newline="") as file:
                csv.writer(file).writerows([f"Legs of a {x}", *CHOICES, _LETTERS[legs]] for x, legs in LEGS.items())
    (folder / "openai" / "gsm8k").mkdir(parents=True)
    for split in ("train", "test"):
        lines = [json.dumps(_problem(animal)) + "\n" for animal in LEGS] * COPIES
        (folder / "openai" / "gsm8k" / f"{split}.jsonl").write_text("".join(lines))
    return folder


def _lesson(random):
    """A prompt of either task with its answer, written out here from the tasks' definitions."""
    animals = random.choices(list(LEGS), k=7)
    if random.random() < 0.5:
        return "".join("Question: {question}\nAnswer: {answer}\n\n".format_map(_problem(each)) for each in animals)
    options = "".join(f"{letter}. {choice}\n" for letter, choice in zip("ABCD", CHOICES, strict=True))
    subject = random.choice(SUBJECTS).replace("_", " ")
    return f"The following are multiple choice questions (with answers) about {subject}.\n\n" + "".join(
        f"Legs of a {each}\n{options}Answer: {_LETTERS[LEGS[each]]}\n\n" for each in animals
    )


def save_pupil(folder):
    random = Random(0)
    core = tokenizers.ByteLevelBPETokenizer()
    core.train_from_iterator([_lesson(random) for _ in range(50)], 512, show_progress=False, special_tokens=["<end>"])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core._tokenizer, eos_token="<end>")
    tokenizer.pad_token = "<end>"
    torch.manual_seed(0)
    settings = {"vocab_size": len(tokenizer), "eos_token_id": 0, "bos_token_id": 0, "max_position_embeddings": 1024}
    model = transformers.AutoModelForCausalLM.from_config(tiny_config("llama", **settings))
    optimizer = torch.optim.Adam(model.parameters(), 4e-3)
    for _ in range(250):
        token_ids = tokenizer([_lesson(random) for _ in range(4)], padding=True, return_tensors="pt").input_ids
        model(token_ids, labels=token_ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
