"""Each engine as a process that is timed through its standard input and output.

It starts, gives one token and says `ready`. Then it answers each line with a number:

    fill BATCH TOKENS    Gives so many sequences a cache of that length each, with no page shared.
    read BATCH TOKENS    The same by reading each prompt, for llama.cpp on a hybrid.
    decode STEPS         Seconds for one step, over that many after one that is not timed.
    prefill TOKENS       Seconds to the first token of a new prompt.

Its first argument is a file of token ids, from which all prompts are cut.
"""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any


def obey(start: Callable[..., Any]) -> None:
    """The main function of an engine in Python. `start` takes the token ids and the further arguments."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Libraries print.
    engine = start(list(map(int, Path(sys.argv[1]).read_text().split())), *sys.argv[2:])
    print("ready", file=answers)
    for command, *numbers in map(str.split, sys.stdin):
        print(getattr(engine, command)(*map(int, numbers)) or 0, file=answers)
