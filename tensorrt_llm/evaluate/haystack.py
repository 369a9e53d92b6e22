"""Generated text with facts hidden in it, and the questions about them."""

import itertools
from functools import cache
from random import Random
from typing import Any, NamedTuple

from tensorrt_llm.documents import encode, prompt_start
from tensorrt_llm.evaluate.facts import KINDS

MAX_QUESTIONS = 32
# A sentence of filler takes one phrase from each.
_PHRASES = (
    ("In the morning", "After lunch", "Late that evening", "On Sunday", "Before the rain", "Once again", "As usual"),
    ("the baker", "a neighbour", "the teacher", "her brother", "the new clerk", "a tired driver", "the gardener"),
    ("carried", "painted", "counted", "forgot", "borrowed", "repaired", "looked for", "talked about", "sold"),
    ("some baskets", "the ladders", "a few lamps", "the spare chairs", "two bicycles", "the maps", "several kettles"),
    ("near the river", "at the market", "behind the school", "in the village", "by the station", "on the hill"),
)
_GAP = 64  # Tokens of filler after the last fact, so that no answer is among the latest, which are read exactly.


class Question(NamedTuple):
    prompt: list[int]  # What follows the haystack.
    answer: list[int]


class Haystack(NamedTuple):
    token_ids: list[int]
    questions: list[Question]  # Their first facts are spread evenly over it, in this order.


def make_haystack(tokenizer: Any, length: int, questions: int, random: Random, kind: str = "code") -> Haystack:
    """With any question and its answer, it is at most `length` tokens."""
    tokens, facts = cache(lambda text: encode(tokenizer, text)), KINDS[kind](questions, random)
    needles = [list(map(tokens, each.sentences)) for each in facts.asked]
    distractors = list(map(tokens, facts.distractors))
    asking = [
        Question(tokens(prompt), tokens(prompt + answer)[len(tokens(prompt)) :]) for _, prompt, answer in facts.asked
    ]
    start = prompt_start(tokenizer) + tokens(facts.introduction)
    hidden = sum(map(len, itertools.chain(*needles, distractors)))
    fixed = len(start) + hidden + _GAP + max(len(each.prompt + each.answer) for each in asking)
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

    others = filler(length - fixed) + distractors
    random.shuffle(others)
    count = len(others)
    for index, (first, *later) in reversed(list(enumerate(needles))):
        at = round(count * (index + 0.5) / questions)
        others.insert(at, first)
        for sentence in later:
            others.insert(at := random.randint(at + 1, len(others)), sentence)
    return Haystack(list(itertools.chain(start, *others, *filler(_GAP))), asking)
