"""What a haystack hides, for each kind of recall task."""

import itertools
from collections.abc import Callable
from random import Random
from typing import NamedTuple

_KINDS = "red", "blue", "green", "yellow", "black", "white", "silver", "wooden", "small", "round", "northern", "old"
_THINGS = "door", "gate", "box", "safe", "locker", "tower", "cabinet", "chest", "garage", "cellar", "bridge", "shed"
_WORDS = (
    "apple anchor basket candle cloud copper desert engine feather forest garden glass hammer harbour honey island "
    "jacket kitchen ladder lemon market meadow mirror needle ocean orange paper pepper pillow planet pocket rabbit "
    "river saddle shadow spoon stone sugar table thunder ticket tiger valley violin wagon window winter wool"
)
_NAMES = [f"{kind} {thing}" for kind, thing in itertools.product(_KINDS, _THINGS)]
_PASSAGE_WORDS = 40


class Needles(NamedTuple):
    """One question, and the sentences that answer it, in the order in which they are to appear."""

    sentences: list[str]
    prompt: str
    answer: str


class Facts(NamedTuple):
    introduction: str
    asked: list[Needles]
    distractors: list[str]


def _names(questions: int, random: Random) -> tuple[list[str], list[str]]:
    """Those that are asked about, and for each a distractor that shares a word with it."""
    taken = random.sample(_NAMES, questions)
    for asked in taken[:]:
        taken.append(
            random.choice([name for name in _NAMES if name not in taken and {*asked.split()} & {*name.split()}])
        )
    return taken[:questions], taken[questions:]


def _codes(count: int, random: Random) -> list[int]:
    return random.sample(range(10**6, 10**7), count)


def _code_fact(name: str, code: int) -> str:
    return f" The code for the {name} is {code}."


def _code_question(name: str) -> str:
    return f"\n\nQuestion: What is the code for the {name}?\nAnswer: The code for the {name} is"


def _single_codes(questions: int, random: Random) -> Facts:
    (asked, others), codes = _names(questions, random), _codes(2 * questions, random)
    needles = [
        Needles([_code_fact(x, code)], _code_question(x), f" {code}") for x, code in zip(asked, codes, strict=False)
    ]
    introduction = "These notes hold several codes. Remember each of them.\n\n"
    return Facts(introduction, needles, list(map(_code_fact, others, codes[questions:])))


def _several_codes(questions: int, random: Random) -> Facts:
    (asked, others), codes = _names(questions, random), iter(_codes(4 * questions, random))
    needles = []
    for name in asked:
        own = [next(codes) for _ in range(3)]
        sentences = [
            f" The {nth} code for the {name} is {code}."
            for nth, code in zip(("first", "second", "third"), own, strict=True)
        ]
        prompt = (
            f"\n\nQuestion: What are the three codes for the {name}?\nAnswer: In order, the codes for the {name} are"
        )
        needles.append(Needles(sentences, prompt, " " + ", ".join(map(str, own))))
    distractors = [f" The first code for the {name} is {next(codes)}." for name in others]
    return Facts("These notes hold several codes for each lock. Remember all of them.\n\n", needles, distractors)


def _chains(questions: int, random: Random) -> Facts:
    """Each distractor is a chain too, but only its first link."""
    letters = ("".join(each) for each in itertools.product("BDFGKMPRSTVZ", repeat=3))
    variables, codes = iter(random.sample(list(letters), 4 * questions)), _codes(2 * questions, random)
    needles = []
    for code in codes[:questions]:
        first, second, third = (next(variables) for _ in range(3))
        sentences = [f" Let {first} = {code}.", f" Let {second} = {first}.", f" Let {third} = {second}."]
        needles.append(
            Needles(sentences, f"\n\nQuestion: Which number is {third}?\nAnswer: The number in {third} is", f" {code}")
        )
    distractors = [f" Let {next(variables)} = {code}." for code in codes[questions:]]
    return Facts("These notes set variables, some of them to others. Follow each of them.\n\n", needles, distractors)


def _passages(questions: int, random: Random) -> Facts:
    def passage() -> str:
        return " " + " ".join(random.choices(_WORDS.split(), k=_PASSAGE_WORDS))

    asked, others = _names(questions, random)
    needles = []
    for name in asked:
        stem, text = f"The sign on the {name} reads:", passage()
        needles.append(
            Needles([f" {stem}{text}."], f"\n\nQuestion: What is on the sign on the {name}?\nAnswer: {stem}", text)
        )
    distractors = [f" The sign on the {name} reads:{passage()}." for name in others]
    return Facts("These notes quote several signs. Remember each of them word for word.\n\n", needles, distractors)


KINDS: dict[str, Callable[[int, Random], Facts]] = {
    "code": _single_codes,
    "multivalue": _several_codes,
    "chain": _chains,
    "copy": _passages,
}
