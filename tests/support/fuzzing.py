"""A hook for schemathesis. Nearly every body that it makes up is refused for some field, short of the engine."""

import itertools

import schemathesis

_turns = itertools.count()


@schemathesis.hook
def before_call(context, case, kwargs):
    """Every other body becomes a sound one, with two of the fields that were made up."""
    turn = next(_turns)
    if turn % 2 and isinstance(case.body, dict) and case.body:
        fields = list(case.body.items())
        sound = {"messages": [{"role": "user", "content": "a"}]} if "chat" in case.path else {"prompt": "a"}
        case.body = sound | dict(fields[at % len(fields)] for at in (turn // 2, turn // 6))
