"""What a function's JSON schema says of each argument."""

from typing import Any

ANY = frozenset({"string", "integer", "number", "boolean", "null", "array", "object"})
ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}
_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
_MOST_VISITS = 256  # For one question. References can loop, or double at each level.


def type_of(value: object) -> str:
    return _NAMES.get(type(value), "null")


class Parameters:
    def __init__(self, schema: dict[str, Any]) -> None:
        self.schema, self._visits = schema, 0

    def types(self, key: str) -> frozenset[str]:
        self._visits = 0
        return self._types(self.schema, key) or ANY

    @property
    def properties(self) -> dict[str, Any]:
        properties = self.schema.get("properties")
        return properties if isinstance(properties, dict) else {}

    def text_choices(self, key: str) -> list[Any] | None:
        """Strings, None, and `str` for any string. Without a list, the schema allows others or has further rules."""
        self._visits = 0
        return self._choices(self.properties.get(key))

    def _choices(self, schema: Any) -> list[Any] | None:
        if not self._visit(schema):
            return None
        keys = schema.keys() - ANNOTATIONS
        if keys == {"$ref"}:
            return self._choices(self._referred(schema))
        if keys == {"anyOf"} and isinstance(schema["anyOf"], list):
            branches = list(map(self._choices, schema["anyOf"]))
            return None if None in branches else [each for branch in branches for each in branch or ()]
        declared = _declared(schema)
        if keys == {"type"} and declared <= {"string", "null"}:
            return [str if each == "string" else None for each in sorted(declared)]
        if keys - {"type"} in ({"enum"}, {"const"}):
            listed = [each for each in _listed(schema) or () if type_of(each) in declared]
            return listed if listed and set(map(type_of, listed)) <= {"string", "null"} else None
        return None

    def _visit(self, schema: object) -> bool:
        self._visits += 1
        return isinstance(schema, dict) and self._visits <= _MOST_VISITS

    def _types(self, schema: Any, key: str | None) -> frozenset[str]:
        """Of the schema's own value, or with `key` of that property. A branch that lacks the property adds none."""
        if not self._visit(schema):
            return ANY
        properties, types = schema.get("properties"), ANY
        if key is None:
            listed = _listed(schema)
            types = _declared(schema) & (frozenset(map(type_of, listed)) if listed else ANY)
        elif isinstance(properties, dict) and key in properties:
            types = self._types(properties[key], None)
        else:
            types = self._types(schema.get("additionalProperties"), None)
        for part in [*_branches(schema, "allOf"), *([self._referred(schema)] if "$ref" in schema else [])]:
            types &= self._types(part, key)
        for word in ("anyOf", "oneOf"):
            found = [self._types(each, key) for each in _branches(schema, word)]
            if found := [each for each in found if key is None or each != ANY]:
                types &= frozenset().union(*found)
        return types | {"null"} if schema.get("nullable") is True else types

    def _referred(self, schema: dict[str, Any]) -> Any:
        target: Any = self.schema
        for step in str(schema["$ref"]).split("/")[1:]:
            target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
        return target


def _branches(schema: dict[str, Any], word: str) -> list[Any]:
    return schema[word][:_MOST_VISITS] if isinstance(schema.get(word), list) else []


def _listed(schema: dict[str, Any]) -> list[Any] | None:
    return [schema["const"]] if "const" in schema else schema["enum"] if isinstance(schema.get("enum"), list) else None


def _declared(schema: dict[str, Any]) -> frozenset[str]:
    given = schema.get("type")
    names = frozenset(each for each in ANY if each == given or (isinstance(given, list) and each in given)) or ANY
    return names | {"integer"} if "number" in names else names
