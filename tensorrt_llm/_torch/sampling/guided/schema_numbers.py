"""llguidance holds a schema's numbers as float64, and rounds some without a word. No answer may break its schema."""

import json
import math
from decimal import Decimal
from functools import cache
from typing import Any

from llguidance import LLMatcher, LLTokenizer

_MAX_EXACT_INTEGER = 2**53
_INWARD = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}
_KEYED_BY_NAME = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
_ANNOTATIONS = {"default", "examples", "example"}


def with_exact_numbers(schema: Any) -> Any:
    """A copy in which each bound that would be misread is a little tighter. Other such numbers raise ValueError."""
    if isinstance(schema, list):
        return list(map(with_exact_numbers, schema))
    if not isinstance(schema, dict):
        return schema
    copy = dict(schema)
    for key, value in schema.items():
        if key in ("const", "enum"):
            _check_constants(value)
        elif key == "multipleOf" and _is_number(value):
            _check_divisor(value)
        elif key in _INWARD and _is_number(value):
            copy[key] = _bound(key, schema)
        elif key in _KEYED_BY_NAME and isinstance(value, dict):
            copy[key] = {name: with_exact_numbers(each) for name, each in value.items()}
        elif key not in _ANNOTATIONS:  # A $ref can point under any key.
            copy[key] = with_exact_numbers(value)
    return copy


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _check_constants(value: Any) -> None:
    if isinstance(value, list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            _check_constants(each)
    elif _is_number(value) and not _is_read_exactly(value):
        raise ValueError(
            f"the constant {value} cannot be written exactly: the limit is 2**53, and about 15 digits in a fraction; "
            "round it, make it a string, or use a regex"
        )


def _check_divisor(divisor: float) -> None:
    """llguidance computes the remainder digit by digit in 32 bits, and lets it overflow."""
    exact = abs(Decimal(str(divisor))).normalize()
    scale = 10 ** max(0, -int(exact.as_tuple().exponent)) if exact.is_finite() else 1
    if not exact.is_finite() or (exact * scale > 1 and (10 * exact + 9) * scale >= 2**32):
        raise ValueError(f"multipleOf is {divisor} but can have at most 8 digits and 8 decimals; round it")


def _bound(key: str, schema: dict[str, Any]) -> float:
    bound: float = schema[key]
    inward = _INWARD[key]
    if not abs(bound) < 1e308:  # llguidance refuses it, or has a tighter limit of its own.
        return bound
    margin = 0.0
    if abs(bound) >= _MAX_EXACT_INTEGER or not _is_read_exactly(bound):
        margin = 4 * math.ulp(bound)
    if key.startswith("exclusive") and bound % 1 == 0:
        # llguidance lets a whole number through its exclusive bound if the range ends before the next whole number.
        for other in (schema.get(each) for each, direction in _INWARD.items() if direction != inward):
            if isinstance(other, float) and 0 < (other - bound) * inward < 1:
                margin = max(4 * math.ulp(other), 10.0 ** math.floor(math.log10(abs(other - bound)) - 6))
    return bound + inward * margin if margin else bound


def _is_read_exactly(number: float) -> bool:
    if not abs(number) <= _MAX_EXACT_INTEGER:
        return False
    if number % 1 == 0 and (isinstance(number, int) or abs(number) < 1e14):
        return True
    # Its parser misses the nearest float64 for some fractions, so ask it what it would write.
    matcher = LLMatcher(_bytes(), json.dumps({"grammars": [{"json_schema": {"const": number}}]}), log_level=0)
    return float(matcher.compute_ff_bytes()) == number


@cache
def _bytes() -> LLTokenizer:
    return LLTokenizer("byte", slices=[])
