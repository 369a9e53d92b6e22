"""Generated text with facts hidden in it, and the questions about them."""

import itertools
from functools import cache
from random import Random
from typing import Any, NamedTuple

from tensorrt_llm.documents import encode, prompt_start

_KINDS = "red", "blue", "green", "yellow", "black", "white", "silver", "wooden", "small", "round", "northern", "old"
_THINGS = "door", "gate", "box", "safe", "locker", "tower", "cabinet", "chest", "garage", "cellar", "bridge", "shed"
MAX_QUESTIONS = 32
# A sentence of filler takes one phrase from each.
_PHRASES = (
    ("In the morning", "After lunch", "Late that evening", "On Sunday", "Before the rain", "Once again", "As usual"),
    ("the baker", "a neighbour", "the teacher", "her brother", "the new clerk", "a tired driver", "the gardener"),
    ("carried", "painted", "counted", "forgot", "borrowed", "repaired", "looked for", "talked about", "sold"),
    ("some baskets", "the ladders", "a few lamps", "the spare chairs", "two bicycles", "the maps", "several kettles"),
    ("near the river", "at the market", "behind the school", "in the village", "by the station", "on the hill"),
)
_INTRODUCTION = "These notes hold several codes. Remember each of them.\n\n"
_GAP = 64  # Tokens of filler after the last fact, so that no answer is among the latest, which are read exactly.


class Question(NamedTuple):
    prompt: list[int]  # What follows the haystack.
    answer: list[int]


class Haystack(NamedTuple):
    token_ids: list[int]
    questions: list[Question]  # Their facts are spread evenly over it, in this order.


def make_haystack(tokenizer: Any, length: int, questions: int, random: Random) -> Haystack:
    """With any question and its answer, it is at most `length` tokens.

    Each fact that is asked for has a distractor: one that names the same kind, or the same thing, with another code.
    """
    tokens = cache(lambda text: encode(tokenizer, text))
    names = list(itertools.product(_KINDS, _THINGS))
    asked = random.sample(names, questions)
    taken = list(asked)
    for kind, thing in asked:
        taken.append(random.choice([name for name in names if name not in taken and {kind, thing} & {*name}]))
    codes = random.sample(range(10**6, 10**7), len(taken))
    stems = [f"The code for the {kind} {thing} is" for kind, thing in taken]
    facts = [tokens(f" {stem} {code}.") for stem, code in zip(stems, codes, strict=True)]

    asking = []
    for (kind, thing), stem, code in zip(asked, stems, codes, strict=False):
        text = f"\n\nQuestion: What is the code for the {kind} {thing}?\nAnswer: {stem}"
        asking.append(Question(tokens(text), tokens(f"{text} {code}")[len(tokens(text)) :]))
    start = prompt_start(tokenizer) + tokens(_INTRODUCTION)
    fixed = len(start) + sum(map(len, facts)) + _GAP + max(len(each.prompt + each.answer) for each in asking)
    if fixed > length:
        raise ValueError(
            f"a haystack of {length:,} tokens is too short for {questions} questions, which need about {fixed:,}; "
            "raise the lengths, or ask fewer questions"
        )

    def filler(count: int) -> list[list[int]]:
        sentences: list[list[int]] = []
        while count > 0:
            sentences.append(tokens(" " + " ".join(map(random.choice, _PHRASES)) + ".")[:count])
            count -= len(sentences[-1])
        return sentences

    others = filler(length - fixed) + facts[questions:]
    random.shuffle(others)
    for index in reversed(range(questions)):
        others.insert(round((len(others) - (questions - 1 - index)) * (index + 0.5) / questions), facts[index])
    return Haystack(list(itertools.chain(start, *others, *filler(_GAP))), asking)
