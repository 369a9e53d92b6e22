"""A few questions in the formats of MMLU and GSM8K, and a tiny Llama that is trained until it answers them."""

import csv
import json
import re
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


def _answers_losses(model, tokenizer, lessons):
    batch = tokenizer(lessons, padding=True, return_tensors="pt")
    asked = torch.zeros_like(batch.input_ids, dtype=torch.bool)
    for row, lesson in enumerate(lessons):
        for answer in re.finditer(r"(?<=Answer:).*\n\n(Question:)?", lesson):
            asked[row, batch.char_to_token(row, answer.start()) : batch.char_to_token(row, answer.end() - 1) + 1] = True
    logits = model(batch.input_ids).logits
    return torch.nn.functional.cross_entropy(logits[asked.roll(-1, 1)], batch.input_ids[asked], reduction="none")


def _train(model, tokenizer, random):
    """Until it is sure of every answer, since the steps that this takes differ from one CPU to the next."""
    optimizer, worst = torch.optim.Adam(model.parameters(), 2e-3), []
    while len(worst) < 20 or max(worst[-20:]) > 0.05:
        assert len(worst) < 2000, "the model does not learn its lessons"
        losses = _answers_losses(model, tokenizer, [_lesson(random) for _ in range(4)])
        losses.mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        worst.append(losses.max().item())


def save_trained_model(folder):
    random = Random(0)
    core = tokenizers.ByteLevelBPETokenizer()
    core.train_from_iterator([_lesson(random) for _ in range(50)], 512, show_progress=False, special_tokens=["<end>"])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core._tokenizer, eos_token="<end>")
    tokenizer.pad_token = "<end>"
    torch.manual_seed(0)
    settings = {"vocab_size": len(tokenizer), "eos_token_id": 0, "bos_token_id": 0, "max_position_embeddings": 1024}
    model = transformers.AutoModelForCausalLM.from_config(tiny_config("llama", **settings))
    _train(model, tokenizer, random)
    model.bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
